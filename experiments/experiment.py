"""What an experiment's config file defines: a `CONFIG`, whose class subclasses `Experiment`."""

import dataclasses
import pathlib
from typing import Any

import decodax
from decodax.runtime.cli.text_files import read_lines

# Sources, and their targets.
Pairs = tuple[list[Any], list[Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """The model to start from, and sources with their targets. Both are texts, or ids with EOS."""

    generator: decodax.Generator
    train: Pairs
    validation: Pairs
    test: Pairs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment(decodax.Config):
    """A batch is `rows` rows of `width` source and target tokens, each packed with several examples."""

    search: decodax.BeamSearch
    metrics: tuple[str, ...] = ("bleu", "chrf")
    steps: int
    evaluate_every: int
    save_every: int = 100
    rows: int
    width: int = 64
    learning_rate: float
    warmup_steps: int
    weight_decay: float = 0.01
    label_smoothing: float = 0.1
    seed: int = 0

    def validate(self) -> None:
        for name in ("steps", "evaluate_every", "save_every", "rows", "width"):
            if getattr(self, name) < 1:
                raise ValueError(f"{type(self).__name__}.{name} must be at least 1, got {getattr(self, name)}")
        if not 0 <= self.warmup_steps < self.steps:
            raise ValueError(f"warmup_steps={self.warmup_steps} must be from 0 to below steps={self.steps}")
        if "bleu" not in self.metrics:
            raise ValueError("metrics needs 'bleu', which chooses the best model")

    def task(self, data_dir: pathlib.Path | None, encoding: str) -> Task:
        """The model and the data, which each experiment defines."""
        raise NotImplementedError


def read_multi30k(data_dir: pathlib.Path | None, encoding: str, prefix: str = "") -> dict[str, Pairs]:
    """`Task`'s three sets, from files named as Multi30k's are."""
    if data_dir is None:
        raise ValueError("this experiment needs --data_dir, a folder with train, val and test_2016_flickr .en and .de")
    sets = {}
    for name, stem in {"train": "train", "validation": "val", "test": "test_2016_flickr"}.items():
        sources = list(read_lines(data_dir / f"{stem}.en", encoding))
        targets = list(read_lines(data_dir / f"{stem}.de", encoding))
        if len(sources) != len(targets) or not sources:
            raise ValueError(f"{stem}.en has {len(sources)} lines and {stem}.de has {len(targets)}")
        sets[name] = [prefix + source for source in sources], targets
    return sets
