"""Draws what `benchmarks.serving --save` measured: python -m benchmarks.plot RESULTS... --out PICTURE"""

from pathlib import Path

import cyclopts
import msgspec
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.comparison import Comparison, best_peer

PANELS = {
    "Spec-Bench": ("Decode on Spec-Bench, greedy", "on"),
    "Prefill": ("Prefill of 1,024 tokens", "off"),
    "8 clients": ("8 clients, in total", "on"),
}
COLORS = ("#b8bec6", "#8ec3e6", "#0072b2")


def draw(axes: Axes, comparison: Comparison, ours: str, peer_name: str) -> None:
    entries = {
        peer_name: best_peer(comparison),
        "speculation off": comparison["off"],
        "draftmesh": comparison.get(ours),
    }
    for (name, entry), color in zip(entries.items(), COLORS, strict=True):
        if entry:
            axes.bar_label(axes.barh(name, entry.tokens_per_s, 0.7, color=color), fmt="%.0f", padding=3)
    axes.margins(x=0.15)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(*results: Path, out: Path, peer_name: str = "llama.cpp's best") -> None:
    """Draws one row for each file of results, labelled with the file's name."""
    figure = Figure(figsize=(9, 0.4 + 1.4 * len(results)), layout="constrained")
    figure.suptitle("Tokens per second", x=0.01, ha="left", fontweight="bold")
    rows = figure.subplots(len(results), len(PANELS), sharey=True, squeeze=False)
    for path, row in zip(results, rows, strict=True):
        comparisons = msgspec.json.decode(path.read_bytes(), type=dict[str, Comparison])
        row[0].set_ylabel("\n".join(path.stem.rsplit("-", 1)), fontweight="bold", fontsize=9)
        for axes, (name, (title, ours)) in zip(row, PANELS.items(), strict=True):
            axes.set_title(title, loc="left", fontsize=10)
            if name in comparisons:
                draw(axes, comparisons[name], ours, peer_name)
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    cyclopts.run(main)
