"""Draw curves: one image per name, its panels side by side."""

import textwrap
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from harness.figures import OURS, Curves

#: Told apart by colour-blind readers too, and by marker in print.
STYLES = (
    ("#0072B2", "o"),
    ("#E69F00", "s"),
    ("#009E73", "^"),
    ("#CC79A7", "D"),
    ("#666666", "v"),
    ("#D55E00", "P"),
)


def draw(curves: list[Curves], folder: Path) -> None:
    images = defaultdict(list)
    for panel in curves:
        images[panel.image].append(panel)
    names = dict.fromkeys([OURS, *(name for panel in curves for name in panel.series)])
    styles = {name: STYLES[index % len(STYLES)] for index, name in enumerate(names)}
    folder.mkdir(parents=True, exist_ok=True)
    for image, panels in images.items():
        figure = Figure(figsize=(5.6 * len(panels), 4.6), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, panel in zip(row, panels, strict=True):
            _draw_panel(axes, panel, styles)
        if note := " ".join(dict.fromkeys(panel.note for panel in panels if panel.note)):
            figure.supxlabel(textwrap.fill(note, 80 * len(panels)), fontsize=9, color="#444444")
        figure.savefig(folder / f"{image}.png", dpi=110, metadata={"Software": None})


def _draw_panel(axes: Axes, panel: Curves, styles: dict[str, tuple[str, str]]) -> None:
    for name, points in panel.series.items():
        color, marker = styles[name]
        x, y = zip(*points, strict=True)
        width, size = (3, 9) if name == OURS else (1.3, 5)  # Ours shows under an equal peer.
        axes.loglog(x, y, label=name, color=color, marker=marker, markersize=size, linewidth=width)
    plain = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")
    axes.set_xticks(sorted({x for points in panel.series.values() for x, _ in points}))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(plain)
    axes.yaxis.set_major_formatter(plain)
    axes.tick_params(labelsize=9, labelleft=True)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
