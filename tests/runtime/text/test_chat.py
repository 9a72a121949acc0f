import pytest
import tiny

import decodax
from decodax.runtime.text.chat import render

HELLO = [{"role": "user", "content": "{{ 7 * 7 }} é"}]


def test_a_conversation_goes_through_the_template_and_gains_no_second_special_token():
    template = "{% for m in messages %}w3 {{ m.content }} {{ eos_token }} {% endfor %}"
    template += "{% if add_generation_prompt %}w4{% endif %}"
    config = {"chat_template": template, "eos_token": {"content": "</s>"}}
    generator = decodax.Generator(
        tiny.model(), tiny.tokenizer(closing=True), defaults={"max_new_tokens": 4}, tokenizer_config=config
    )
    messages = [{"role": "user", "content": "w9"}]
    assert generator.generate(messages) == generator.generate([messages]) == generator.generate([[3, 9, 1, 4]])


def test_a_message_stays_text():
    template = "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    assert render(HELLO, {"chat_template": [{"name": "default", "template": template}]}, "it") == '"{{ 7 * 7 }} é"'


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, HELLO, "no chat template"),
        ("{{ messages }}", [{"role": "user", "text": "hi"}], "needs a 'role' and a 'content'"),
        ("{{ raise_exception('roles must alternate') }}", HELLO, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", HELLO, "unsafe"),
        ("{{ messages.clear() }}", HELLO, "unsafe"),
    ],
)
def test_a_bad_conversation_or_template_is_refused(template, messages, message):
    with pytest.raises(ValueError, match=message):
        render(messages, {"chat_template": template}, "input 0")
