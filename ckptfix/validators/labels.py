"""Check each quantization config against the tensors, and against the other configs."""

from collections.abc import Iterator

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.formats.memory import unpack
from ckptfix.formats.schemes import FP8_BY_CHANNEL, Fp8, Integer, Nvfp4
from ckptfix.mappers.labels import Declaration, Label
from ckptfix.mappers.reading import Reading
from ckptfix.mappers.slices import slice_slot
from ckptfix.models import known_families
from ckptfix.models.architecture import Slot, text_config_of
from ckptfix.models.model import PLUGIN_DIALECTS, Matrix, Model
from ckptfix.storage.checkpoint import CONFIG, QUANTIZATION_FILES

_KEY = "quantization_config"


def _fills_groups_of(matrix: Matrix, size: int) -> bool:
    """Each group's largest weight gets the largest code. Cut a true group in two, and many halves have none."""
    scheme = matrix.format
    if not isinstance(scheme, Nvfp4 | Integer) or matrix.shape[1] % size or matrix.group_of_column:
        return False
    codes = unpack(matrix.codes[:64].read(), scheme.bits if isinstance(scheme, Integer) else 4).astype(np.int16)
    extreme = np.abs(codes - scheme.midpoint) >= scheme.midpoint - 1 if isinstance(scheme, Integer) else codes & 7 == 7
    return bool(extreme.reshape(-1, size).any(axis=1).mean() > 0.95)


def _check_groups(model: Model, matrix: Matrix, label: Label, confirmed: set[Label]) -> Finding | None:
    """Where it is the tensor and not the config that is wrong, relabelling would hide the damage."""
    if label.format != matrix.stored_format.name or label.fp8:
        return None
    size = matrix.format.group_size
    declared = label.group_size or 0
    if matrix.zeros and label.symmetric and label in confirmed:
        detail = "The zero points of a few matrices are off centre, where the config and the others are symmetric."
        return finding("zero-point-implausible", matrix.zeros.origin, detail)
    # GPTQ's g_idx has already vouched for its groups.
    if matrix.scales and declared > 0 and size != declared and model.dialect != "gptq":
        too_few = model.has_data and declared < size and _fills_groups_of(matrix, declared)
        if too_few or label in confirmed:
            detail = f"The scales are for groups of {size}, and the codes for groups of {declared}."
            return finding("tensor-shape", matrix.scales.origin, detail)
    return None


def _matches(matrix: Matrix, label: Label) -> bool:
    scheme, columns = matrix.stored_format, matrix.shape[1]
    same_groups = not label.group_size or min(scheme.group_size, columns) == min(label.group_size, columns)
    # ModelOpt's scale for each channel of stacked experts is one for each expert.
    is_by_expert = scheme == Fp8() and ".experts." in matrix.codes.origin and matrix.codes.origin.endswith("_proj")
    same_scaling = label.fp8 in (None, scheme) or (is_by_expert and label.fp8 == FP8_BY_CHANNEL)
    return scheme.name == label.format and same_groups and same_scaling and not (label.symmetric and matrix.zeros)


def _may_be_dense(model: Model, slot: Slot) -> bool:
    """Engines quantize a language model's linear layers. Names do not show which other matrices are such."""
    architecture = model.architecture
    is_doubtful = architecture.family.is_inferred and (
        slot.is_mtp or (slot.kind == "lm_head" and not architecture.blueprint)
    )
    return is_doubtful or slot.kind in ("embedding", "tower", "linear")


def _check_matrix(
    model: Model, slot: Slot, matrix: Matrix, label: Label, declaration: Declaration, confirmed: set[Label]
) -> Finding | None:
    file = declaration.file
    module = model.architecture.stored_name(slot.module)
    scheme = matrix.stored_format
    is_dense = matrix.is_dense and not matrix.decoded_from
    if is_dense or label.format == "dense":
        if is_dense == (label.format == "dense") or label.may_be_dense or (is_dense and _may_be_dense(model, slot)):
            return None
        truth, claim = ("dense", "quantized") if is_dense else ("quantized", "dense")
        detail = f"{file} has these modules as {claim}, and they are {truth}."
        return finding("exclude-list-wrong", (file, declaration.list_key, module, matrix.codes.origin), detail)
    if not _matches(matrix, label):
        detail = f"{file} says {label.describe()}, and the tensors are {scheme.describe()}."
        return _check_groups(model, matrix, label, confirmed) or finding("label-mismatch", (file, module), detail)
    # ModelOpt has no other label for the weight-only FP8 output head of its own recipes.
    is_weight_only_head = (model.dialect, slot.kind, scheme) == ("modelopt", "lm_head", Fp8())
    if (
        label.input_scale
        and not is_weight_only_head
        and not (matrix.input_scale or _expert_has_input_scale(model, slot))
    ):
        return finding("weight-only-mislabelled", (file, "quant_algo", module))
    if isinstance(scheme, Integer) and label.symmetric is False and scheme.symmetric:
        return finding("tensor-missing", f"{slot.name}.weight_zero_point")
    return None


