"""Compare routers' biases with the reference's. Experts are chosen by rank, so only the differences count."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import from_float32, to_float32
from ckptfix.models.model import Model
from ckptfix.storage.arrays import Array, floats

_MOST_OF_SPREAD_LOST = 0.03
_BF16_STEP = 2.0**-8
_CHOOSING_BIASES = (".e_score_correction_bias", ".expert_bias")


def _is_shifted(stored: Array, original: Array, is_of_logits: bool) -> bool:
    """Whether they differ by one constant. An engine rounds a router's logits to bf16, and so a bias in them."""
    ours, theirs = floats(stored), floats(original)
    change = ours - theirs
    rounding = np.abs(ours).max() * (_BF16_STEP if is_of_logits else np.finfo(np.float32).eps)
    return bool(np.std(change) <= max(_MOST_OF_SPREAD_LOST * np.std(theirs), rounding) < abs(np.mean(change)))


def with_shifted_routers(model: Model, reference: Model) -> Model:
    """Return the reference with the model's biases, wherever those are its own plus a constant."""
    tensors = dict(reference.tensors)
    for name, ours in model.tensors.items():
        if name.endswith(_CHOOSING_BIASES) and name in tensors and _is_shifted(ours, tensors[name], is_of_logits=False):
            tensors[name] = ours
    routers = {}
    for name in model.names("router"):
        bias, theirs = model.matrices[name].bias, reference.matrices.get(name)
        has_softmax = model.matrices[name].shape[0] > 1 and model.config.get("scoring_func") != "sigmoid"
        if bias and theirs and theirs.bias and has_softmax and _is_shifted(bias, theirs.bias, is_of_logits=True):
            routers[name] = replace(theirs, bias=bias)
    return replace(reference.with_matrices(routers), tensors=tensors)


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
