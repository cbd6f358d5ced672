"""Check the linear layers that an engine joins into one matrix, such as q, k and v."""

from collections.abc import Iterator

from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import Integer
from ckptfix.models.model import Matrix, Model


def _format_of(matrix: Matrix) -> str:
    """Zero points that are all in the middle may stand beside others."""
    scheme = matrix.format
    if isinstance(scheme, Integer):
        return f"{scheme.name} g{scheme.group_size}"
    return "dense" if matrix.is_dense else scheme.describe()


def mixed_fused_sets(model: Model) -> Iterator[tuple[list[str], Finding]]:
    """Yield each such set that has more than one format."""
    for names in model.architecture.fused_sets():
        if model.architecture.matrices[names[0]].expert is not None:
            continue
        matrices = model.select(names)
        formats = dict.fromkeys(map(_format_of, matrices))
        if len(formats) > 1:
            detail = f"Projections that the engine joins into one matrix are {' and '.join(formats)}."
            yield names, finding("fused-formats-differ", [matrix.codes.origin for matrix in matrices], detail)
