"""Whisper on real speech: its tokens against transformers', its errors against faster-whisper's, and its memory.

python benchmarks/transcripts.py tokens errors memory --clips ljspeech

The folder holds FLAC clips of one reading, and `transcripts.tsv` with a clip's name and its text on each line.
"""

import argparse
import itertools
import os
import pathlib
import subprocess
import sys
import tempfile
import wave
from typing import Any

import engines
import jiwer
import numpy as np
from workloads import WHISPER

import decodax
from decodax.configs.speech import SAMPLE_RATE
from decodax.runtime.speech.audio import AudioReader

MODELS = ("openai/whisper-tiny", WHISPER)
Clips = dict[str, np.ndarray]


def read_clips(folder: pathlib.Path) -> Clips:
    clips = {}
    for path in sorted(folder.glob("*.flac")):
        with AudioReader(path) as reader:
            clips[path.stem] = reader.read(0, 2**31)
    return clips


def word_errors(tokenizer: Any, references: list[str], texts: list[str]) -> float:
    """In percent, after Whisper's normalisation of English."""
    return 100 * jiwer.wer(list(map(tokenizer.normalize, references)), list(map(tokenizer.normalize, texts)))


def tokens(clips: Clips, folder: pathlib.Path) -> None:
    import transformers

    lines = (folder / "transcripts.tsv").read_text(encoding="utf-8").splitlines()
    references = dict(line.split("\t") for line in lines)
    print("| Model | Beams | Timestamps | Equal tokens | WER |\n" + "|---" * 5 + "|")
    for name in MODELS:
        ours = decodax.load(name)
        theirs = transformers.WhisperForConditionalGeneration.from_pretrained(name)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        for num_beams, timestamps in itertools.product((1, 5), (False, True)):
            options = {"num_beams": num_beams, "language": "en"}
            found = dict(zip(clips, ours.transcribe(clips.values(), timestamps=timestamps, **options), strict=True))
            equal = 0
            for clip, samples in clips.items():
                features = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
                [expected] = theirs.generate(features, return_timestamps=timestamps, **options).tolist()
                own = [token for window in found[clip].windows for token in window.results[0].tokens[:-1]]
                equal += own == expected
                if own != expected:
                    print(clip, own, expected, sep="\n", file=sys.stderr)
            wer = word_errors(ours.tokenizer, list(references.values()), [found[clip].text for clip in references])
            print(f"| {name} | {num_beams} | {timestamps} | {equal}/{len(clips)} | {wer:.1f} |", flush=True)


def long_recordings(clips: Clips) -> dict[str, list[np.ndarray]]:
    """Each kind of recording. A few words decide between the engines, so the pause is tried in several places."""
    parts = list(clips.values())
    pause = np.zeros(40 * SAMPLE_RATE, np.float32)
    hiss = np.random.default_rng(0).normal(0, 0.003, len(pause)).astype(np.float32)

    def with_inserted(inserted: np.ndarray, place: int) -> np.ndarray:
        return np.concatenate([*parts[:place], inserted, *parts[place:]])

    return {
        "Joined": [np.concatenate(parts)],
        "40 s of silence after clip 4, 8 or 12": [with_inserted(pause, place) for place in (4, 8, 12)],
        "40 s of hiss after clip 3": [with_inserted(hiss, 3)],
        "2.5 s of silence after each": [np.concatenate([np.pad(one, (0, len(pause) // len(parts))) for one in parts])],
    }


def _long_form_errors(load: Any, name: str, clips: Clips, scratch: str) -> dict[str, list[float]]:
    tokenizer = decodax.load(name).tokenizer

    def texts(recordings: Any, timestamps: bool) -> list[str]:
        paths = [f"{scratch}/{index}.npy" for index in range(len(recordings))]
        for path, samples in zip(paths, recordings, strict=True):
            np.save(path, samples)
        engine = load(name, {"num_beams": 5, "language": "en", "timestamps": timestamps})
        return list(map(tokenizer.decode, engine(paths)))

    reference = " ".join(texts(clips.values(), timestamps=False))
    return {
        kind: [round(word_errors(tokenizer, [reference], [text]), 1) for text in texts(recordings, timestamps=True)]
        for kind, recordings in long_recordings(clips).items()
    }


def errors(clips: Clips, _: pathlib.Path) -> None:
    """Each engine's long transcripts against its own text for the single clips."""
    print("| Model | Recording | WER | faster-whisper's |\n" + "|---" * 4 + "|")
    for name in MODELS:
        engines.convert(name)
        with tempfile.TemporaryDirectory() as scratch:
            ours = _long_form_errors(engines.load_decodax, name, clips, scratch)
            theirs = _long_form_errors(engines.load_faster_whisper, name, clips, scratch)
        for kind in ours:
            print(f"| {name} | {kind} | {ours[kind]} | {theirs[kind]} |", flush=True)


def memory(clips: Clips, _: pathlib.Path) -> None:
    """The command's peak on the clips, repeated for ten minutes and for an hour."""
    joined = (np.concatenate(list(clips.values())) * 32767).astype("<i2")
    for minutes in (10, 60):
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with wave.open(file.name, "wb") as writer:
                writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
                writer.writeframes(np.resize(joined, minutes * 60 * SAMPLE_RATE).tobytes())
            command = [sys.executable, "-m", "decodax", "transcribe", WHISPER, file.name]
            uncached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
            process = subprocess.Popen(command, stdout=subprocess.PIPE, env=uncached)
            assert process.stdout is not None
            words = len(process.stdout.read().split())
            _, _, usage = os.wait4(process.pid, 0)
        print(f"{minutes} minutes: {words} words, {usage.ru_maxrss / 1e6:.2f} GB", flush=True)


def main() -> None:
    checks = {check.__name__: check for check in (tokens, errors, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--clips", type=pathlib.Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.checks:
        checks[name](read_clips(arguments.clips), arguments.clips)


if __name__ == "__main__":
    main()
