"""Plots jobs' curves with matplotlib."""

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from outboard._src.curves.extra import importing
from outboard._src.curves.gathering import gather
from outboard._src.jobs import Job

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 3
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW_HEIGHT = 4.5, 3.2, 0.22  # in inches
_MOST_MARKED_POINTS = 50  # A line through one point, or through a point between NaNs, is invisible.
_LINE_STYLES = ["-", "--", ":", "-."]
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot(*jobs: Job | Iterable[Job]) -> "Figure":
    """Return a matplotlib figure with a panel for each curve, and in it a line for each job."""
    with importing("matplotlib"):
        from matplotlib import lines, pyplot, ticker

    found, names = gather(jobs)
    columns = min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    height = rows * _PANEL_HEIGHT + math.ceil(len(found) / columns) * _LEGEND_ROW_HEIGHT
    figure = pyplot.figure(figsize=(columns * _PANEL_WIDTH, height), layout="constrained")
    # Each job looks the same in all panels. The ten colours come round again with other dashes.
    styles: list[dict[str, Any]] = [
        {"color": f"C{i}", "linestyle": _LINE_STYLES[i // 10 % len(_LINE_STYLES)]}
        for i in range(len(found))
    ]
    for position, name in enumerate(names, 1):
        panel = figure.add_subplot(rows, columns, position, xlabel="step")
        panel.set_title(name, **_VERBATIM)
        panel.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        for curves, style in zip(found, styles, strict=True):
            if curve := [
                (p.step, float(p.values[name])) for p in curves.points if name in p.values
            ]:
                marker = "." if len(curve) <= _MOST_MARKED_POINTS else ""
                panel.plot(*zip(*curve, strict=True), label=curves.label, marker=marker, **style)

    # The legend gets its labels afterwards, since it may drop any that start with an underscore.
    keys = [lines.Line2D([], [], **style) for style in styles]
    legend = figure.legend(keys, [""] * len(keys), loc="outside lower center", ncols=columns)
    for text, curves in zip(legend.get_texts(), found, strict=True):
        text.set(text=curves.label, **_VERBATIM)

    if "inline" in pyplot.get_backend():
        # A notebook shows a cell's value, and then every open figure. So that this one does not
        # appear twice, it closes when the notebook asks how to show it.
        vars(figure)["_repr_html_"] = functools.partial(pyplot.close, figure)
    return figure
