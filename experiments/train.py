"""Trains a model and evaluates it with beam search as it learns. The same command resumes a run.

python experiments/train.py experiments/reverse.py --run_dir runs/reverse --set search.num_beams=8
"""

import argparse
import dataclasses
import functools
import hashlib
import html
import itertools
import math
import pathlib
import runpy
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from decodax.configs.extras import require

require("experiments", "orbax.checkpoint", "tensorboardX", "matplotlib")

import jax
import optax
import tokenizers
import tqdm
from batches import Example, batches
from experiment import Experiment, Pairs, Task
from run_folder import History, RunFolder

import decodax
from decodax.runtime.cli.options import parse_value
from decodax.runtime.cli.terminal import safe_for


class State(NamedTuple):
    """What a training step changes: the weights, and the optimizer's state."""

    model: Any
    moments: Any


def optimizer(config: Experiment) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, config.learning_rate, config.warmup_steps, config.steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.98, weight_decay=config.weight_decay))


@functools.partial(jax.jit, static_argnames="config", donate_argnames="state")
def train_step(config: Experiment, state: State, batch: dict[str, Any], step: int) -> tuple[State, jax.Array]:
    """The state after one batch, and that batch's loss."""
    key = jax.random.fold_in(jax.random.key(config.seed), step)
    loss, gradients = jax.value_and_grad(decodax.teacher_forced_loss)(
        state.model, **batch, label_smoothing=config.label_smoothing, dropout_key=key
    )
    updates, moments = optimizer(config).update(gradients, state.moments, state.model)
    return State(optax.apply_updates(state.model, updates), moments), loss


def token_ids(tokenizer: Any, texts: list[Any]) -> list[list[int]]:
    """Texts as ids, by transformers' tokenizer or by a `tokenizers.Tokenizer`. With neither, they are ids already."""
    if tokenizer is None:
        return texts
    if isinstance(tokenizer, tokenizers.Tokenizer):
        return [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    return tokenizer(texts)["input_ids"]


def figures(result: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in result.items())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """An experiment under way in its folder."""

    config: Experiment
    task: Task
    folder: RunFolder

    def evaluator(self, pairs: Pairs, search: Any) -> decodax.Evaluator:
        generator = self.task.generator
        sources, targets = pairs
        return decodax.Evaluator(
            generator.tokenizer, sources, targets, search, metrics=self.config.metrics, defaults=generator.defaults
        )

    def record_validation(self, step: int, model: Any, result: decodax.Evaluation, history: History) -> None:
        """Logs a validation result, and keeps the model if it is the best so far."""
        if all(result["bleu"] > earlier["bleu"] for earlier in history["validation"]):
            self.task.generator.model = model
            self.task.generator.save(self.folder.best)
        history["validation"].append({"step": step, **result})
        for name, value in result.items():
            self.folder.log.add_scalar(f"validation/{name}", value, step)
        outputs = html.escape("\n".join(result.hypotheses[:8]))
        self.folder.log.add_text("outputs", f"<pre>{outputs}</pre>", step)
        self.folder.draw(history)

    def fit(self, stream: Iterator[dict[str, Any]], start: float) -> History:
        """Takes the steps that the folder does not have yet. `start` is when this process began the run's work."""
        config = self.config
        folder = self.folder
        evaluate = self.evaluator(self.task.validation, config.search)
        model = self.task.generator.model
        fresh = State(model, optimizer(config).init(model))
        state, history = folder.restore(fresh, {"loss": [], "validation": [], "seconds": 0})
        start -= history["seconds"]
        remaining = range(folder.step + 1, config.steps + 1)
        steps = tqdm.tqdm(remaining, initial=folder.step, total=config.steps, disable=None)
        for step, batch in zip(steps, itertools.islice(stream, folder.step, None), strict=False):
            state, loss = train_step(config, state, batch, step)
            loss = float(loss)
            if not math.isfinite(loss):
                raise ValueError(f"the loss is {loss} at step {step}; lower learning_rate")
            history["loss"].append(loss)
            folder.log.add_scalar("loss", loss, step)
            is_last = step == config.steps
            if is_last or step % config.evaluate_every == 0:
                result = evaluate(state.model)
                self.record_validation(step, state.model, result, history)
                steps.write(f"step {step}: loss {loss:.3f}, {figures(result)}")
            if is_last or step % config.save_every == 0:
                history["seconds"] = time.perf_counter() - start
                folder.save(step, state, history)
        folder.log.close()
        return history

    def test(self, history: History) -> None:
        """Scores the best model on the test set, with beams and without, and writes results.json."""
        beams = self.config.search
        greedy = decodax.Greedy(**{name: getattr(beams, name) for name in decodax.Greedy.field_names()})
        best = decodax.load(self.folder.best).model
        results = {
            "beam": self.evaluator(self.task.test, beams)(best),
            "greedy": self.evaluator(self.task.test, greedy)(best),
        }
        self.folder.write("results.json", {"test": results, "signatures": results["beam"].signatures, **history})
        for name, result in results.items():
            print(f"test, {name}: {figures(result)}")


def train(config: Experiment, task: Task, run_dir: pathlib.Path) -> None:
    """Starts or resumes a run, and takes it to its test results."""
    start = time.perf_counter()
    sources, targets = task.train
    source_ids = token_ids(task.generator.tokenizer, sources)
    target_ids = token_ids(task.generator.tokenizer, targets)
    examples = [Example(source, target) for source, target in zip(source_ids, target_ids, strict=True)]
    stream = batches(examples, config.rows, config.width, config.seed)
    # Making a batch checks the examples, before the folder records a config.
    first_batch = next(stream)
    data = repr(([source_ids, target_ids], task.validation))
    folder = RunFolder(run_dir, config, hashlib.sha256(data.encode()).hexdigest()[:16])
    run = Run(config=config, task=task, folder=folder)
    history = run.fit(itertools.chain([first_batch], stream), start)
    run.test(history)
    evaluating = sum(row["seconds"] for row in history["validation"])
    print(f"{history['seconds']:.0f} s, of which {evaluating:.0f} s evaluating; the best model is in {folder.best}")


def read_config(path: str, changes: list[str]) -> Experiment:
    """The `CONFIG` of a Python file, with changes of the form a.b=value."""
    overrides = {}
    for change in changes:
        field, equals, text = change.partition("=")
        if not equals:
            raise ValueError(f"--set takes a.b=value, got {' '.join(changes)}")
        overrides[field] = parse_value(text)
    config = runpy.run_path(path).get("CONFIG")
    if not isinstance(config, Experiment):
        raise ValueError(f"{path} must define CONFIG, an Experiment")
    return config.override(overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="a Python file that defines CONFIG")
    parser.add_argument("--run_dir", type=pathlib.Path, help="default: runs/ and the config's name")
    parser.add_argument("--data_dir", type=pathlib.Path)
    parser.add_argument("--encoding", default="utf-8", help="of the data")
    parser.add_argument("--set", action="extend", nargs="+", default=[], metavar="a.b=value", help="override a field")
    arguments = parser.parse_args()
    try:
        config = read_config(arguments.config, arguments.set)
        run_dir = arguments.run_dir or pathlib.Path("runs", pathlib.Path(arguments.config).stem)
        train(config, config.task(arguments.data_dir, arguments.encoding), run_dir)
    except (ValueError, OSError) as error:
        parser.exit(2, safe_for(sys.stderr, f"{parser.prog}: {error}\n"))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
