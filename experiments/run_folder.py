"""What a run keeps: its config, checkpoints, best model, TensorBoard logs and curve."""

import json
import pathlib
import shutil
from typing import Any

import jax
import matplotlib.figure
import orbax.checkpoint as ocp
import tensorboardX

import decodax

History = dict[str, Any]


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {path[1:]: value}
    fields = {key: inner for key, inner in value.items() if key != "@unset"}
    return {name: leaf for key, inner in fields.items() for name, leaf in _flat(inner, f"{path}.{key}").items()}


class RunFolder:
    """Opens a run, or starts one. `data` is a digest of the tokens that it trains and is judged on."""

    def __init__(self, path: pathlib.Path, config: decodax.Config, data: str) -> None:
        self.path, self.best = path.resolve(), path / "best"
        document, stored = json.loads(decodax.to_json(config)) | {"data": data}, path / "config.json"
        if stored.exists():
            before = json.loads(stored.read_bytes())
            old, new = (_flat(one.get("config", {}) | {"data": one.get("data")}) for one in (before, document))
            if names := [name for name in old | new if old.get(name) != new.get(name)]:
                changes = "; ".join(f"{name} was {old.get(name)!r}, now {new.get(name)!r}" for name in names)
                raise ValueError(f"{path} holds a different run: {changes}. Choose another --run_dir")
        else:
            path.mkdir(parents=True, exist_ok=True)
            self.write("config.json", document)
        for unfinished in list(path.glob("**/.saving-*")):
            shutil.rmtree(unfinished)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        self._checkpoints = ocp.CheckpointManager(self.path / "checkpoints", options=options)
        self.step = self._checkpoints.latest_step() or 0
        self.log = tensorboardX.SummaryWriter(str(path / "tensorboard"), purge_step=self.step + 1)

    def write(self, name: str, document: Any) -> None:
        (self.path / f"{name}.new").write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        (self.path / f"{name}.new").replace(self.path / name)

    def save(self, step: int, state: Any, history: History) -> None:
        self.log.flush()
        arrays = ocp.args.StandardSave({"leaves": jax.tree.leaves(state)})
        self._checkpoints.save(step, args=ocp.args.Composite(state=arrays, history=ocp.args.JsonSave(history)))

    def restore(self, state: Any, history: History) -> tuple[Any, History]:
        """The last that were saved, or else the given ones."""
        if not self.step:
            return state, history
        leaves, structure = jax.tree.flatten(state)
        wanted = ocp.args.Composite(state=ocp.args.StandardRestore({"leaves": leaves}), history=ocp.args.JsonRestore())
        found = self._checkpoints.restore(self.step, args=wanted)
        return structure.unflatten(found["state"]["leaves"]), found["history"]

    def draw(self, history: History) -> None:
        figure = matplotlib.figure.Figure(figsize=(8, 3), layout="constrained")
        loss, bleu = figure.subplots(1, 2)
        loss.plot(range(1, len(history["loss"]) + 1), history["loss"], linewidth=0.6)
        bleu.plot(*zip(*((row["step"], row["bleu"]) for row in history["validation"]), strict=True), marker="o")
        loss.set(xlabel="step", title="Training loss")
        bleu.set(xlabel="step", title="Validation BLEU, beam search")
        figure.savefig(self.path / "curve.png")
