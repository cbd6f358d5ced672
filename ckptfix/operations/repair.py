"""Decide which faults of the source are repaired, and refuse the rest."""

from dataclasses import replace

from ckptfix.codes import CODES
from ckptfix.findings import Finding, Refusal, errors, finding, usage_error
from ckptfix.formats.schemes import Nvfp4
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.operations.checks import FileChecks
from ckptfix.operations.draft import Draft
from ckptfix.progress import Progress
from ckptfix.reports import Step
from ckptfix.storage.numeric import scalar
from ckptfix.transforms import repairs
from ckptfix.transforms.block_scales import with_shared_global_scale
from ckptfix.transforms.misreadings import KINDS, Misreading
from ckptfix.validators import scale_sets
from ckptfix.validators.difference import measure
from ckptfix.validators.kv_cache import check_kv_cache
from ckptfix.validators.values import Faults, scan_values

_VALUE_REPAIRS = (
    ("scale-not-finite", repairs.with_clamped_scales, "Clamped NaN block scales to the largest value", True),
    ("scale-negative", repairs.with_signs_in_codes, "Moved the signs of negative block scales into the codes", False),
    ("scale-inverted", repairs.with_inverted_global_scale, "Inverted global scales", False),
)
_LEFT_TO_THE_TARGET = ("act-order", "experts-unquantized")
# Above this, an inverted global scale can imply weights of an ordinary size, and only a reference shows it.
_AMBIGUOUS_SCALE = 0.05


def _inverted_by_reference(model: Model, reference: Model) -> Faults:
    faults = {}
    for name, matrix in model.matrices.items():
        scale, other = matrix.global_scale, reference.matrices.get(name)
        if scale and other and other.shape == matrix.shape and _AMBIGUOUS_SCALE < (value := scalar(scale)) < 1e18:
            slope = measure(model.architecture.matrices[name], matrix.rows(slice(32)), other.rows(slice(32))).slope
            if abs(slope - 1) > 0.1 and abs(slope / value**2 - 1) < 0.05:
                faults[name] = [
                    finding("scale-inverted", scale.origin, "The reference shows an inverted global scale.")
                ]
    return faults


def _repair_values(draft: Draft, faults: Faults) -> None:
    before = draft.model
    for code, repair, description, guessed in _VALUE_REPAIRS:
        found = {name: [item for item in items if item.code == code] for name, items in faults.items()}
        names = [name for name, items in found.items() if items and name in draft.model.matrices]
        if draft.apply(draft.model.mapped(repair, names), code, description, "lossy" if guessed else "exact"):
            draft.repaired([item for name in names for item in found[name]], guessed)
    if draft.model is not before:
        faults = scan_values(draft.model, draft.context.team, Progress())
    left = [item for items in faults.values() for item in items]
    if draft.heeded(left):
        raise Refusal(*left)
    draft.notes += left


def _undo(draft: Draft, misreading: Misreading) -> None:
    if not (names := misreading.matrices(draft.model)):
        detail = f"--undo {str(misreading)[:80]} matches no matrix that could have that fault."
        raise usage_error("--undo", detail, "Take the option from the remedy that ckptfix verify prints.")
    model = misreading.undone(draft.model)
    rounds = any(model.matrices[name].is_dense and not draft.model.matrices[name].is_dense for name in names)
    description = f"{KINDS[misreading.code].step}, in {len(names)} matrices"
    draft.apply(model, misreading.code, description, "rounding" if rounds else "exact")


def repair_source(draft: Draft, checks: FileChecks, reference: Model | None) -> None:
    """What every target needs. Faults in names, labels and the index go away by themselves, as all are written anew."""
    faults = [item for item in checks.structure if item.severity != "info" and item.code not in _LEFT_TO_THE_TARGET]
    beyond_repair = [item for item in errors(faults) if CODES[item.code].repair == "none"]
    if draft.heeded(beyond_repair):
        raise Refusal(*draft.heeded([*beyond_repair, *checks.findings]))
    draft.notes += beyond_repair
    draft.notes += [item for item in checks.structure if item.severity == "info" or item.code == "shard-ignored"]
    for code in dict.fromkeys(item.code for item in faults if CODES[item.code].repair != "none"):
        guessed = CODES[code].repair == "lossy"
        draft.steps.append(Step(code, f"Repaired: {CODES[code].summary}".rstrip("."), "lossy" if guessed else "exact"))
        draft.repaired([item for item in faults if item.code == code], guessed)
    inverted = _inverted_by_reference(draft.model, reference) if reference and draft.model.has_data else {}
    _repair_values(draft, checks.values | inverted)
    for text in draft.options.undo or ():
        _undo(draft, Misreading.parse(text))


