"""What the benchmark runs: a model, token ids and search options under transformers' names."""

import dataclasses
import json
import pathlib
from typing import Any

import huggingface_hub
import numpy as np
import tokenizers

TRANSLATE = "translate English to German: "
T5 = "google-t5/t5-small"
FLAN = "google/flan-t5-small"
BART = "facebook/bart-large-cnn"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-base"
# It exists only with random weights.
LLAMA_1B = "llama-1b"
# Millions of weights that a token meets, in prefill and in a step.
_WEIGHTS = {T5: (22.0, 38.5), BART: (176.2, 227.7), GPT2: (84.9, 123.5), SMOL: (106.2, 134.5), LLAMA_1B: (881, 946)}
_EXACT_IN_16_BITS = (T5, BART, SMOL)


def read_texts(path: str) -> list[str]:
    """One text a line: plain, or the field `text` of a .jsonl file."""
    lines = pathlib.Path(path).read_text(encoding="utf-8-sig").strip().split("\n")
    return [json.loads(line)["text"] for line in lines] if path.endswith(".jsonl") else lines


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    model: str
    count: int
    options: dict[str, Any]
    # With a length, inputs are articles cut to it; without, whole sentences to translate.
    input_length: int | None = None
    one_call_each: bool = False
    dtype: str = "float32"
    # What stands before and after each cut article.
    frame: tuple[str, str] = ("", "")
    # So many tokens of one more article stand before every input. A peer may cache them beforehand.
    shared: int = 0
    # For speech: whether the clips are joined into one recording.
    joined: bool = False

    def floor(self, inputs: list[list[int]], outputs: list[list[int]], gflops: float, gbps: float) -> float:
        """The seconds that its float32 projections need, in arithmetic or in reading their weights once a step."""
        prefill, step = _WEIGHTS[self.model]
        beams = self.options["num_beams"]
        stored = 2 if self.model in _EXACT_IN_16_BITS else 4
        prefilled = sum(map(len, inputs)) - self.shared * (len(inputs) - 1)
        steps = (sum if self.one_call_each else max)(map(len, outputs))
        stepping = max(2 * step * beams * sum(map(len, outputs)) / gflops, stored * step * steps / gbps)
        return (2 * prefill * prefilled / gflops + stepping) / 1e3

    def random_inputs(self) -> list[list[int]]:
        """For random weights, which never end a sentence by themselves."""
        random = np.random.default_rng(0)
        start = random.integers(3, 32000, self.shared).tolist()
        return [start + random.integers(3, 32000, self.input_length or 32).tolist() for _ in range(self.count)]

    def recordings(self, clips: str | None, scratch: str) -> list[str]:
        """The first clips of a folder, as .npy files of samples, so that every engine gets the same ones."""
        from decodax.runtime.speech.audio import AudioReader

        if clips is None:
            raise SystemExit("this workload needs --clips")
        found = []
        for path in sorted(pathlib.Path(clips).glob("*.flac"))[: self.count]:
            with AudioReader(path) as reader:
                found.append(reader.read(0, 2**31))
        found = [np.concatenate(found)] if self.joined else found
        paths = [f"{scratch}/{index}.npy" for index in range(len(found))]
        for path, samples in zip(paths, found, strict=True):
            np.save(path, samples)
        return paths

    def inputs(self, sentences: str | None, articles: str | None, skip: float) -> list[list[int]]:
        flag, path = ("--articles", articles) if self.input_length else ("--sentences", sentences)
        if path is None:
            raise SystemExit(f"this workload needs {flag}")
        tokenizer = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(self.model, "tokenizer.json"))
        texts = read_texts(path)
        texts = texts[round(skip * len(texts)) :]
        if self.input_length:
            before, after = (tokenizer.encode(text, add_special_tokens=False).ids for text in self.frame)
            if self.shared:
                before += tokenizer.encode("\n\n".join(texts[-3:])).ids[: self.shared]
            tokenizer.enable_truncation(self.input_length)
            rows = [
                before + row.ids + after for row in tokenizer.encode_batch(texts) if len(row.ids) == self.input_length
            ]
        else:
            rows = [row.ids for row in tokenizer.encode_batch([TRANSLATE + text for text in texts])]
        if len(rows) < self.count:
            raise SystemExit(f"{path} has {len(rows)} usable texts, and the workload needs {self.count}")
        return rows[: self.count]


def _fixed(num_beams: int, length: int, **options: Any) -> dict[str, Any]:
    return {"num_beams": num_beams, "min_new_tokens": length, "max_new_tokens": length, **options}


_TRANSLATION = {"num_beams": 4, "max_new_tokens": 128, "early_stopping": True}
# CTranslate2 cannot force tokens, so BART's own processors are off for every engine.
_PLAIN_BART = {"no_repeat_ngram_size": 0, "forced_bos_token_id": None, "forced_eos_token_id": None}
_NUCLEUS = {"do_sample": True, "num_return_sequences": 8, "top_p": 0.9, "top_k": 0}
_SPEECH = {"num_beams": 5, "language": "en"}
_REWRITE = (
    "<|im_start|>user\nRepeat this text, correcting only its spelling:\n\n",
    "<|im_end|>\n<|im_start|>assistant\n",
)

WORKLOADS = {
    "translate": Workload(model=T5, count=250, options=_TRANSLATION),
    "translate-one": Workload(model=T5, count=16, options=_TRANSLATION, one_call_each=True),
    "summarise": Workload(model=BART, count=4, input_length=512, options=_fixed(4, 64, **_PLAIN_BART)),
    "long-prompt": Workload(model=SMOL, count=2, input_length=512, options=_fixed(8, 64)),
    "wide": Workload(model=SMOL, count=2, input_length=512, options=_fixed(64, 8)),
    "best-of-n": Workload(model=GPT2, count=4, input_length=128, options=_fixed(1, 64, **_NUCLEUS)),
    "greedy-one": Workload(model=GPT2, count=1, input_length=32, options=_fixed(1, 64)),
    "translate-64": Workload(model=T5, count=64, options=_TRANSLATION),
    "chat-one": Workload(model=SMOL, count=1, input_length=32, options=_fixed(1, 64)),
    "few-shot": Workload(model=SMOL, count=30, input_length=20, shared=600, options=_fixed(1, 16)),
    "translate-64-int8": Workload(model=T5, count=64, options=_TRANSLATION, dtype="int8"),
    "chat-one-int8": Workload(model=SMOL, count=1, input_length=32, options=_fixed(1, 64), dtype="int8"),
    "transcribe": Workload(model=WHISPER, count=16, options=_SPEECH | {"timestamps": False}),
    "transcribe-long": Workload(model=WHISPER, count=16, options=_SPEECH | {"timestamps": True}, joined=True),
    "rewrite": Workload(
        model=SMOL,
        count=4,
        input_length=128,
        frame=_REWRITE,
        options={"num_beams": 1, "max_new_tokens": 96, "prompt_lookup_num_tokens": 15},
        one_call_each=True,
    ),
    "llama-1b": Workload(model=LLAMA_1B, count=8, input_length=512, options=_fixed(4, 64)),
}
