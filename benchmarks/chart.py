"""A bar chart of the ratios that benchmarks.graphs measured."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.graphs import Ratio


def draw(ratios: list[Ratio], path: Path) -> None:
    names, measured, targets = zip(*reversed(ratios), strict=True)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, measured, color="#7aa6d6", label="measured")
    for name, ratio, target in ratios:
        axes.annotate(f"{ratio:.1f}x", (max(ratio, target), name), (5, 0), textcoords="offset points", va="center")
    axes.scatter(targets, names, marker="|", s=220, color="black", label="target", zorder=3)
    axes.set(xscale="log", xlim=(1, 2 * max(measured)), xlabel="Times better than torch's GraphPickler")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
