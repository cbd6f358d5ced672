"""Judge the inputs, keys and values that a forward pass measured against the checkpoint's scales for them."""

from collections.abc import Callable, Iterable, Iterator

from ckptfix.codes import Severity
from ckptfix.findings import Finding, finding
from ckptfix.forward.arithmetic import Range
from ckptfix.models.model import Model
from ckptfix.reports.behaviour import InputRange
from ckptfix.validators.side_scales import fix_for_input_scale

# Sound NVFP4 rounding costs a tenth of the inputs. On other text than the calibration's, squared ReLUs clip by 18%.
_NOTABLE_ERROR = 0.25
_GROSS_ERROR = 0.45
# Sound FP8 costs keys and values 3%, and attention magnifies what the keys lose.
_NOTABLE_CACHE_ERROR = 0.1
_GROSS_CACHE_ERROR = 0.25


def summarized(item: Range) -> InputRange:
    """Turn a measured range into its entry in the report."""
    name = item.slot.name if item.slot.expert is None else f"{item.slot.module}.*.{item.slot.role}"
    return InputRange(name, item.largest, item.allowed, item.clipping_error, item.error)


def most_clipped_first(ranges: Iterable[Range]) -> tuple[InputRange, ...]:
    """Return the ranges' entries, those that lose most to clipping first."""
    return tuple(sorted(map(summarized, ranges), key=lambda item: (-item.clipping_error, -item.largest / item.allowed)))


def is_clipped(item: Range) -> bool:
    """Whether clipping makes these values notably wrong."""
    return item.clipping_error > _NOTABLE_ERROR


def _vanishes(item: Range) -> bool:
    return item.error > _GROSS_ERROR and not is_clipped(item)


def check_input_ranges(ranges: Iterable[Range], is_fatal: Callable[[Range], bool], model: Model) -> Iterator[Finding]:
    """Report input scales that do not fit. `is_fatal` says whether a gross error would reach the served model."""
    worst_first = sorted(ranges, key=lambda item: -item.error)
    for code, applies in (("activations-clipped", is_clipped), ("activations-vanish", _vanishes)):
        if found := list(filter(applies, worst_first)):
            worst = summarized(found[0])
            detail = (
                f"The inputs of {worst.name} reach {worst.largest:.3g}, and its input scale is for values up to "
                f"{worst.allowed:.3g}, which makes them wrong by {worst.error:.0%}."
            )
            is_error = any(item.error > _GROSS_ERROR and is_fatal(item) for item in found)
            names = [name for item in found for name in item.scales]
            fix = fix_for_input_scale(model, found[0].slot.name)
            yield finding(code, names, detail, severity="error" if is_error else None, fix=fix)


def check_cache_ranges(ranges: Iterable[Range]) -> Iterator[Finding]:
    """Report KV scales that do not fit the real keys and values."""
    worst_first = sorted(ranges, key=lambda item: -item.error)
    if found := [item for item in worst_first if item.error > _NOTABLE_CACHE_ERROR]:
        worst = summarized(found[0])
        detail = (
            f"The outputs of {worst.name} reach {worst.largest:.3g}, and their scale in the FP8 KV cache is for values "
            f"up to {worst.allowed:.3g}, which makes them wrong by {worst.error:.0%}."
        )
        severity: Severity = "error" if worst.error > _GROSS_CACHE_ERROR else "warning"
        yield finding("kv-scale-unfit", [name for item in found for name in item.scales], detail, severity=severity)
