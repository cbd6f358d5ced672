"""Check the linear layers that an engine builds in a way of its own: joined, always dense, or tied."""

from collections.abc import Iterator

from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import Integer
from ckptfix.models.architecture import TIED
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.validators.difference import measure

_SAMPLED_ROWS = 64


def _format_of(matrix: Matrix) -> str:
    """Zero points that are all in the middle may stand beside others."""
    scheme = matrix.format
    if isinstance(scheme, Integer):
        return f"{scheme.name} g{scheme.group_size}"
    return "dense" if matrix.is_dense else scheme.describe()


def loadable_only_dense(model: Model) -> Iterator[tuple[list[str], Finding]]:
    """Yield each set of fused projections that has more than one format, and each router that must not have one."""
    if model.architecture.family.quantizes_router is False:
        for name in model.names("router"):
            if not model.matrices[name].is_dense:
                yield [name], finding("router-quantized", model.matrices[name].codes.origin)
    for names in model.architecture.fused_sets():
        if model.architecture.matrices[names[0]].expert is not None:
            continue
        matrices = model.select(names)
        formats = dict.fromkeys(map(_format_of, matrices))
        if len(formats) > 1:
            detail = f"Projections that the engine joins into one matrix are {' and '.join(formats)}."
            yield names, finding("fused-formats-differ", [matrix.codes.origin for matrix in matrices], detail)


def check_tied_head(model: Model) -> Iterator[Finding]:
    """Report a head of its own under a config that ties it. Producers may store a copy, or quantize one."""
    architecture = model.architecture
    blueprint = architecture.blueprint
    if not (blueprint and model.has_data and blueprint.head in model.matrices):
        return
    settings = model.config if architecture.wrapper else blueprint.config
    head, embedding = model.select((blueprint.head, blueprint.embedding))
    if settings.get(TIED) and f"{blueprint.head}.weight" in blueprint.optional and head.shape == embedding.shape:
        rows = slice(0, None, max(1, head.shape[0] // _SAMPLED_ROWS))
        if not measure(architecture.matrices[blueprint.head], head.rows(rows), embedding.rows(rows)).is_near:
            detail = f"{TIED} is set, and the head that is stored is not the embedding."
            yield finding("head-not-tied", (CONFIG, TIED, head.codes.origin), detail)
