"""Judge how large the weights are that a matrix's scales imply: by itself, and beside the matrices like it."""

from collections.abc import Iterator, Mapping
from statistics import median_low

from ckptfix.findings import Finding, finding
from ckptfix.models.model import Model
from ckptfix.storage.numeric import scalar

# The largest weight of a trained matrix lies well within the first two, and nearly always within the third.
ABSURDLY_LARGE, ABSURDLY_SMALL, _ORDINARY = 3e4, 1e-12, (1e-4, 64.0)
# One layer's experts are alike. Between layers, and with outliers, trained models differ by a hundredfold and more.
_FAR_FROM_EXPERTS, _FAR_FROM_LAYERS, _NEAR = 300, 3000, 10
_TOO_SMALL = "The scales imply weights hundreds of times smaller than those of the matrices like it."


def _is_sound(largest_weight: float) -> bool:
    return ABSURDLY_SMALL < largest_weight < ABSURDLY_LARGE


def _peers(model: Model, largest_weights: Mapping[str, float]) -> dict[str, tuple[float, int]]:
    """For each matrix with a global scale of its own: what is usual for its kind, and how far from that is absurd."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in largest_weights:
        slot, scale = model.architecture.matrices[name], model.matrices[name].global_scale
        if scale:
            # Stacked experts mostly share one scale, so theirs are held against all the layers' projections.
            by_layer = slot.expert is not None and not model.architecture.family.stacks_experts
            groups.setdefault((slot.module, slot.role) if by_layer else (), []).append(name)
    usual: dict[str, tuple[float, int]] = {}
    for key, names in groups.items():
        # The lower median of distinct values: a shared scale counts once, and of two the wrong one is the larger.
        sound = {largest_weights[name] for name in names if _is_sound(largest_weights[name])}
        if sound:
            usual |= dict.fromkeys(names, (median_low(sound), _FAR_FROM_EXPERTS if key else _FAR_FROM_LAYERS))
    return usual


def check_magnitudes(model: Model, largest_weights: Mapping[str, float]) -> Iterator[tuple[str, Finding]]:
    """Report implausible scales, given the largest weight that each quantized matrix's scales allow."""
    peers = _peers(model, largest_weights)
    for name, largest_weight in largest_weights.items():
        matrix, (usual, far) = model.matrices[name], peers.get(name, (largest_weight, 1))
        stored = matrix.global_scale or matrix.scales
        if stored is None or largest_weight == 0:
            continue
        if not _is_sound(largest_weight) or largest_weight > usual * far:
            inverse = largest_weight / scalar(stored) ** 2 if matrix.global_scale else 0
            low, high = (usual / _NEAR, usual * _NEAR) if far == _FAR_FROM_EXPERTS else _ORDINARY
            yield name, finding("scale-inverted" if low < inverse < high else "scale-implausible", stored.origin)
        elif largest_weight < usual / far:  # An expert that training left dead can be so small, so this is no error.
            yield name, finding("scale-implausible", stored.origin, _TOO_SMALL, severity="warning")
