"""t5-small's BLEU by engine and precision, and how many outputs equal decodax's in float32.

python benchmarks/quality.py newstest2013.en newstest2013.de
"""

import argparse
import dataclasses

import engines
import sacrebleu
from workloads import WORKLOADS, read_texts

import decodax

RUNS = ["decodax:float32", "ctranslate2:float32", "decodax:bfloat16", "decodax:int8", "ctranslate2:int8"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources")
    parser.add_argument("references")
    parser.add_argument("--count", type=int, help="only the first sentences")
    parser.add_argument("--runs", nargs="+", default=RUNS, choices=RUNS)
    arguments = parser.parse_args()
    references = read_texts(arguments.references)[: arguments.count]
    workload = dataclasses.replace(WORKLOADS["translate"], count=len(references))
    rows, tokenizer, first = workload.inputs(arguments.sources, None, 0), decodax.load(workload.model).tokenizer, None
    engines.convert(workload.model)
    for run in arguments.runs:
        engine, dtype = run.split(":")
        setting = {} if engine == "decodax" else {"streams": 2, "batch_size": 64, "mkl": False}
        outputs = engines.LOADERS[engine](workload.model, workload.options, dtype=dtype, **setting)(rows)
        first = first or outputs
        bleu = sacrebleu.corpus_bleu(tokenizer.batch_decode(outputs, skip_special_tokens=True), [references]).score
        equal = sum(ours == theirs for ours, theirs in zip(first, outputs, strict=True))
        print(f"| {engine} | {dtype} | {bleu:.2f} | {equal}/{len(rows)} |", flush=True)


if __name__ == "__main__":
    main()
