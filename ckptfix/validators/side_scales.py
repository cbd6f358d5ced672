"""Check the scales beside the weights' own: of the inputs, of fused matrices, and of the KV cache."""

from collections.abc import Iterator
from math import inf

import numpy as np

from ckptfix.codes import Severity
from ckptfix.codes.entry import CALIBRATE_INPUTS, CALIBRATE_KV
from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import E4M3_MAX, is_usable_scale
from ckptfix.formats.schemes import Nvfp4
from ckptfix.mappers.side_scales import on_attention
from ckptfix.models.model import Model
from ckptfix.models.patterns import is_rare
from ckptfix.remedies import Remedy, by_converting
from ckptfix.storage.arrays import Array, floats, scalar
from ckptfix.validators.values import check_scalar

_LARGEST_INPUT = 1e4
_DROP_INPUT_SCALES = by_converting("Calibrate the model again, or drop the input scales:", weight_only=True)
_DROP_KV_SCALES = by_converting("Calibrate the KV cache again, or drop its scales:", allow_lossy=True)
# The largest key or value that a scale leaves room for, over their typical size. docs/limits.md has the measurements.
LEAST_ROOM = 0.3
_LARGEST_KEY = 2e3
# No calibration, however wrong, leaves room for values outside this range.
_CONCEIVABLE = (1e-8, 1e8)
_SAMPLED_ROWS = 64


def can_calibrate(model: Model, name: str) -> bool:
    """Whether the forward pass reaches this matrix's inputs, and would round them as its kernel does."""
    slot = model.architecture.matrices[name]
    is_run = not (model.architecture.why_no_modules or slot.is_mtp or slot.kind in ("tower", "embedding"))
    matrix = model.matrices[name]
    return is_run and not matrix.decoded_from and matrix.activations in (None, "nvfp4", "fp8")


def fix_for_input_scale(model: Model, name: str) -> Remedy:
    """Return the remedy for a matrix's bad input scale."""
    return CALIBRATE_INPUTS if can_calibrate(model, name) else _DROP_INPUT_SCALES


def _fix_for_kv_scales(model: Model) -> Remedy:
    are_known = model.kv_scales.keys() <= set(model.architecture.kv_scale_names())
    return CALIBRATE_KV if are_known and not model.architecture.why_no_modules else _DROP_KV_SCALES


def _input_scale_name(model: Model, name: str, present: Array) -> str:
    """What the absent tensor would be called, going by one that is there."""
    suffix = present.origin.rpartition(".")[2]
    codes = model.matrices[name].codes.origin
    return f"{codes.rpartition('.')[0]}.{suffix}" if suffix.startswith("input") else f"{codes}_input_scale"


def check_input_scales(model: Model) -> Iterator[tuple[str, Finding]]:
    """Yield each matrix whose input scale is bad, or absent beside others, with its finding."""
    for expert_group in model.architecture.expert_groups:
        names = [name for name in expert_group.matrices() if model.matrices[name].global_scale]
        present = [matrix.input_scale for matrix in model.select(names) if matrix.input_scale]
        for name in names:
            if present and model.matrices[name].input_scale is None:
                where = _input_scale_name(model, name, present[0])
                yield name, finding("input-scale-missing", where, fix=fix_for_input_scale(model, name))
    if not model.has_data:
        return
    for name, matrix in model.matrices.items():
        if matrix.input_scale:
            for item in check_scalar(matrix.input_scale, "An input scale", fix_for_input_scale(model, name)):
                yield name, item


def _is_measured(input_scale: float) -> bool:
    """One of ModelOpt's recipes sets every input scale to 1 on purpose."""
    return is_usable_scale(input_scale) and input_scale != 1


def check_calibration(model: Model, quantizes_activations: bool) -> Iterator[Finding]:
    """Report input scales that are far too large, or copied from another projection."""
    # Scales that leave room for activations far larger than any model has are mostly reciprocals.
    for name, matrix in model.matrices.items():
        if matrix.input_scale and _LARGEST_INPUT < matrix.largest_input() < inf:
            is_read = quantizes_activations or matrix.activations != "nvfp4"
            detail = "An input scale allows for values far larger than a model has; it may be inverted."
            severity: Severity = "error" if is_read and matrix.largest_input() > 10 * _LARGEST_INPUT else "warning"
            fix = fix_for_input_scale(model, name)
            yield finding("scale-implausible", matrix.input_scale.origin, detail, severity=severity, fix=fix)
    # The two projections see different activations, so equal input scales in every expert mean a copy.
    for expert_group in model.architecture.expert_groups:
        ups = [matrix.input_scale for matrix in model.select(expert_group.matrices(expert_group.roles[-2]))]
        downs = [matrix.input_scale for matrix in model.select(expert_group.matrices(expert_group.roles[-1]))]
        pairs = zip(ups, downs, strict=True)
        if all(up and down and scalar(up) == scalar(down) and _is_measured(scalar(up)) for up, down in pairs):
            where = [down.origin for down in downs if down]
            fix = fix_for_input_scale(model, expert_group.matrix(0, expert_group.roles[-1]))
            yield finding("input-scale-copied", where, severity="error" if quantizes_activations else None, fix=fix)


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