def _expert_has_input_scale(model: Model, slot: Slot) -> bool:
    """Among experts, one is enough: those that lack theirs are reported as that."""
    others = [] if slot.expert is None else model.architecture.expert_group(slot.module).matrices()
    return any(matrix.input_scale for matrix in model.select(others))


def _check_lists(model: Model, declaration: Declaration) -> Iterator[Finding]:
    family = model.architecture.family
    others = set() if family.is_inferred else {other.prefix for other in known_families()} - {family.prefix}
    for prefix in sorted(others):
        if entries := [entry for entry in declaration.listed if entry.startswith(f"{prefix}.")]:
            detail = f"{declaration.file} lists modules under {prefix}, a prefix that no tensor has."
            yield finding("exclude-list-wrong", (declaration.file, *entries), detail, severity="warning")
    yield from declaration.faults
    if declaration.wrong_keys:
        detail = f"{declaration.file} has settings that do not fit the tensors or the rest of it."
        yield finding("label-mismatch", (declaration.file, *declaration.wrong_keys), detail)
    if model.kv_scales and declaration.kv_cache is None:
        detail = f"There are KV scales, and {declaration.file} declares no FP8 KV cache."
        yield finding("label-mismatch", (declaration.file, "kv_cache_quant_algo"), detail, severity="warning")


def _check_presence(reading: Reading) -> Iterator[Finding]:
    documents = reading.checkpoint.documents
    declared = {declaration.file for declaration in reading.declarations}
    claims = [file for file in QUANTIZATION_FILES if file in documents]
    if documents[CONFIG].get(_KEY) or (text_config_of(documents[CONFIG]) or {}).get(_KEY):
        claims.append(CONFIG)
    if reading.model.dialect == "dense" and claims:
        yield finding("label-mismatch", (*claims, _KEY), "A config says that the model is quantized, and it is dense.")
    elif reading.model.dialect != "dense" and (not declared or (CONFIG in claims and CONFIG not in declared)):
        detail = f"The tensors are in the {reading.model.dialect} layout, and config.json does not say so."
        yield finding("label-mismatch", (CONFIG, _KEY), detail)


def _check_dtype(model: Model) -> Iterator[Finding]:
    """vLLM serves in the config's dtype. MXFP4 and the plugin take only bfloat16."""
    keys = [key for key in ("dtype", "torch_dtype") if model.config.get(key) == "float16"]
    family = model.architecture.family
    if keys and family.overflows_float16:
        detail = f"The config asks for {family.title} to be served in float16."
        is_refused = model.dialect in ("mxfp4", *PLUGIN_DIALECTS)
        yield finding("dtype-float16", (CONFIG, *keys), detail, severity="error" if is_refused else "warning")


def _representatives(model: Model) -> dict[Slot, Matrix]:
    """One matrix for each thing that a label could get wrong, so that 6,000 like experts are judged once."""
    chosen: dict[tuple[object, ...], tuple[Slot, Matrix]] = {}
    for slot in model.slots():
        matrix = model.matrices[slot.name]
        if matrix.slices:
            chosen |= {(name,): (slice_slot(slot, name, part.shape[0]), part) for name, part in matrix.slices.items()}
        else:
            key = (slot.module, slot.role, matrix.stored_format, matrix.input_scale is None)
            chosen.setdefault(key, (slot, matrix))
    return dict(chosen.values())


def check_labels(reading: Reading) -> Iterator[Finding]:
    """Report each claim of a config that the tensors, or another config, contradict."""
    model = reading.model
    slots = _representatives(model)
    yield from _check_presence(reading)
    yield from _check_dtype(model)
    labels = [[declaration.label(slot) for slot in slots] for declaration in reading.declarations]
    for declaration, own in zip(reading.declarations, labels, strict=True):
        labelled = [(slot, label) for slot, label in zip(slots, own, strict=True) if label]
        confirmed = {label for slot, label in labelled if _matches(slots[slot], label)}
        for slot, label in labelled:
            if fault := _check_matrix(model, slot, slots[slot], label, declaration, confirmed):
                yield fault
        yield from _check_lists(model, declaration)
    for declaration, own in zip(reading.declarations[1:], labels[1:], strict=True):
        differing = [slot.module for slot, a, b in zip(slots, labels[0], own, strict=True) if a and b and a != b]
        if differing or declaration.kv_cache != reading.declarations[0].kv_cache:
            yield finding("label-conflict", (reading.declarations[0].file, declaration.file, *differing))
