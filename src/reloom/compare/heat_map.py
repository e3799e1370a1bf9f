"""Draws a model's drift as a heat map. It needs the `plot` extra."""

import io
import math
from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np

from reloom.errors import ReloomError

_MOST_LABELS = 64


def require_plotting() -> None:
    if not find_spec("matplotlib"):
        raise ReloomError(
            "A heat map needs matplotlib, which reloom's `plot` extra installs.", code="dependency"
        )


def heat_map(cells: Mapping[str, Mapping[str, float | None]]) -> str:
    """Gives an SVG image with a column for each layer, and a row for each kind of tensor."""
    require_plotting()
    import matplotlib
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    layers, kinds = list(cells), list(dict.fromkeys(kind for row in cells.values() for kind in row))
    norms = np.full((len(kinds), len(layers)), np.nan)
    for column, layer in enumerate(layers):
        for kind, norm in cells[layer].items():
            norms[kinds.index(kind), column] = norm or np.nan
    moved, image = norms[np.isfinite(norms)], io.StringIO()
    scale = LogNorm(moved.min(), max(moved.max(), 1.01 * moved.min())) if moved.size else LogNorm(1e-3, 1)
    # Names stay text: none is read as a formula, and each can be searched for.
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "reloom"}):
        width, height = (min(len(names), _MOST_LABELS) for names in (layers, kinds))
        figure = Figure(figsize=(5 + 0.2 * width, 2 + 0.25 * height), layout="constrained")
        axes = figure.subplots()
        drawn = axes.imshow(norms, norm=scale, aspect="auto", interpolation="none")
        for axis, names in ((axes.xaxis, layers), (axes.yaxis, kinds)):
            shown = range(0, len(names), math.ceil(len(names) / _MOST_LABELS) or 1)
            axis.set_ticks(shown, [_legible(names[n]) for n in shown])
        axes.tick_params("x", labelrotation=90)
        axes.set_title("|B - A| / |A|; blank where nothing moved")
        bar = figure.colorbar(drawn, format="%.1e")
        bar.ax.yaxis.set_minor_formatter("{x:.1e}" if moved.size and moved.max() < 10 * moved.min() else "")
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _legible(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in name[:60])
