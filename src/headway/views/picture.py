"""Attention as a PNG: every head, and beside them one in detail."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from torch.nn import functional as F

from headway.views.attention import Heads

_COLOURS = LinearSegmentedColormap.from_list("", ["#f1f4f9", "#3b6fe0", "#0d1f52"])
_STYLE = {"cmap": _COLOURS.with_extremes(bad="white"), "interpolation": "nearest", "aspect": "auto"}
_TILE, _MOST_LABELS = 64, 64


def draw(kinds: dict[str, Heads], layer: int | None, head: int | None, path: Path) -> None:
    figure = Figure((16, 8 * len(kinds)), dpi=110, layout="constrained")
    rows = figure.subplots(len(kinds), 2, squeeze=False)
    for (overview, detail), (name, heads) in zip(rows, kinds.items(), strict=True):
        _overview(overview, name, heads)
        _detail(detail, heads, min(layer or 1, len(heads.weights)), head or 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(path, format="png")


def _overview(axes: Any, name: str, heads: Heads) -> None:
    """Each head is scaled to its own peak. Shrinking keeps peaks, which a mean would wash out."""
    layers, count = heads.weights.shape[:2]
    tiles = F.adaptive_max_pool2d(heads.weights, _TILE)
    tiles = F.pad(tiles / tiles.amax((2, 3), keepdim=True), (3, 3, 3, 3), value=np.nan)
    mosaic = tiles.transpose(1, 2).flatten(2).flatten(0, 1).numpy()
    axes.imshow(
        mosaic, norm=PowerNorm(0.5, 0, 1), extent=(0.5, count + 0.5, layers + 0.5, 0.5), **_STYLE
    )
    axes.set(title=f"{name.capitalize()} attention", xlabel="head", ylabel="layer", frame_on=False)
    axes.set(xticks=range(1, count + 1), yticks=range(1, layers + 1))
    axes.tick_params(length=0)


def _detail(axes: Any, heads: Heads, layer: int, head: int) -> None:
    image = axes.imshow(
        heads.weights[layer - 1, head - 1].numpy(), norm=PowerNorm(0.5, 0, 1), **_STYLE
    )
    axes.set(title=f"Layer {layer}, head {head}", xlabel="attends to", frame_on=False)
    for axis, tokens, turn in (axes.yaxis, heads.queries, 0), (axes.xaxis, heads.keys, 90):
        places = range(0, len(tokens), -(-len(tokens) // _MOST_LABELS))
        labels = [(tokens[place].strip() or repr(tokens[place]))[:20] for place in places]
        axis.set_ticks(places, labels, rotation=turn, parse_math=False, size=10 - len(places) // 20)
    axes.tick_params(length=0)
    axes.figure.colorbar(image, shrink=0.6).outline.set_visible(False)
