"""Decide which faults of the source are repaired, and refuse the rest."""

from ckptfix.codes import CODES
from ckptfix.context import Context, Progress
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Refusal, finding, usage_error
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import Model
from ckptfix.options import ConversionOptions
from ckptfix.storage.arrays import scalar
from ckptfix.targets import recalibration, restoration, shaping
from ckptfix.targets.conversion import Conversion
from ckptfix.transforms import repairs
from ckptfix.transforms.layout_faults import KINDS, LayoutFault
from ckptfix.transforms.padding import restored
from ckptfix.validators.checks import FileChecks
from ckptfix.validators.difference import measure
from ckptfix.validators.linears import loadable_only_dense
from ckptfix.validators.reference import check_architecture, check_settings
from ckptfix.validators.values import Faults, scan_values

_VALUE_REPAIRS = {
    "scale-not-finite": (repairs.with_clamped_scales, "Clamped NaN block scales to the largest value"),
    "scale-negative": (repairs.with_signs_in_codes, "Moved the signs of negative block scales into the codes"),
    "scale-inverted": (repairs.with_inverted_global_scale, "Inverted global scales"),
}
_LEFT_TO_THE_TARGET = ("act-order", "experts-unquantized")
# Above this, an inverted global scale can imply weights of an ordinary size, and only a reference shows it.
_AMBIGUOUS_SCALE = 0.05


def _inverted_by_reference(model: Model, reference: Model) -> Faults:
    faults = {}
    for name, matrix in model.matrices.items():
        scale = matrix.global_scale
        other = reference.matrices.get(name)
        if not (scale and other and other.shape == matrix.shape and _AMBIGUOUS_SCALE < scalar(scale) < 1e18):
            continue
        slope = measure(model.architecture.matrices[name], matrix.rows(slice(32)), other.rows(slice(32))).slope
        if abs(slope - 1) > 0.1 and abs(slope / scalar(scale) ** 2 - 1) < 0.05:
            faults[name] = [finding("scale-inverted", scale.origin, "The reference shows an inverted global scale.")]
    return faults


def _repair_values(conversion: Conversion, faults: Faults) -> None:
    before = conversion.model
    for code, (repair, description) in _VALUE_REPAIRS.items():
        is_guess = code == "scale-not-finite"  # Nothing says what the scale was.
        found = {name: [item for item in items if item.code == code] for name, items in faults.items()}
        names = [name for name, items in found.items() if items and name in conversion.model.matrices]
        model = conversion.model.mapped(repair, names)
        if conversion.apply(model, code, description, "lossy" if is_guess else "exact"):
            conversion.repaired([item for name in names for item in found[name]], is_guess)
    if conversion.model is not before:
        faults = scan_values(conversion.model, conversion.context.team, Progress())
    left = [item for items in faults.values() for item in items]
    if conversion.blocking(left):
        raise Refusal(*left)
    conversion.notes += left


def _undo(conversion: Conversion, fault: LayoutFault) -> None:
    if not (names := fault.matrices(conversion.model)):
        detail = f"--undo {str(fault)[:80]} matches no matrix that could have that fault."
        raise usage_error("--undo", detail, "Take the option from the remedy that ckptfix verify prints.")
    model = fault.undone(conversion.model)
    rounds = any(model.matrices[name].is_dense and not conversion.model.matrices[name].is_dense for name in names)
    description = f"{KINDS[fault.code].step}, in {len(names)} matrices"
    conversion.apply(model, fault.code, description, "rounding" if rounds else "exact")


def _repair_source(conversion: Conversion, checks: FileChecks, reference: Model | None) -> None:
    """Faults in names, labels and the index go, as all are written anew."""
    faults = [item for item in checks.structure if item.severity != "info" and item.code not in _LEFT_TO_THE_TARGET]
    if any(item.code == "input-scale-unused" for item in checks.structure):
        conversion.record("drop", "Left out input scales that the weight-only label gives no use")
    beyond_repair = [item for item in faults if CODES[item.code].repair == "none"]
    if conversion.blocking(beyond_repair):
        raise Refusal(*conversion.blocking([*beyond_repair, *checks.findings]))
    conversion.notes += beyond_repair
    conversion.notes += [item for item in checks.structure if item.severity == "info"]
    for code in dict.fromkeys(item.code for item in faults if CODES[item.code].repair != "none"):
        guessed = CODES[code].repair == "lossy"
        conversion.record(code, f"Repaired: {CODES[code].summary}".rstrip("."), "lossy" if guessed else "exact")
        conversion.repaired([item for item in faults if item.code == code], guessed)
    values = checks.values
    if reference and reference.has_data and conversion.model.has_data:
        values = values | _inverted_by_reference(conversion.model, reference)
    _repair_values(conversion, values)
    for text in conversion.options.undo:
        _undo(conversion, LayoutFault.parse(text))
    if any(item.code == "head-not-tied" for item in faults):
        conversion.model = repairs.untied(conversion.model)
    shaping.dequantize(conversion, [name for names, _ in loadable_only_dense(conversion.model) for name in names])


def start_conversion(
    reading: Reading,
    checks: FileChecks,
    reference: Model | None,
    options: ConversionOptions,
    deployment: Deployment,
    context: Context,
) -> Conversion:
    """Return the source with the repairs that every target needs. Raises Refusal."""
    conversion = Conversion(reading, reading.model, options, deployment, context)
    conversion.apply(restored(reading.model), "restore", "Undid the padding or reordering of an earlier conversion")
    if reference:  # Another model is refused before the writing, which may take an hour.
        mismatch = check_architecture(conversion.model, reference)
        if differences := conversion.blocking([mismatch] if mismatch else check_settings(conversion.model, reference)):
            raise Refusal(*differences)
    _repair_source(conversion, checks, reference)
    if options.restore:
        restoration.restore(conversion, reference)
    if options.recalibrate:
        recalibration.plan_scales(conversion)
    return conversion
