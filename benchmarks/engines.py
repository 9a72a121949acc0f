"""One engine in its own process: reads a job, then runs it once for each further line of standard input."""

import functools
import itertools
import json
import os
import pathlib
import resource
import sys
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np

Rows = list[list[int]]
Engine = Callable[[Rows], Rows]


def with_backend(backend: str, has_encoder: bool) -> dict[str, str]:
    """The overrides that choose the back end of all a model's attention."""
    layers = ("encoder.block.attention", "decoder.block.attention", "decoder.block.cross_attention")
    return {f"{layer}.backend": backend for layer in (layers if has_encoder else ["block.attention"])}


def load_decodax(model: str, options: dict[str, Any], dtype: str = "float32", backend: str = "auto") -> Engine:
    import decodax

    overrides = None
    if backend != "auto":
        from decodax.pretrained.checkpoint import FAMILIES
        from decodax.pretrained.files import CONFIG, Files

        family = FAMILIES[Files(model, None).json(CONFIG)["model_type"]]
        overrides = with_backend(backend, hasattr(family.preset, "encoder"))
    generator = decodax.load(model, dtype=dtype, overrides=overrides)
    if "language" in options:
        return lambda paths: [one.tokens for one in generator.transcribe([np.load(path) for path in paths], **options)]
    return lambda rows: [result.tokens for results in generator.generate(rows, **options) for result in results]


def load_reference(model: str) -> Any:
    """The transformers model of a checkpoint, in float32."""
    import torch
    import transformers

    seq2seq = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return kind.from_pretrained(model, dtype=torch.float32).eval()


def load_transformers(model: str, options: dict[str, Any], dtype: str, compiled: bool) -> Engine:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch_size = 256 if device == "cuda" else 32
    reference = load_reference(model).to(device, torch.float32 if dtype == "int8" else getattr(torch, dtype))
    if compiled:
        # With a static cache, transformers itself compiles a step and replays it as a CUDA graph, except for beams.
        options = options | {"cache_implementation": "static"}
    if compiled and options["num_beams"] > 1:
        reference.forward = torch.compile(reference.forward)
    seq2seq = reference.config.is_encoder_decoder
    eos = reference.generation_config.eos_token_id
    side = "right" if seq2seq else "left"
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)

    def run(rows: Rows) -> Rows:
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        outputs = {}
        for start in range(0, len(rows), batch_size):
            indices = order[start : start + batch_size]
            batch = [torch.tensor(rows[index]) for index in indices]
            ids = pad(batch).to(device)
            mask = pad([torch.ones_like(row) for row in batch]).to(device)
            generated = reference.generate(ids, attention_mask=mask, **options)[:, 1 if seq2seq else ids.shape[1] :]
            for index, found in zip(indices, generated.unflatten(0, (len(indices), -1)).tolist(), strict=True):
                outputs[index] = [row[: row.index(eos) + 1] if eos in row else row for row in found]
        return [row for index in range(len(rows)) for row in outputs[index]]

    return run


def converted(model: str) -> pathlib.Path:
    """The folder of CTranslate2's copy of a checkpoint."""
    return pathlib.Path.home() / ".cache" / "decodax-benchmarks" / model.replace("/", "--")


def convert(model: str) -> None:
    import ctranslate2

    if not (converted(model) / "model.bin").exists():
        converter = ctranslate2.converters.TransformersConverter(model, copy_files=["tokenizer.json"])
        converter.convert(str(converted(model)), quantization="float32", force=True)


