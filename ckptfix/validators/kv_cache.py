"""Check the KV cache's format and scales, from the checkpoint alone."""

from collections.abc import Iterator

import numpy as np

from ckptfix.codes import Severity
from ckptfix.codes.entry import DROP_KV_SCALES
from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import E4M3_MAX, is_usable_scale
from ckptfix.mappers.kv_scales import on_attention
from ckptfix.models.model import Model
from ckptfix.storage.numeric import floats, scalar
from ckptfix.validators.values import check_scalar

# The largest key or value that a scale leaves room for, over their typical size. docs/limits.md has the measurements.
LEAST_ROOM = 0.3
_LARGEST_KEY = 2e3
# No calibration, however wrong, leaves room for values outside this range.
_CONCEIVABLE = (1e-8, 1e8)
_SAMPLED_ROWS = 64


def typical_output(model: Model, projection: str) -> float:
    """Return the root mean square of a projection's outputs, were the normalized hidden state white noise."""
    matrix = model.matrices[projection].rows(slice(_SAMPLED_ROWS))
    norm = model.architecture.family.norm_before(model.architecture.matrices[projection])
    assert norm is not None
    with np.errstate(all="ignore"):
        energies = np.square(matrix.decoded().read() * floats(model.tensors[norm])).sum(axis=1)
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
    scale, projection = model.kv_scales[name], name.rpartition(".")[0]
    room, typical = (
        scalar(scale) * E4M3_MAX,
        typical_output(model, projection) if _is_cached_as_it_is(model, projection) else 0,
    )
    # Weights that are absurd themselves are reported elsewhere, and say nothing of the scale.
    if room < LEAST_ROOM * typical and typical < _LARGEST_KEY:
        yield finding("kv-scale-too-small", scale.origin)
    elif room > _LARGEST_KEY:
        detail = "A KV scale allows for values far larger than a model has; it may be inverted."
        severity: Severity = "error" if room > 10 * _LARGEST_KEY else "warning"
        yield finding("scale-implausible", scale.origin, detail, severity=severity, fix=DROP_KV_SCALES)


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
        yield finding("kv-scales-uncalibrated", [scale.origin for scale in model.kv_scales.values()])
    elif model.kv_scales:
        if absent := _absent_names(model):
            yield finding("kv-scales-missing", ("kv_cache_quant_algo", *absent))
        for name, scale in model.kv_scales.items() if model.has_data else ():
            yield from check_scalar(scale, "A KV scale", DROP_KV_SCALES)
            if is_usable_scale(scalar(scale)):
                yield from _check_room(model, name)
