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


class Peer:
    """transformers, on one input at a time."""

    def __init__(self, name: str) -> None:
        self.model, self.tokenizer = load_reference(name), transformers.AutoTokenizer.from_pretrained(name)

    def encode(self, item: Any) -> torch.Tensor:
        if isinstance(item, str):
            return self.tokenizer(item, return_tensors="pt").input_ids
        return self.tokenizer.apply_chat_template(item, add_generation_prompt=True, return_tensors="pt").input_ids

    def search(self, ids: torch.Tensor, options: dict[str, Any]) -> Any:
        outputs = {"return_dict_in_generate": True, "output_scores": True}
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), **options, **outputs)

    @torch.no_grad()
    def log_prob(self, ids: torch.Tensor, tokens: list[int]) -> float:
        """Greedy search reports no score. torch's float32 log-softmax is off by up to 3e-5 a token, hence float64."""
        target = torch.tensor([tokens])
        if self.model.config.is_encoder_decoder:
            logits = self.model(ids, labels=target).logits
        else:
            logits = self.model(torch.cat([ids, target[:, :-1]], 1)).logits[:, -len(tokens) :]
        return logits.double().log_softmax(-1).gather(2, target[:, :, None]).sum().item()

    def answer(self, item: Any, options: dict[str, Any]) -> dict[str, Any]:
        out = self.search(ids := self.encode(item), options)
        tokens = out.sequences[0, 1 if self.model.config.is_encoder_decoder else ids.shape[1] :].tolist()
        score = out.sequences_scores.item() if options["num_beams"] > 1 else self.log_prob(ids, tokens)
        return {"tokens": tokens, "score": score, "text": self.tokenizer.decode(tokens, skip_special_tokens=True)}

    def closest_call(self, item: Any, options: dict[str, Any]) -> tuple[float, int]:
        """The smallest lead of the last candidate kept over the first one dropped, and its step."""
        width, leads = options["num_beams"], []
        sums = torch.tensor([0.0] + [-torch.inf] * (width - 1))
        for step, scores in enumerate(self.search(self.encode(item), options).scores):
            totals = sums[:, None] + scores
            totals[:, self.model.generation_config.eos_token_id] = -torch.inf
            best = totals.flatten().topk(width + 1).values
            leads.append(((best[-2] - best[-1]).nan_to_num(torch.inf).item(), step))
            sums = best[:-1]
        return min(leads)


def reference(name: str, inputs: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    """transformers' answers, kept on disk because they take most of the time."""
    key = hashlib.sha256(json.dumps([transformers.__version__, name, inputs, options]).encode()).hexdigest()
    path = pathlib.Path(f"{converted(name)}-{key[:16]}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        peer = Peer(name)
        path.write_text(json.dumps([peer.answer(item, options) for item in inputs]))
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
            lead, step = Peer(name).closest_call(inputs[index], options)
            print(f"  input {index} differs; transformers' own closest call is {lead:.1e}, at step {step}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of cases; all by default")
    parser.add_argument("--sentences", required=True)
    parser.add_argument("--articles", required=True)
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 4])
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    table = cases(read_texts(arguments.sentences), read_texts(arguments.articles))
    print("| checkpoint | beams | equal tokens | equal texts | largest score gap |\n" + "|---" * 5 + "|")
    for label in arguments.only or table:
        name, inputs, options = table[label]
        for num_beams in arguments.beams:
            compare(label, name, inputs, options | {"num_beams": num_beams})


if __name__ == "__main__":
    main()