def load_faster_whisper(
    model: str, options: dict[str, Any], dtype: str = "float32", streams: int = 1, batched: bool = False
) -> Engine:
    import faster_whisper

    threads = max(1, (os.cpu_count() or 1) // streams)
    engine = faster_whisper.WhisperModel(
        str(converted(model)), device="cpu", compute_type=dtype, cpu_threads=threads, num_workers=streams
    )
    eos = engine.hf_tokenizer.token_to_id("<|endoftext|>")
    common = {"beam_size": options["num_beams"], "language": options["language"]}
    common["without_timestamps"] = not options["timestamps"]

    def text_tokens(segments: Any) -> list[int]:
        return [token for segment in segments for token in segment.tokens if token < eos]

    def one(path: str) -> list[int]:
        segments, _ = engine.transcribe(np.load(path), **common)
        return text_tokens(segments)

    def apart(paths: list[str]) -> Rows:
        with futures.ThreadPoolExecutor(streams) as pool:
            return list(pool.map(one, paths))

    def together(paths: list[str]) -> Rows:
        clips = [np.load(path) for path in paths]
        edges = np.cumsum([0, *map(len, clips)]) / 16000
        spans = [{"start": start, "end": end} for start, end in itertools.pairwise(edges)]
        pipeline = faster_whisper.BatchedInferencePipeline(engine)
        segments, _ = pipeline.transcribe(np.concatenate(clips), clip_timestamps=spans, batch_size=16, **common)
        return [text_tokens([segment]) for segment in segments]

    return together if batched else apart


def load_ctranslate2(
    model: str,
    options: dict[str, Any],
    streams: int,
    batch_size: int,
    mkl: bool,
    shared: int = 0,
    dtype: str = "float32",
) -> Engine:
    if mkl:
        os.environ["CT2_USE_MKL"] = "1"
    import ctranslate2

    folder = converted(model)
    seq2seq = (folder / "shared_vocabulary.json").exists()
    words = json.loads((folder / ("shared_vocabulary.json" if seq2seq else "vocabulary.json")).read_text("utf-8"))
    ids = {word: index for index, word in enumerate(words)}
    kind = ctranslate2.Translator if seq2seq else ctranslate2.Generator
    threads = max(1, (os.cpu_count() or 1) // streams)
    # On the CPU it has no 16-bit type.
    precision = "int8" if dtype == "int8" else "float32"
    engine = kind(str(folder), compute_type=precision, inter_threads=streams, intra_threads=threads)
    shortest, longest = options.get("min_new_tokens", 0), options["max_new_tokens"]

    def run(rows: Rows) -> Rows:
        batch = [[words[token] for token in row] for row in rows]
        # With `max_batch_size`, CTranslate2 sorts by length and hands the batches to its streams.
        size = min(batch_size, -(-len(rows) // streams))
        common = {"beam_size": options["num_beams"], "max_batch_size": size, "return_end_token": True}
        common |= {name: options[name] for name in ("patience", "length_penalty") if name in options}
        if options.get("do_sample"):
            common |= {"sampling_topk": options["top_k"], "sampling_topp": options["top_p"]}
            common["num_hypotheses"] = options["num_return_sequences"]
        if seq2seq:
            results = engine.translate_batch(batch, min_decoding_length=shortest, max_decoding_length=longest, **common)
            return [[ids[word] for word in result.hypotheses[0]] for result in results]
        if shared:
            common["static_prompt"] = batch[0][:shared]
            batch = [row[shared:] for row in batch]
        results = engine.generate_batch(
            batch, min_length=shortest, max_length=longest, include_prompt_in_result=False, **common
        )
        return [row for result in results for row in result.sequences_ids]

    return run


LOADERS = {"decodax": load_decodax, "transformers": load_transformers, "ctranslate2": load_ctranslate2}
LOADERS["faster-whisper"] = load_faster_whisper
LOADERS["transformers-compiled"] = load_transformers
LOADERS["decodax-pallas"] = functools.partial(load_decodax, backend="pallas")


def serve() -> None:
    job = json.loads(sys.stdin.readline())
    engine = LOADERS[job["engine"]](job["model"], job["options"], dtype=job["dtype"], **job["setting"])
    calls = [[row] for row in job["inputs"]] if job["one_call_each"] else [job["inputs"]]
    for _ in sys.stdin:
        start = time.perf_counter()
        outputs = [row for call in calls for row in engine(call)]
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"seconds": seconds, "peak_bytes": peak, "outputs": outputs}), flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        convert(sys.argv[1])
    else:
        serve()
