"""Translates with t5-small under a wait-k policy, and prints BLEU for several k.

python experiments/wait_k.py --source en.txt --reference de.txt

Output token t may attend to the task's prefix and the first k + t tokens of the sentence (Ma et al., 2019). The encoder
still reads the whole sentence, so this shows the cross-attention bias, and is not simultaneous translation.
"""

import argparse
import pathlib

import numpy as np

import decodax

TASK = "translate English to German: "
STEPS = 128


def wait_k(source_length: int, read_at_first: int) -> np.ndarray:
    """A bias [1, STEPS, source_length] that shows one more source token at each step."""
    visible = np.arange(source_length)[None, :] < read_at_first + np.arange(STEPS)[:, None]
    return np.asarray(decodax.mask_to_bias(visible[None]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=pathlib.Path, required=True, help="English sentences, one a line")
    parser.add_argument("--reference", type=pathlib.Path, required=True, help="their German translations")
    parser.add_argument("--count", type=int, default=100, help="how many of the first lines to use")
    parser.add_argument("--k", type=int, nargs="+", default=[1, 3, 5, 9])
    arguments = parser.parse_args()
    sentences = arguments.source.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")[: arguments.count]
    references = arguments.reference.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")[: arguments.count]

    generator = decodax.load("google-t5/t5-small")
    sources = generator.tokenizer([TASK + sentence for sentence in sentences]).input_ids
    task_length = len(generator.tokenizer(TASK, add_special_tokens=False).input_ids)
    print("k\tBLEU")
    for k in [*arguments.k, None]:
        biases = None if k is None else [wait_k(len(source), task_length + k) for source in sources]
        evaluate = decodax.Evaluator(
            generator.tokenizer, sources, references, cross_attention_logit_biases=biases, max_new_tokens=STEPS
        )
        print(f"{'all' if k is None else k}\t{evaluate(generator.model)['bleu']:.1f}", flush=True)


if __name__ == "__main__":
    main()
