"""A bar chart of the ratios that benchmarks.graphs printed."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.graphs import AGAINST


def draw(tables: str, path: Path) -> None:
    rows = re.findall(r"^\| (.+) \| ([\d.]+)x", tables.partition(AGAINST)[2], re.MULTILINE)[::-1]
    names, ratios = [name for name, _ in rows], [float(ratio) for _, ratio in rows]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, ratios, color="#7aa6d6"), fmt="{:.1f}x", padding=5)
    axes.set(xscale="log", xlim=(1, 2 * max(ratios)), xlabel="Times better than torch's GraphPickler")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
