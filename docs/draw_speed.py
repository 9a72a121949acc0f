"""Draws performance.png from the first table of performance.md."""

import pathlib
import re

import matplotlib.figure

HERE = pathlib.Path(__file__).parent

if __name__ == "__main__":
    rows = re.findall(
        r"^\| `([\w-]+)` \|.*?\*\*([\d.]+)\*\*", (HERE / "performance.md").read_text("utf-8"), re.MULTILINE
    )
    names, ratios = [name for name, _ in rows], [float(ratio) for _, ratio in rows]
    figure = matplotlib.figure.Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        names, [ratio - 1 for ratio in ratios], left=1, color=["#1d5fa8" if r >= 1 else "#b5532a" for r in ratios]
    )
    axes.bar_label(bars, [f"{ratio}×" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(0.5, 2 * max(ratios)), xlabel="CTranslate2's time over decodax's")
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.savefig(HERE / "performance.png")
