"""Sort a checkpoint's tensors into matrices and the rest, by their names and headers alone."""

from collections.abc import Mapping

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.formats.floats import DENSE_WEIGHTS
from ckptfix.mappers.names import CODES, SIDE_PARTS
from ckptfix.mappers.reader import Dialect, Reader, unsupported
from ckptfix.mappers.side_scales import is_kv_scale
from ckptfix.models.inferred import Outline
from ckptfix.storage.arrays import Array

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
        detail = "Quantized tensors of more than two axes, such as stacked experts, are read only for known families."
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
