"""Sum up thousands of differences by layer, the worst first."""

from ckptfix.reports import Comparison, LayerComparison, MatrixComparison
from ckptfix.validators.difference import Difference
from ckptfix.validators.lines import NOT_MEASURABLE


def _badness(item: MatrixComparison) -> tuple[bool, float]:
    return not item.ok, item.relative_error


def _public(item: Difference) -> MatrixComparison:
    figures = (item.cosine, item.norm_ratio, item.relative_error, item.limit)
    return MatrixComparison(item.slot.name, item.slot.layer, item.slot.expert, *figures, item.passes, item.worst_rows)


def summarize(differences: list[Difference]) -> Comparison | None:
    """Turn the measured differences into the report's comparison."""
    matrices = [_public(item) for item in differences if item.is_matrix]
    if not matrices:
        return None
    by_layer: dict[str, list[MatrixComparison]] = {}
    for item in matrices + [_public(item) for item in differences if not item.is_matrix and not item.passes]:
        by_layer.setdefault(item.layer or item.name, []).append(item)
    layers = [
        LayerComparison(layer, len(items), sum(not item.ok for item in items), max(items, key=_badness))
        for layer, items in by_layer.items()
    ]
    layers.sort(key=lambda layer: _badness(layer.worst), reverse=True)
    return Comparison(
        matrices=len(matrices),
        other_tensors=len(differences) - len(matrices),
        min_cosine=min(item.cosine for item in matrices),
        max_relative_error=max(item.relative_error for item in matrices),
        worst=layers[0].worst.name,
        layers=tuple(layers),
        details=tuple(matrices),
    )


def figure_cells(item: MatrixComparison) -> list[str]:
    """Return a matrix's cosine, norm ratio, relative error and two worst rows, for the terminal and the HTML page."""
    if item.relative_error >= NOT_MEASURABLE:
        return ["NaN", "NaN", "NaN", "-"]
    norm = f"{item.norm_ratio:.4g}" if item.norm_ratio >= 10 else f"{item.norm_ratio:.3f}"
    rows = " and ".join(str(row) for row, _ in item.worst_rows[:2])
    return [f"{item.cosine:.5f}", norm, f"{item.relative_error:.3g}", rows or "-"]
