"""Compares decodax's tokens and scores with transformers', on real checkpoints and many ragged inputs.

python benchmarks/parity.py --sentences newstest2013.en --articles articles.jsonl

transformers runs each input alone, and decodax runs them all in one call. Both tokenize for themselves.
"""

import argparse
import hashlib
import json
import pathlib
from typing import Any

import torch
import transformers
from engines import converted, load_reference
from workloads import BART, FLAN, GPT2, SMOL, T5, TRANSLATE, read_texts


def cases(sentences: list[str], articles: list[str]) -> dict[str, tuple[str, list[Any], dict[str, Any]]]:
    translations = [TRANSLATE + text for text in sentences[:250]]
    openings = [" ".join(text.split()[: 5 + 6 * index]) for index, text in enumerate(articles[:20])]
    stories = [" ".join(text.split()[: 120 + 20 * index]) for index, text in enumerate(articles[:20])]
    chats = [[{"role": "user", "content": f"Say this in simpler words: {text}"}] for text in sentences[:20]]
    return {
        "t5-small": (T5, translations, {"max_new_tokens": 128}),
        "flan-t5-small": (FLAN, translations, {"max_new_tokens": 128}),
        "gpt2": (GPT2, openings, {"max_new_tokens": 48}),
        "smollm2": (SMOL, openings, {"max_new_tokens": 48}),
        "smollm2-chat": (SMOL, chats, {"max_new_tokens": 48}),
        "bart-large-cnn": (BART, stories, {}),
    }


def run_reference(name: str, inputs: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    model, tokenizer = load_reference(name), transformers.AutoTokenizer.from_pretrained(name)
    results = []
    for item in inputs:
        if isinstance(item, str):
            batch = tokenizer(item, return_tensors="pt")
        else:
            batch = tokenizer.apply_chat_template(item, add_generation_prompt=True, return_tensors="pt")
        out = model.generate(**batch, **options, return_dict_in_generate=True, output_scores=True, output_logits=True)
        tokens = out.sequences[0, 1 if model.config.is_encoder_decoder else batch["input_ids"].shape[1] :]
        if options["num_beams"] > 1:
            score = out.sequences_scores[0]
        else:
            score = torch.cat(out.logits).log_softmax(-1).gather(1, tokens[:, None]).sum()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        results.append({"tokens": tokens.tolist(), "score": score.item(), "text": text})
    return results


def reference(name: str, inputs: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    """transformers' answers, kept on disk because they take most of the time."""
    key = hashlib.sha256(json.dumps([transformers.__version__, name, inputs, options]).encode()).hexdigest()
    path = pathlib.Path(f"{converted(name)}-{key[:16]}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run_reference(name, inputs, options)))
    return json.loads(path.read_text())


def compare(label: str, name: str, inputs: list[Any], options: dict[str, Any]) -> None:
    import decodax

    expected = reference(name, inputs, options)
    found = [results[0] for results in decodax.load(name).generate(inputs, **options)]
    pairs = list(zip(found, expected, strict=True))
    same = [(ours, theirs) for ours, theirs in pairs if list(ours.tokens) == theirs["tokens"]]
    gap = max((abs(ours.score - theirs["score"]) for ours, theirs in same), default=float("nan"))
    texts = sum(ours.text == theirs["text"] for ours, theirs in pairs)
    print(f"| {label} | {options['num_beams']} | {len(same)}/{len(pairs)} | {texts} | {gap:.1e} |", flush=True)
    for index, (ours, theirs) in enumerate(pairs):
        if list(ours.tokens) != theirs["tokens"]:
            print(
                f"  input {index}: ours {ours.score:.6f} {ours.text!r}, theirs {theirs['score']:.6f} {theirs['text']!r}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of cases; all by default")
    parser.add_argument("--sentences", required=True)
    parser.add_argument("--articles", required=True)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    table = cases(read_texts(arguments.sentences), read_texts(arguments.articles))
    print("| checkpoint | beams | equal tokens | equal texts | largest score gap |\n" + "|---" * 5 + "|")
    for label in arguments.only or table:
        name, inputs, options = table[label]
        for num_beams in (1, 4):
            compare(label, name, inputs, options | {"num_beams": num_beams})


if __name__ == "__main__":
    main()
