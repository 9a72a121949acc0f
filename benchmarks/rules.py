"""Compares the beam rules with their libraries: CTranslate2 on t5-small, and results recorded from AXLearn.

python benchmarks/rules.py --sentences newstest2013.en --axlearn cases.json
"""

import argparse
import itertools
import json
import pathlib

import engines
import jax.numpy as jnp
import numpy as np
from workloads import WORKLOADS

import decodax

_FORMS = {"t5": "gnmt", "hf": "power", "none": "power"}


def matches_axlearn(case: dict) -> bool:
    table, (prefix, lengths) = jnp.array(case["log_probs"]), decodax.pad_prefixes(case["prefixes"])
    form, width = case["penalty"]["form"], case["num_beams"]
    config = decodax.BeamSearch(
        rule="axlearn",
        num_beams=width,
        num_return_sequences=width,
        max_length=case["max_decode_len"] + 1,
        eos_token_id=1,
        length_penalty=case["penalty"]["alpha"] * (form != "none"),
        length_penalty_form=_FORMS[form],
    )
    hyps = decodax.beam_search(
        lambda ids, step: (table[step, ids[:, 0]], step + 1), lengths - 1, prefix, lengths=lengths, config=config
    )
    return all(
        hyps.tokens[row, rank, : hyps.lengths[row, rank]].tolist() == wanted["tokens"]
        and np.isclose(hyps.scores[row, rank], wanted["score"], atol=1e-4)
        for row, expected in enumerate(case["expected"])
        for rank, wanted in enumerate(expected)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", help="English sentences, one a line")
    parser.add_argument("--axlearn", type=pathlib.Path, help="JSON with scripted tables and AXLearn's results")
    arguments = parser.parse_args()
    if arguments.axlearn:
        cases = json.loads(arguments.axlearn.read_bytes())["cases"]
        print(f"axlearn: {sum(map(matches_axlearn, cases))} of {len(cases)} cases")
    if arguments.sentences:
        workload = WORKLOADS["translate"]
        rows = workload.inputs(arguments.sentences, None, 0)
        engines.convert(workload.model)
        for patience, alpha in itertools.product((1, 2), (0, 1)):
            options = {"num_beams": 4, "max_new_tokens": 128, "patience": patience, "length_penalty": alpha}
            ours = engines.load_decodax(workload.model, options | {"rule": "ctranslate2"})(rows)
            theirs = engines.load_ctranslate2(workload.model, options, streams=2, batch_size=64, mkl=False)(rows)
            equal = sum(a == b for a, b in zip(ours, theirs, strict=True))
            print(f"ctranslate2, patience {patience}, α {alpha}: {equal} of {len(rows)} outputs", flush=True)


if __name__ == "__main__":
    main()
