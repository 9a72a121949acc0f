import json

from hypothesis import given
from hypothesis import strategies as st

import decodax
from decodax.runtime.cli.printing import record


@given(st.text("a\\n\n\r\v\f\x1c\x85\u2028\u2029é"))
def test_a_record_is_one_line_for_any_reader_and_loses_nothing(text):
    results = [decodax.Result(text=text, tokens=[], score=0, token_log_probs=[], finish_reason="eos")]
    [plain], [whole] = (record("", results, form, 1, escaped=True).splitlines() for form in ("text", "jsonl"))
    assert json.loads(f'"{plain}"') == json.loads(whole)["results"][0]["text"] == text
