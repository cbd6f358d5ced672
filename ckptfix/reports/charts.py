"""The heat map and the bar charts of the HTML page."""

import html
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptfix.reports import Comparison, MatrixComparison
from ckptfix.reports.behaviour import InputRange, RankedGroup
from ckptfix.reports.words import figure_cells, printable
from ckptfix.units import format_bytes

_SHADES = 8
_MAP_HEIGHT, _TALLEST_ROW, _LABEL_HEIGHT = 300, 22, 12
_BARS_SHOWN = 12
_OCTAVES = 5
"""The range chart runs from 1/32 of what a scale allows to 32 times that."""


def escaped(value: object) -> str:
    """Escape a value, so that it stays text."""
    return html.escape(printable(str(value)))


def _worst(items: list[MatrixComparison]) -> MatrixComparison:
    return max(items, key=lambda item: (not item.ok, item.relative_error))


def _cell(item: MatrixComparison | None, errors: list[float]) -> str:
    if item is None:
        return "<td></td>"
    cosine, _, error, _ = figure_cells(item)
    title = escaped(f"{item.name}: error {error}, limit {item.limit:.3g}, cosine {cosine}")
    if not item.ok:
        return f'<td class="failed" title="{title}">!</td>'
    return f'<td class="s{_SHADES * bisect_left(errors, item.relative_error) // len(errors)}" title="{title}"></td>'


def _cells(comparison: Comparison) -> dict[str, dict[str | int, MatrixComparison]]:
    """For each layer, the worst matrix of each expert, and of each role outside the experts."""
    found: dict[str, dict[str | int, list[MatrixComparison]]] = {}
    for item in comparison.details:
        column = item.name.rpartition(".")[2].removesuffix("_proj") if item.expert is None else item.expert
        found.setdefault(item.layer or item.name, {}).setdefault(column, []).append(item)
    return {layer: {column: _worst(items) for column, items in row.items()} for layer, row in found.items()}


def heat_map(comparison: Comparison) -> Iterator[str]:
    """Each shade has as many cells as the next, since sound errors lie close together. The legend has the figures."""
    cells = _cells(comparison)
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    roles = [column for column in columns if isinstance(column, str)]
    experts = sorted(column for column in columns if isinstance(column, int))
    columns = [*roles, *experts]
    errors = sorted(item.relative_error for row in cells.values() for item in row.values() if item.ok)
    height = min(_TALLEST_ROW, max(4, _MAP_HEIGHT // len(cells)))
    every = math.ceil(_LABEL_HEIGHT / height)

    yield "<figure><figcaption>Relative error by layer and matrix</figcaption>"
    yield f'<table class="heat" style="--row:{height}px">'
    yield '<tr><th class="layer">layer</th>' + "".join(f'<th class="role">{escaped(role[:8])}</th>' for role in roles)
    yield f'<th colspan="{len(experts)}">experts {experts[0]} to {experts[-1]}</th></tr>' if experts else "</tr>"
    for number, (layer, row) in enumerate(cells.items()):
        label = "".join(word for word in layer.split(".") if word.isdigit() or word == "mtp") or layer[-7:]
        shown = "".join(_cell(row.get(column), errors) for column in columns)
        yield f'<tr><th class="layer">{escaped(label) if number % every == 0 else ""}</th>{shown}</tr>'
    yield '</table><p class="legend">'
    if errors:
        shades = "".join(f'<i class="s{shade}"></i>' for shade in range(_SHADES))
        yield f"Passed: {errors[0]:.2%} {shades} {errors[-1]:.2%}, median {errors[len(errors) // 2]:.2%}."
    yield ' <i class="failed">!</i> failed. Point at a cell for its figures.</p></figure>'


class _ChartRow(NamedTuple):
    name: str
    start: float
    end: float
    """Both are shares of the chart's width."""
    figures: str
    tone: str = "info"


def _bar(bar: _ChartRow, marks: str) -> str:
    left, right = sorted(100 * min(max(share, 0), 1) for share in (bar.start, bar.end))
    shape = f'<rect x="{left:.1f}%" width="{max(right - left, 0.3):.1f}%" height="100%"/>'
    drawing = f'<svg class="{bar.tone}" role="img" aria-label="{escaped(bar.figures)}">{shape}{marks}</svg>'
    return f"<code>{escaped(bar.name)}</code>{drawing}<span>{escaped(bar.figures)}</span>"


def _bars(bars: Sequence[_ChartRow], marks: str = "") -> Iterator[str]:
    yield f'<div class="bars">{"".join(_bar(bar, marks) for bar in bars[:_BARS_SHOWN])}</div>'
    if rest := bars[_BARS_SHOWN:]:
        yield f"<details><summary>and {len(rest):,} more</summary>"
        yield f'<div class="bars">{"".join(_bar(bar, marks) for bar in rest)}</div></details>'


def ranking_chart(groups: Sequence[RankedGroup]) -> Iterator[str]:
    """Each bar is the KL that a group would recover."""
    most = max(group.kl_recovered for group in groups)
    bars = []
    for group in groups:
        figures = f"{group.kl_recovered:.2g} nats for {format_bytes(group.bytes_added)}"
        bars.append(_ChartRow(group.pattern, 0, group.kl_recovered / most if most > 0 else 0, figures))
    yield from _bars(bars)


def range_chart(ranges: Sequence[InputRange]) -> Iterator[str]:
    """Each bar goes from what the scale allows, in the middle, to the largest value."""
    bars = []
    for item in ranges:
        used = item.largest / item.allowed
        octaves = math.log2(used) if used > 0 else -_OCTAVES
        figures = f"{used:.2g} times" + (f", clips {item.clipping_error:.1%}" if used > 1 else "")
        bars.append(_ChartRow(item.name, 0.5, (1 + octaves / _OCTAVES) / 2, figures, "warning" if used > 1 else "info"))
    yield from _bars(bars, marks='<line x1="50%" x2="50%" y2="100%"/>')