def typical_output(model: Model, projection: str) -> float:
    """Return the root mean square of a projection's outputs, were the normalized hidden state white noise."""
    matrix = model.matrices[projection]
    norm = model.architecture.family.norm_before(model.architecture.matrices[projection])
    assert norm is not None
    with np.errstate(all="ignore"):
        energies = np.square(matrix.first_rows(_SAMPLED_ROWS) * floats(model.tensors[norm])).sum(axis=1)
        return float(np.sqrt(np.median(energies)))


def is_uninitialized(model: Model) -> bool:
    """llm-compressor saves whatever was in memory where its observers never saw the keys and values."""
    rooms = [scalar(scale) * E4M3_MAX for scale in model.kv_scales.values()] if model.has_data else []
    absurd = [room for room in rooms if not _CONCEIVABLE[0] < room < _CONCEIVABLE[1]]
    return len(absurd) > len(rooms) / 2 and len(set(map(str, absurd))) > 1


def _is_cached_as_it_is(model: Model, projection: str) -> bool:
    """Whether the projection reads a norm, and no second norm comes between it and the cache."""
    slot = model.architecture.matrices.get(projection)
    if slot is None or model.architecture.family.norm_before(slot) is None:
        return False
    return not any(f"{projection.removesuffix('proj')}{norm}.weight" in model.tensors for norm in ("norm", "layernorm"))


def _check_room(model: Model, name: str) -> Iterator[Finding]:
    scale = model.kv_scales[name]
    projection = name.rpartition(".")[0]
    room = scalar(scale) * E4M3_MAX
    typical = typical_output(model, projection) if _is_cached_as_it_is(model, projection) else 0
    # Weights that are absurd themselves are reported elsewhere, and say nothing of the scale.
    if room < LEAST_ROOM * typical and typical < _LARGEST_KEY:
        yield finding("kv-scale-too-small", scale.origin, fix=_fix_for_kv_scales(model))
    elif room > _LARGEST_KEY:
        detail = "A KV scale allows for values far larger than a model has; it may be inverted."
        severity: Severity = "error" if room > 10 * _LARGEST_KEY else "warning"
        yield finding("scale-implausible", scale.origin, detail, severity=severity, fix=_fix_for_kv_scales(model))


def _absent_names(model: Model) -> list[str]:
    """Spelled as the scales that are present are."""
    absent = [name for name in model.architecture.kv_scale_names() if name not in model.kv_scales]
    is_on_projection = any("_proj." in scale.origin for scale in model.kv_scales.values())
    return [model.architecture.stored_name(name if is_on_projection else on_attention(name)) for name in absent]


def check_kv_cache(model: Model) -> Iterator[Finding]:
    """Report an unknown KV format, and scales that are bad or partly absent. No scales at all means scales of 1."""
    if model.kv_cache not in (None, "fp8"):
        detail = f"The config declares a KV cache in {model.kv_cache}, and ckptfix judges only FP8 and bf16 caches."
        yield finding("kv-cache-unsupported", "kv_cache_quant_algo", detail)
    elif is_uninitialized(model):
        fix = (
            None if _fix_for_kv_scales(model) is CALIBRATE_KV else by_converting("To serve it with a bf16 cache, run:")
        )
        yield finding("kv-scales-uncalibrated", [scale.origin for scale in model.kv_scales.values()], fix=fix)
    elif model.kv_scales:
        if absent := _absent_names(model):
            yield finding("kv-scales-missing", ("kv_cache_quant_algo", *absent), fix=_fix_for_kv_scales(model))
        if not model.has_data:
            return
        for name, scale in model.kv_scales.items():
            yield from check_scalar(scale, "A KV scale", _fix_for_kv_scales(model))
            if is_usable_scale(scalar(scale)):
                yield from _check_room(model, name)
