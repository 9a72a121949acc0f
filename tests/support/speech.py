"""A tiny Whisper with its tokenizer, sound that rises and falls as speech does, and audio files."""

import functools

import families
import numpy as np
import tiny
import tokenizers

import decodax

RATE = 16_000
WORDS = [f"w{index}" for index in range(20)]
MARKERS = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps".split()  # noqa: SIM905
EOS, START, EN, DE, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = range(20, 30)
ZERO = 30
# Its window has 2 seconds, and so 101 timestamps.
CONFIG = families.WHISPER
DEFAULTS = {"eos_token_id": EOS, "suppress_tokens": list(range(START, NO_TIMESTAMPS)), "max_new_tokens": 12}
UNCHECKED = {"retry_temperatures": (), "no_speech_threshold": None}


@functools.cache
def tokenizer():
    pieces = [*(f"Ġ{word}" for word in WORDS), *(f"<|{name}|>" for name in MARKERS)]
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "Ġw0")
    )
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = tokenizers.pre_tokenizers.Split(" ", "merged_with_next")
    made.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(pieces[EOS:])
    return made


def generator(**defaults):
    """Without the bias, random weights would say little but timestamps."""
    wordy = {"logit_bias": dict.fromkeys(range(EOS), 3.0)}
    return decodax.Generator(tiny.model(CONFIG), tokenizer(), defaults=DEFAULTS | wordy | defaults)


def babble(seconds, seed=0, rate=RATE):
    """Three syllables a second, each on a chord of its own."""
    time = np.arange(round(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(150, 3000, (int(3 * seconds) + 1, 6))[(3 * time).astype(int)]
    chord = np.sin(2 * np.pi * pitches * time[:, None]).mean(axis=1)
    return (0.5 * chord * np.sin(3 * np.pi * time) ** 2).astype(np.float32)


def hiss(seconds, level=0.01, seed=0):
    return level * tiny.normal(round(seconds * RATE), seed=seed)


def write(path, channels, codec, rate=RATE, video=False, delay=0.0):
    """A file of samples [channels, length]. With `video`, the sound starts `delay` seconds after the picture."""
    import av  # Accelerator images lack it.

    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", rate=10, width=16, height=16) if video else None
        sound = container.add_stream(codec, rate=rate, layout=layout)
        if video:
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
            container.mux(picture.encode())
        for start in range(0, channels.shape[1], 1000):
            piece = np.ascontiguousarray(channels[:, start : start + 1000], np.float32)
            frame = av.AudioFrame.from_ndarray(piece, "fltp", layout)
            frame.rate = rate
            frame.pts = round(delay * rate) + start
            container.mux(sound.encode(frame))
        container.mux(sound.encode())
    return path
