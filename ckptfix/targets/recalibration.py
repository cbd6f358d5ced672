"""--recalibrate: which input and KV scales a model gets, and their values from the ranges that tokens reached."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ckptfix.engines import flags
from ckptfix.findings import Refusal, finding
from ckptfix.formats.floats import E4M3_MAX, is_usable_scale
from ckptfix.formats.schemes import Fp8, Nvfp4
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, constant, scalar
from ckptfix.targets import fp4
from ckptfix.targets.conversion import Conversion, Unsuitable
from ckptfix.validators.side_scales import can_calibrate, is_uninitialized

RECALIBRATE = "recalibrate"
_KEEP_NVFP4_INPUT_SCALES = ("auto", "nvfp4", "cutlass", "marlin", "modelopt")
_ONE = constant(np.array(1, np.float32), "F32")

Largest = Callable[[Slot, bool], float | None]
"""The largest input of a projection, or if asked its largest cached output. None where no token reached it."""


class Fresh(Computed):
    """A scale that --recalibrate sets. Until the tokens have run it is 1, so that an output can be planned."""

    __slots__ = ("before",)

    def __init__(self, before: Array | None, value: float = 1.0) -> None:
        super().__init__("F32", (), lambda *unused: np.array(value, np.float32), *filter(None, [before]))
        self.before = before


def _input_scales_wanted(conversion: Conversion) -> list[str]:
    """Those that are there, and those that a label promises. A model with none gets all that a kernel can read."""
    model = conversion.model
    has_none = not any(matrix.input_scale for matrix in model.matrices.values())
    has_nvfp4 = model.has_format(Nvfp4)

    def is_wanted(slot: Slot, matrix: Matrix) -> bool:
        if conversion.options.weight_only and (isinstance(matrix.format, Nvfp4) or not has_nvfp4):
            return False
        if matrix.input_scale:
            return True
        if matrix.input_format or not (isinstance(matrix.format, Nvfp4) or matrix.format == Fp8()):
            return False
        labels = (declaration.label(slot) for declaration in conversion.source.declarations)
        return has_none or any(label and label.input_scale for label in labels)

    slots = (slot for slot in model.slots() if can_calibrate(model, slot.name))
    return [slot.name for slot in slots if is_wanted(slot, model.matrices[slot.name])]


def _kv_scales_wanted(conversion: Conversion) -> list[str]:
    """An FP8 cache stays the producer's choice, or the user's."""
    cache = flags.choice(conversion.deployment.engine_flags, "--kv-cache-dtype")
    is_fp8 = conversion.model.kv_cache == "fp8" or cache in ("fp8", "fp8_e4m3")
    return conversion.model.architecture.kv_scale_names() if is_fp8 else []


def plan_scales(conversion: Conversion) -> None:
    """Put a `Fresh` scale in each place that is to be calibrated. Raises Refusal where there is none."""
    options = conversion.options
    if reason := conversion.model.architecture.why_no_modules:
        raise Refusal(finding("cannot-calibrate", "--recalibrate", f"No tokens can run through it: {reason}."))
    if (
        options.to in _KEEP_NVFP4_INPUT_SCALES
        and conversion.engine.supports(conversion.family)
        and not options.weight_only
    ):
        fp4.cast_mxfp4(conversion)
    inputs, cached = _input_scales_wanted(conversion), _kv_scales_wanted(conversion)
    if not (inputs or cached):
        detail = "It has no NVFP4 or FP8 module that takes an input scale, and no FP8 KV cache."
        fix = "Leave out --recalibrate; or, for KV scales, add: -- --kv-cache-dtype fp8"
        raise Refusal(finding("cannot-calibrate", "--recalibrate", detail, fix=fix))
    model = conversion.model.mapped(lambda matrix: replace(matrix, input_scale=Fresh(matrix.input_scale)), inputs)
    if cached:
        before = {} if is_uninitialized(model) else model.kv_scales or dict.fromkeys(cached, _ONE)
        fresh = {name: Fresh(before.get(name)) for name in cached}
        model = replace(model, kv_scales={**model.kv_scales, **fresh}, kv_cache="fp8")
    what = " and ".join(words for words, names in (("input", inputs), ("KV", cached)) if names)
    conversion.apply(model, RECALIBRATE, f"Calibrated the {what} scales afresh")


def _fresh_scales(model: Model) -> list[Fresh]:
    scales = (*model.kv_scales.values(), *(matrix.input_scale for matrix in model.matrices.values()))
    return [scale for scale in scales if isinstance(scale, Fresh)]


def has_fresh_scales(model: Model) -> bool:
    """Whether any scale is one that --recalibrate sets."""
    return bool(_fresh_scales(model))


def require_scales_kept(conversion: Conversion) -> None:
    """Raise Unsuitable if the target has dropped them all. `auto` may take one, for a source whose own were bad."""
    source = conversion.source.model
    had_scales = source.kv_cache or any(matrix.input_scale for matrix in source.matrices.values())
    if not (has_fresh_scales(conversion.model) or (had_scales and conversion.options.to == "auto")):
        raise Unsuitable("it holds none of the scales that --recalibrate computes")


def _with_each(model: Model, new: Callable[[Fresh, Slot, bool, float], Array | None]) -> Model:
    """Replace each fresh scale. `new` also gets its projection, whether it is the cache's, and the largest code."""
    slots = model.architecture.matrices
    matrices = {
        name: replace(matrix, input_scale=new(matrix.input_scale, slots[name], False, matrix.largest_input_code))
        for name, matrix in model.matrices.items()
        if isinstance(matrix.input_scale, Fresh)
    }
    cached = {
        name: new(scale, slots[name.rpartition(".")[0]], True, E4M3_MAX) if isinstance(scale, Fresh) else scale
        for name, scale in model.kv_scales.items()
    }
    return replace(model.with_matrices(matrices), kv_scales={name: scale for name, scale in cached.items() if scale})


def with_room_for(model: Model, largest: Largest) -> Model:
    """Return the model with each fresh scale set. One that no token reached is the source's again."""

    def new(scale: Fresh, slot: Slot, is_cache: bool, largest_code: float) -> Array | None:
        value = largest(slot, is_cache)
        return Fresh(scale.before, value / largest_code) if value else scale.before

    return _with_each(model, new)


def with_old_scales(model: Model) -> Model | None:
    """Return the model with the scales that the fresh ones replaced, as far as those are usable. None if none is."""

    def usable(scale: Fresh) -> Array | None:
        return scale.before if scale.before and is_usable_scale(scalar(scale.before)) else None

    if not any(map(usable, _fresh_scales(model))):
        return None
    return _with_each(model, lambda scale, *place: usable(scale) or scale)
