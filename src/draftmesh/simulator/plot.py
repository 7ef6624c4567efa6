"""A replay's forecast as a picture. Only this module needs matplotlib."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from draftmesh.shared.store.files import os_errors
from draftmesh.simulator.forecast import Forecast, Run

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_SOURCE_COLORS = {"model": "#cfd3d8", "prompt": "#e69f00", "history": "#009e73", "corpus": "#0072b2"}
_MUTED = "#5f6670"
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _MUTED,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.12,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
    "svg.fonttype": "none",
}


def save_plot(forecast: Forecast, summary: str, path: Path) -> None:
    with rc_context(_STYLE), os_errors(f"write {path}"):
        figure = Figure(figsize=(10, 5.4), layout="constrained")
        figure.suptitle(summary, x=0.012, ha="left", fontsize=12, fontweight="bold")
        budgets, sources = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        budgets.set_ylim(0, 1.15 * max(run.tokens_per_step for run in forecast.runs))
        _by_budget(budgets, forecast)
        _by_source(sources, [run for run in forecast.runs if run.draft_tokens == forecast.draft_tokens])
        figure.savefig(path, dpi=160)


def _by_budget(axes: Axes, forecast: Forecast) -> None:
    budgets = [run.draft_tokens for run in forecast.series(corpus=False)]
    for corpus, color, label_shift in (True, _SOURCE_COLORS["corpus"], 8), (False, _MUTED, -15):
        if runs := forecast.series(corpus=corpus):
            heights = [run.tokens_per_step for run in runs]
            axes.plot(heights, "o-", color=color, label=_label(runs[0]))
            for point in enumerate(heights):
                axes.annotate(
                    f"{point[1]:.2f}", point, (0, label_shift), textcoords="offset points", ha="center", color=color
                )
    axes.axhline(1, color=_MUTED, linestyle=":", linewidth=1, label="no speculation")
    chosen = budgets.index(forecast.draft_tokens)
    axes.axvspan(chosen - 0.28, chosen + 0.28, color="#f1f3f5", zorder=0)
    axes.set_xticks(range(len(budgets)), map(str, budgets))
    axes.set(title="By budget", xlabel="Draft tokens", ylabel="Tokens per step", xlim=(-0.4, len(budgets) - 0.6))
    axes.grid(axis="y")
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower left", ncols=3)


def _by_source(axes: Axes, runs: list[Run]) -> None:
    labels, tops = [_label(run) for run in runs], [0.0] * len(runs)
    readable = 0.032 * axes.get_ylim()[1]
    for source, color in _SOURCE_COLORS.items():
        heights = [run.by_source[source] for run in runs]
        if any(heights):
            bars = axes.bar(labels, heights, 0.55, bottom=tops, color=color, edgecolor="white", label=source)
            texts = [f"{height:.2f}" if height >= readable else "" for height in heights]
            axes.bar_label(
                bars, texts, label_type="center", color="black" if source in ("model", "prompt") else "white"
            )
            tops = [top + height for top, height in zip(tops, heights, strict=True)]
    for point in enumerate(tops):
        axes.annotate(f"{point[1]:.2f}", point, (0, 4), textcoords="offset points", ha="center", fontweight="bold")
    axes.set(title=f"By source, at {runs[0].draft_tokens} draft tokens", xlim=(-0.6, len(runs) - 0.4))
    axes.grid(axis="y")
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", ncols=4, handlelength=1)


def _label(run: Run) -> str:
    return "with corpus" if run.corpus else "without corpus"
