"""Scales that must agree with, or exist beside, other scales: input scales, and those of fused matrices."""

from collections.abc import Iterator
from math import inf

from ckptfix.codes import Severity
from ckptfix.codes.entry import DROP_OR_GUESS_INPUT_SCALES
from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import is_usable_scale
from ckptfix.formats.schemes import Nvfp4
from ckptfix.models.model import Model
from ckptfix.models.patterns import is_rare
from ckptfix.remedies import by_converting
from ckptfix.storage.numeric import scalar
from ckptfix.validators.values import check_scalar

_LARGEST_INPUT = 1e4
_RANGE_FIX = by_converting("Calibrate the model again, or drop the input scales:", weight_only=True)


def _input_scale_name(model: Model, name: str, sibling: str) -> str:
    """What the absent tensor would be called, going by one that is there."""
    stored = model.matrices[sibling].input_scale
    suffix = stored.origin.rpartition(".")[2] if stored else "input_scale"
    codes = model.matrices[name].codes.origin
    return f"{codes.rpartition('.')[0]}.{suffix}" if suffix.startswith("input") else f"{codes}_input_scale"


def check_input_scales(model: Model) -> Iterator[tuple[str, Finding]]:
    """Yield each matrix whose input scale is bad, or absent beside others, with its finding."""
    for expert_group in model.architecture.expert_groups:
        names = [name for name in expert_group.matrices() if model.matrices[name].global_scale]
        if calibrated := [name for name in names if model.matrices[name].input_scale]:
            for name in names:
                if model.matrices[name].input_scale is None:
                    yield name, finding("input-scale-missing", _input_scale_name(model, name, calibrated[0]))
    for name, matrix in model.matrices.items() if model.has_data else ():
        if matrix.input_scale:
            yield from (
                (name, item) for item in check_scalar(matrix.input_scale, "An input scale", DROP_OR_GUESS_INPUT_SCALES)
            )


def _check_ranges(model: Model, quantizes_activations: bool) -> Iterator[Finding]:
    """Scales that leave room for activations far larger than any model has are mostly reciprocals."""
    for matrix in model.matrices.values():
        if matrix.input_scale and _LARGEST_INPUT < (largest := matrix.largest_input()) < inf:
            is_read = quantizes_activations or matrix.activations != "nvfp4"
            detail = "An input scale allows for values far larger than a model has; it may be inverted."
            severity: Severity = "error" if is_read and largest > 10 * _LARGEST_INPUT else "warning"
            yield finding("scale-implausible", matrix.input_scale.origin, detail, severity=severity, fix=_RANGE_FIX)


def _is_measured(input_scale: float) -> bool:
    """One of ModelOpt's recipes sets every input scale to 1 on purpose."""
    return is_usable_scale(input_scale) and input_scale != 1


def check_calibration(model: Model, quantizes_activations: bool) -> Iterator[Finding]:
    """Report input scales that are far too large, or copied from another projection."""
    yield from _check_ranges(model, quantizes_activations)
    # The two projections see different activations, so equal input scales in every expert mean a copy.
    for expert_group in model.architecture.expert_groups:
        ups, downs = (
            [model.matrices[name].input_scale for name in expert_group.matrices(role)]
            for role in expert_group.roles[-2:]
        )
        pairs = zip(ups, downs, strict=True)
        if all(up and down and scalar(up) == scalar(down) and _is_measured(scalar(up)) for up, down in pairs):
            where = [down.origin for down in downs if down]
            yield finding("input-scale-copied", where, severity="error" if quantizes_activations else "warning")


def unshared_global_scales(model: Model) -> Iterator[tuple[list[str], Finding]]:
    """Yield the fused NVFP4 matrices whose global scales differ. The engine requantizes FP8 ones as it loads them."""
    for names in model.architecture.fused_sets():
        scales = [m.global_scale for m in map(model.matrices.get, names) if m and isinstance(m.format, Nvfp4)]
        stored = [scale for scale in scales if scale]
        if len(stored) == len(names) and len(set(stored)) > 1:
            values = set(map(scalar, stored))
            if len(values) > 1 and all(map(is_usable_scale, values)):
                yield names, finding("scale-not-shared", [scale.origin for scale in stored])


def check_act_order(model: Model) -> Iterator[Finding]:
    """Report the matrices whose columns were quantized out of order."""
    if names := [matrix.group_of_column.origin for matrix in model.matrices.values() if matrix.group_of_column]:
        yield finding("act-order", names)


def check_input_factors(model: Model) -> Iterator[Finding]:
    """Report a lost pre_quant_scale. Producers fold those of a role away in all layers, or in none."""
    if not any(matrix.input_factors for matrix in model.matrices.values()):
        return
    by_role: dict[tuple[str, str], list[str]] = {}
    for slot in model.slots():
        if not model.matrices[slot.name].is_dense:
            by_role.setdefault((slot.kind, slot.role), []).append(slot.name)
    for names in by_role.values():
        lacking = [name for name in names if model.matrices[name].input_factors is None]
        if is_rare(len(lacking), len(names) - len(lacking)):
            where = [model.architecture.stored_name(f"{name}.pre_quant_scale") for name in lacking]
            yield finding("tensor-missing", where, "The matrices like these have a pre_quant_scale.")
