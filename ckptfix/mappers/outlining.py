"""Sort a model's tensors into matrices and the rest: as its config implies, or else by names and headers alone."""

import re
from collections.abc import Collection, Iterable, Mapping

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.formats.floats import DENSE_WEIGHTS
from ckptfix.mappers.names import CODES, SIDE_PARTS
from ckptfix.mappers.reader import Dialect, Reader, unsupported
from ckptfix.mappers.side_scales import is_kv_scale
from ckptfix.mappers.stacks import STACKED_PROJECTIONS
from ckptfix.models.blueprint import Blueprint
from ckptfix.models.inferred import Outline
from ckptfix.models.spelling import roles_in
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array, Shape

_CODE_DTYPES = (*DENSE_WEIGHTS, "U8", "I8", "I32", "F8_E4M3")


def stored_codes(tensors: Mapping[str, Array]) -> dict[str, str]:
    """Return the name of each matrix's codes, by its module."""
    codes: dict[str, str] = {}
    for name, array in tensors.items():
        module, _, part = name.rpartition(".")
        is_matrix = len(array.shape) == 2 and min(array.shape) > 0 and array.dtype in _CODE_DTYPES
        if is_matrix and module and part in CODES and (module not in codes or part != "weight"):
            codes[module] = name
    return codes


def _is_a_part(part: str, is_quantized: bool) -> bool:
    """Whether a tensor under a matrix is for its dialect to read. A dense router may hold others of its own."""
    return is_quantized or part in SIDE_PARTS or "quant" in part


def _refuse_strays(outline: Outline, tensors: Mapping[str, Array], dialect: Dialect) -> None:
    """Codes in a layout that is not read, and scales whose codes are gone, must not pass as plain tensors."""
    stacks = [name for name, shape in outline.tensors.items() if len(shape) > 2 and not name.endswith(("bias", "mask"))]
    if quantized := [tensors[name].origin for name in stacks if tensors[name].dtype not in DENSE_WEIGHTS]:
        detail = (
            "These quantized tensors have more than two axes, and are not stacked experts in a layout that is read."
        )
        raise unsupported(quantized, detail)
    codes = "weight_packed" if any(name.endswith(".weight_packed") for name in tensors) else "weight"
    if dialect.name in ("gptq", "awq"):
        codes = "qweight"
    orphans = [name.rpartition(".")[0] for name in outline.tensors if name.rpartition(".")[2] in SIDE_PARTS]
    if lost := [f"{module}.{codes}" for module in orphans if not any(f"{module}.{part}" in tensors for part in CODES)]:
        raise Refusal(finding("tensor-missing", lost, "These weights are absent, and their scales are there."))
    if orphans:
        misshapen = [f"{module}.{part}" for module in orphans for part in CODES if f"{module}.{part}" in tensors]
        raise unsupported(misshapen, "These quantized weights are not matrices of a dtype that is read.")


def outline_of(tensors: Mapping[str, Array], reader: Reader, dialect: Dialect) -> Outline:
    """Outline these of the reader's tensors. Nothing is claimed."""
    outline = Outline()
    codes = stored_codes(tensors)
    failures: list[Finding] = []
    for module, name in codes.items():
        try:
            outline.matrices[module] = dialect.matrix_shape(reader, module, tensors[name])
        except Refusal as refusal:
            failures += refusal.findings
    if failures:
        raise Refusal(*failures)
    for name, array in tensors.items():
        module, _, part = name.rpartition(".")
        owner = module if module in codes else module.rpartition(".")[0]
        is_quantized = owner in codes and tensors[codes[owner]].dtype not in DENSE_WEIGHTS
        if module in codes and part == "bias" and (is_quantized or array.shape == outline.matrices[module][:1]):
            outline.biased.add(module)
        elif name == codes.get(module) or is_kv_scale(name):
            continue
        elif owner not in codes or not _is_a_part(name.removeprefix(f"{owner}."), is_quantized):
            outline.tensors[name] = array.shape
    _refuse_strays(outline, tensors, dialect)
    return outline


def _stacked_experts(name: str, blueprint: Blueprint) -> dict[str, Shape]:
    """Return the matrices that one of transformers' stacks holds, or none if this is no such stack."""
    group, _, projection = name.rpartition(".")
    shapes = blueprint.shapes
    down = shapes.get(f"{group}.down_proj", ())
    is_stack = group.endswith(".experts") and projection in STACKED_PROJECTIONS and len(down) == 3
    if not is_stack or f"{name}_bias" in shapes:
        return {}
    count, rows, columns = shapes[name]
    limits.enforce(count, limits.MATRICES, "experts", "config.json")
    if group in blueprint.stacked_by_columns:
        rows, columns = columns, rows
    roles = roles_in(projection)
    return {f"{group}.{expert}.{role}": (rows // len(roles), columns) for expert in range(count) for role in roles}


def _as_dense(names: Iterable[str]) -> set[str]:
    """Return the names with each matrix's codes called its weight."""
    return {re.sub(r"\.(weight_packed|qweight)$", ".weight", name) for name in names}


def implied_outline(blueprint: Blueprint, stored: Collection[str]) -> Outline:
    """Outline what the config implies, less what a checkpoint may leave out and this one has."""
    outline = Outline()
    weights = _as_dense(stored)
    made = {target for name in weights for target in blueprint.made_from(name)}
    absent = made | (blueprint.optional - weights)
    stored_buffers = {name.rpartition(".")[2] for name in blueprint.buffers if name in stored}
    for name, shape in blueprint.shapes.items():
        module, _, part = name.rpartition(".")
        # A buffer that no layer stores has the value that the config gives it. A router's bias is learned.
        is_computed = name in blueprint.buffers and part not in stored_buffers and not part.endswith("bias")
        if is_computed or name in absent:
            continue
        if experts := _stacked_experts(name, blueprint):
            outline.matrices |= experts
            limits.enforce(len(outline.matrices), limits.MATRICES, "matrices or more", "config.json")
        elif part == "weight" and len(shape) == 2:
            outline.matrices[module] = shape
        elif part == "bias" and outline.matrices.get(module, ())[:1] == shape:
            outline.biased.add(module)
        else:
            outline.tensors[name] = shape
    return outline


def _is_in_the_decoder(name: str, blueprint: Blueprint) -> bool:
    """Layers past the config's count are not: they may be MTP layers."""
    if name.startswith(f"{blueprint.layers}."):
        return blueprint.is_in_a_layer(name)
    return name.startswith(f"{blueprint.layers.rpartition('.')[0]}.") and "mtp" not in name


def beside(implied: Outline, blueprint: Blueprint, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Return the tensors that the config says nothing of, such as a tower's. Any other in the decoder is a fault."""

    def is_beside(name: str) -> bool:
        module = name.rpartition(".")[0]
        if name in implied.tensors or module in implied.matrices:
            return False
        if blueprint.made_from(name) or blueprint.made_from(f"{module}.weight"):
            return True
        is_attentions_scale = name.endswith(("q_scale", "prob_scale"))
        return is_attentions_scale or blueprint.passes_over(name) or not _is_in_the_decoder(name, blueprint)

    return {name: array for name, array in tensors.items() if is_beside(name)}