def _share_global_scales(draft: Draft) -> None:
    model = draft.model
    shared: dict[bool, dict[str, Matrix]] = {True: {}, False: {}}
    for names, fault in scale_sets.unshared_global_scales(model) if model.has_data else ():
        matrices, exact = with_shared_global_scale([model.matrices[name] for name in names])
        shared[exact].update(zip(names, matrices, strict=True))
        draft.repaired([fault], guessed=not exact)
    description = "Gave fused matrices one global scale"
    draft.apply(draft.model.with_matrices(shared[True]), "scale-not-shared", description)
    description += ", rounding their block scales"
    draft.apply(draft.model.with_matrices(shared[False]), "scale-not-shared", description, "lossy")


def _drop(draft: Draft, model: Model, what: str) -> None:
    before = [*draft.model.kv_scales.values(), *(matrix.input_scale for matrix in draft.model.matrices.values())]
    after = {*model.kv_scales.values(), *(matrix.input_scale for matrix in model.matrices.values())}
    dropped = [array.origin for array in before if array and array not in after]
    if draft.apply(model, "drop", f"Left out {what}") and dropped:
        draft.notes.append(finding("tensors-dropped", dropped))


def drop_input_scales(draft: Draft) -> None:
    """For the targets that do not quantize activations."""
    _drop(draft, repairs.without_input_scales(draft.model, draft.model.matrices), "the input scales")


def drop_side_scales(draft: Draft) -> None:
    """For the targets that quantize neither activations nor the KV cache."""
    drop_input_scales(draft)
    what = "the KV cache scales" if draft.model.kv_scales else "the KV cache's label, so that the cache is bf16"
    _drop(draft, repairs.without_kv_cache(draft.model), what)


def repair_kv_cache(draft: Draft) -> None:
    """For the targets that can declare an FP8 KV cache. It is kept unless its format or its scales are unusable."""
    found, plain = list(check_kv_cache(draft.model)), repairs.without_kv_cache(draft.model)
    if any(CODES[item.code].repair == "automatic" for item in found):
        _drop(draft, plain, "the KV cache's label and scales, so that the cache is bf16")
        fix = "convert left them out, so the engine keeps the cache in bf16."
        draft.notes += [
            replace(item, severity="warning", message=f"In the source: {item.message}", fix=fix) for item in found
        ]
    elif faults := errors(found):
        _guess(draft, plain, faults, "Left out the KV cache scales, as some are bad or absent")
    else:
        draft.notes += found


def _guess(draft: Draft, model: Model, faults: list[Finding], description: str) -> None:
    if faults and draft.apply(model, faults[0].code, description, "lossy"):
        draft.repaired(faults, guessed=True)


def repair_side_scales(draft: Draft) -> None:
    """For the targets that keep ModelOpt's scales as they are."""
    _share_global_scales(draft)
    if draft.options.weight_only:
        _drop(draft, repairs.weight_only(draft.model), "the input scales, and labelled the result W4A16")
    faults = list(scale_sets.check_input_scales(draft.model))
    guessed = repairs.with_largest_input_scales(draft.model, [name for name, _ in faults])
    _guess(draft, guessed, [item for _, item in faults], "Took the layer's largest input scale for absent or bad ones")
    model, architecture = draft.model, draft.model.architecture
    for names in [
        *architecture.fused_sets(),
        *(expert_group.matrices() for expert_group in architecture.expert_groups),
    ]:
        matrices = [model.matrices[name] for name in names]
        if all(isinstance(m.format, Nvfp4) for m in matrices) and len({m.input_scale is None for m in matrices}) > 1:
            model = repairs.without_input_scales(model, names)
    _drop(draft, model, "the input scales of modules that have only some")
    repair_kv_cache(draft)
