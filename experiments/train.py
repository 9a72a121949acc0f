"""Trains a model and evaluates it with beam search as it learns. The same command resumes a run.

python experiments/train.py experiments/reverse.py --run_dir runs/reverse --set search.num_beams=8
"""

import argparse
import functools
import hashlib
import html
import itertools
import math
import pathlib
import runpy
import sys
import time
from typing import Any

from decodax.configs.extras import require

require("experiments", "orbax.checkpoint", "tensorboardX", "matplotlib")

import jax
import optax
import tqdm
from batches import batches
from experiment import Experiment, Pairs, Task
from run_folder import RunFolder

import decodax
from decodax.runtime.cli.flags import parse_value


def optimizer(config: Experiment) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, config.learning_rate, config.warmup_steps, config.steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.98, weight_decay=config.weight_decay))


@functools.partial(jax.jit, static_argnames="config", donate_argnames=("model", "moments"))
def train_step(config: Experiment, model: Any, moments: Any, batch: dict[str, Any], step: int) -> tuple[Any, ...]:
    key = jax.random.fold_in(jax.random.key(config.seed), step)
    loss, gradients = jax.value_and_grad(decodax.teacher_forced_loss)(
        model, **batch, label_smoothing=config.label_smoothing, dropout_key=key
    )
    updates, moments = optimizer(config).update(gradients, moments, model)
    return optax.apply_updates(model, updates), moments, loss


def train(config: Experiment, task: Task, run_dir: pathlib.Path) -> None:
    generator, tokenizer, start = task.generator, task.generator.tokenizer, time.perf_counter()
    ids = [side if tokenizer is None else [row.ids for row in tokenizer.encode_batch(side)] for side in task.train]
    stream = batches(list(zip(*ids, strict=True)), config.rows, config.width, config.seed)
    stream = itertools.chain([next(stream)], stream)  # Checks the examples before the folder records a config.

    def evaluator(pairs: Pairs, search: Any = config.search) -> decodax.Evaluator:
        return decodax.Evaluator(tokenizer, *pairs, search, metrics=config.metrics, defaults=generator.defaults)

    evaluate = evaluator(task.validation)
    run = RunFolder(run_dir, config, hashlib.sha256(repr((ids, task.validation)).encode()).hexdigest()[:16])
    state, history = (generator.model, optimizer(config).init(generator.model)), {"loss": [], "validation": []}
    (model, moments), history = run.restore(state, history | {"seconds": 0})
    start -= history["seconds"]
    steps = tqdm.tqdm(range(run.step + 1, config.steps + 1), initial=run.step, total=config.steps, disable=None)
    for step, batch in zip(steps, itertools.islice(stream, run.step, None), strict=False):
        model, moments, loss = train_step(config, model, moments, batch, step)
        if not math.isfinite(loss := float(loss)):
            raise ValueError(f"the loss is {loss} at step {step}; lower learning_rate")
        history["loss"].append(loss)
        run.log.add_scalar("loss", loss, step)
        if step % config.evaluate_every == 0 or step == config.steps:
            result = evaluate(model)
            if all(result["bleu"] > earlier["bleu"] for earlier in history["validation"]):
                generator.model = model
                generator.save(run.best)
            history["validation"].append({"step": step, **result})
            for name, value in result.items():
                run.log.add_scalar(f"validation/{name}", value, step)
            run.log.add_text("outputs", "<pre>" + html.escape("\n".join(result.hypotheses[:8])) + "</pre>", step)
            run.draw(history)
            steps.write(f"step {step}: loss {loss:.3f}, " + ", ".join(f"{k} {v:.4g}" for k, v in result.items()))
        if step % config.save_every == 0 or step == config.steps:
            history["seconds"] = time.perf_counter() - start
            run.save(step, (model, moments), history)
    run.log.close()

    shared = {name: getattr(config.search, name) for name in decodax.Greedy.field_names()}
    best, greedy = decodax.load(run.best).model, decodax.Greedy(**shared)
    tests = {"beam": evaluator(task.test)(best), "greedy": evaluator(task.test, greedy)(best)}
    run.write("results.json", {"test": tests, "signatures": tests["beam"].signatures, **history})
    for name, result in tests.items():
        print(f"test, {name}: " + ", ".join(f"{key} {value:.4g}" for key, value in result.items()))
    evaluating = sum(row["seconds"] for row in history["validation"])
    print(f"{history['seconds']:.0f} s, of which {evaluating:.0f} s evaluating; the best model is in {run.best}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="a Python file that defines CONFIG")
    parser.add_argument("--run_dir", type=pathlib.Path, help="default: runs/ and the config's name")
    parser.add_argument("--data_dir", type=pathlib.Path)
    parser.add_argument("--encoding", default="utf-8", help="of the data")
    parser.add_argument("--set", action="extend", nargs="+", default=[], metavar="a.b=value", help="override a field")
    arguments = parser.parse_args()
    try:
        if not all("=" in change for change in arguments.set):
            raise ValueError(f"--set takes a.b=value, got {' '.join(arguments.set)}")
        changes = {path: parse_value(text) for path, text in (change.split("=", 1) for change in arguments.set)}
        config = runpy.run_path(arguments.config).get("CONFIG")
        if not isinstance(config, Experiment):
            raise ValueError(f"{arguments.config} must define CONFIG, an Experiment")
        config, default = config.override(changes), pathlib.Path("runs", pathlib.Path(arguments.config).stem)
        train(config, config.task(arguments.data_dir, arguments.encoding), arguments.run_dir or default)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
