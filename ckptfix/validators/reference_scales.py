"""Compare with a reference what is not a weight: input scales, KV scales, and the biases that choose experts."""

from collections.abc import Iterator

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import from_float32, is_usable_scale, to_float32
from ckptfix.models.model import Model
from ckptfix.storage.numeric import floats, scalar
from ckptfix.validators.difference import Difference
from ckptfix.validators.kv_cache import is_uninitialized
from ckptfix.validators.lines import median

_ROUNDING = 0.01
# Two calibrations of one model see other outliers, so only a large factor says anything.
MOST_BETWEEN_CALIBRATIONS, _MOST_ON_THE_SAME_WEIGHTS = 8.0, 4.0
_MOST_OF_SPREAD_LOST = 0.03
_CALIBRATED_APART = "Input or KV scales differ from the reference's, by no more than another calibration explains."


def scale_ratios(model: Model, reference: Model) -> dict[str, float]:
    """Return the range of each usable input or KV scale over the reference's, by its stored name."""
    pairs: dict[str, tuple[float, float]] = {}
    for name, ours in model.matrices.items():
        theirs = reference.matrices.get(name)
        if ours.input_scale and theirs and theirs.input_scale:
            pair = ours.largest_input(), theirs.largest_input()
            if pair[0] != pair[1] or ours.input_scale.origin not in pairs:  # One tensor may hold all the experts'.
                pairs[ours.input_scale.origin] = pair
    for name, scale in model.kv_scales.items():
        if name in reference.kv_scales and not (is_uninitialized(model) or is_uninitialized(reference)):
            pair = scalar(scale), scalar(reference.kv_scales[name])
            if 1 not in pair:  # A scale of 1 is a plain cast, and no calibration.
                pairs[scale.origin] = pair
    return {name: pair[0] / pair[1] for name, pair in pairs.items() if all(map(is_usable_scale, pair))}


def check_scales(model: Model, reference: Model, differences: list[Difference]) -> Iterator[Finding]:
    """Report input and KV scales that differ: at all in one calibration, or by more than two calibrations do."""
    ratios = scale_ratios(model, reference)
    values = np.array(list(ratios.values()))
    errors = np.array([item.relative_error for item in differences if item.is_matrix])
    has_one_ratio = bool(ratios) and np.isclose(values, median(values), rtol=1e-4).mean() >= 0.5
    has_same_weights = median(errors) < _ROUNDING
    differing = {name: max(ratio, 1 / ratio) for name, ratio in ratios.items() if abs(ratio - 1) > _ROUNDING}
    most = _MOST_ON_THE_SAME_WEIGHTS if has_same_weights else MOST_BETWEEN_CALIBRATIONS
    if has_one_ratio and has_same_weights:
        yield from (finding("scales-differ", name) for name in differing)
    elif far := [name for name, factor in differing.items() if factor > most]:
        detail = f"Input or KV scales are over {most:g} times the reference's, or under 1/{most:g} of them."
        yield finding("scales-differ", far, f"{detail} Two calibrations of one model do not differ so much.")
    elif has_same_weights and differing:
        fix = "If it was calibrated again, nothing: the forward pass holds them to real activations."
        yield finding("scales-differ", differing, _CALIBRATED_APART, severity="warning", fix=fix)
    if model.kv_cache == "fp8" and not model.kv_scales and not is_uninitialized(reference):
        lost = [scale.origin for scale in reference.kv_scales.values() if scalar(scale) != 1]
        detail = "The reference has calibrated KV scales, and this FP8 cache has none, which means scales of 1."
        fix = "Export it again with its scales, unless the forward pass finds that 1 suits the keys and values."
        yield from (finding("scales-differ", name, detail, severity="warning", fix=fix) for name in lost)


def check_router_biases(model: Model, reference: Model) -> Iterator[Finding]:
    """Report routing biases rounded to 16 bits. Only their differences count, and large biases lose those."""
    for name, stored in model.tensors.items():
        if not (name.endswith(".e_score_correction_bias") and name in reference.tensors):
            continue
        ours, theirs = floats(stored), floats(reference.tensors[name])
        roundings = (to_float32(from_float32(theirs, dtype), dtype) for dtype in ("BF16", "F16"))
        if any(np.array_equal(ours, rounded) for rounded in roundings):
            if np.std(ours - theirs) > _MOST_OF_SPREAD_LOST * np.std(theirs):
                yield finding("router-bias-rounded", stored.origin)
            elif np.unique(ours).size < np.unique(theirs).size:
                detail = "The routing biases were rounded to 16 bits, which makes a few nearly equal ones tie."
                yield finding("router-bias-rounded", stored.origin, detail, severity="warning")
