"""Fine-tunes t5-small on English to German captions. `--data_dir` holds Multi30k's raw files."""

import dataclasses
import pathlib

from experiment import Experiment, Task, read_multi30k

import decodax


@decodax.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTune(Experiment):
    checkpoint: str = "google-t5/t5-small"
    prefix: str = "translate English to German: "
    validation_size: int = 200

    def task(self, data_dir: pathlib.Path | None, encoding: str) -> Task:
        sets = read_multi30k(data_dir, encoding, self.prefix)
        sources, targets = sets["validation"]
        sets["validation"] = sources[: self.validation_size], targets[: self.validation_size]
        return Task(generator=decodax.load(self.checkpoint), **sets)


CONFIG = FineTune(
    search=decodax.BeamSearch(num_beams=4, max_new_tokens=96),
    steps=60,
    evaluate_every=20,
    save_every=20,
    rows=6,
    width=96,
    learning_rate=5e-4,
    warmup_steps=10,
)
