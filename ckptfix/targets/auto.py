"""Choose the target: plan each candidate, judge the plan as the engine would, and take the first that serves."""

from dataclasses import dataclass, replace

from ckptfix.engines.interface import Verdict
from ckptfix.findings import Finding, Refusal, errors, finding
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.model import Model
from ckptfix.remedies import Command, Remedy, by_converting
from ckptfix.reports import Step
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.storage.plan import headers_of
from ckptfix.targets import TARGETS, shaping
from ckptfix.targets.conversion import Conversion, Unsuitable
from ckptfix.targets.dense_experts import give_each_layer_one_format, partly_dense_groups
from ckptfix.targets.target import Formats
from ckptfix.units import format_bytes
from ckptfix.validators.experts import check_unquantized
from ckptfix.validators.labels import check_labels
from ckptfix.validators.scale_sets import check_calibration

_REQUANTIZING = tuple(name for name, target in TARGETS.items() if target.can_requantize)


@dataclass(frozen=True)
class Candidate:
    """One target's planned output, and the engine's verdict on it."""

    conversion: Conversion
    checkpoint: Checkpoint
    reading: Reading
    """The plan, read back as any checkpoint would be."""
    verdict: Verdict
    scale_faults: list[Finding]
    """The errors in its input scales that the deployment's kernel would meet."""

    @property
    def stored(self) -> Model:
        return self.reading.model

    @property
    def faults(self) -> list[Finding]:
        """All the errors that it would have on the deployment."""
        return [*errors(self.verdict.findings), *self.scale_faults]

    @property
    def requantizes(self) -> bool:
        return any(step.name == "requantize" for step in self.conversion.steps)

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.checkpoint.tensors.values())


@dataclass(frozen=True)
class _Offer:
    """The options that give a working output, as the user is offered them."""

    options: tuple[str, ...]
    outcome: str

    @classmethod
    def of(cls, candidate: Candidate, *added: str) -> "_Offer":
        conversion = candidate.conversion
        consent = ["--allow-lossy"] if conversion.guesses else []
        outcome = f"{format_bytes(candidate.size)}, {conversion.fidelity}"
        return cls(("--to", conversion.target, *added, *consent), outcome)

    def __str__(self) -> str:
        return f"{' '.join(self.options)} ({self.outcome})"


def _fold_input_factors(conversion: Conversion) -> None:
    """No engine applies a pre_quant_scale, so it goes into the weights of every module that has one."""
    model = conversion.model
    modules = [*model.modules().values(), *model.architecture.fused_sets()] if _has_input_factors(model) else []
    names = [name for names in modules if any(model.matrices[name].input_factors for name in names) for name in names]
    shaping.dequantize(conversion, dict.fromkeys(names), report=conversion.target != "bf16")


def _has_input_factors(model: Model) -> bool:
    return any(matrix.input_factors for matrix in model.matrices.values())


def _note_dtype(conversion: Conversion, stored: Model) -> None:
    before, after = (model.config.get("dtype", model.config.get("torch_dtype")) for model in (conversion.model, stored))
    if before not in (None, after) and not any(step.name == "dtype-float16" for step in conversion.steps):
        conversion.steps.append(Step("dtype", f"Labelled the model {after}, where the source says {str(before)[:20]}"))


def _run_recipe(conversion: Conversion) -> Checkpoint:
    target, order, family = TARGETS[conversion.target], conversion.options.gate_up, conversion.family
    if target.needs_profile and not conversion.engine.supports(family):
        if not target.is_layout_of(conversion.model):
            raise Unsuitable(f"ckptfix does not know how the engine loads {family.title}")
        target = TARGETS["same"]
    if family.is_gated and order and order not in target.gate_up:
        raise Unsuitable(f"its gate and up are always {target.gate_up[0]}; only nvfp4 follows --gate-up {order}")
    if not target.keeps_input_factors:
        _fold_input_factors(conversion)
    if target.keeps_codes:
        give_each_layer_one_format(conversion)
    return target.recipe(conversion)


def _plan(base: Conversion, target: str) -> Candidate:
    """Plan and judge one target, with the linear layers in bf16 that the engine would not load. Raises Unsuitable."""
    candidate = _plan_as_it_is(base.branch(target))
    if not candidate.verdict.unfit_matrices or target == "same":
        return candidate
    conversion = base.branch(target)
    shaping.dequantize(conversion, dict.fromkeys(candidate.verdict.unfit_matrices))
    return _plan_as_it_is(conversion)


def _plan_as_it_is(conversion: Conversion) -> Candidate:
    checkpoint = _run_recipe(conversion)
    conversion.notes += checkpoint.findings
    reading = read_model(headers_of(checkpoint))
    if own_faults := conversion.blocking([*reading.findings, *check_labels(reading)]):
        raise RuntimeError(f"the planned {conversion.target} output is unsound: {own_faults[0]}")
    _note_dtype(conversion, reading.model)
    verdict = conversion.engine.judge(reading.model, conversion.deployment)
    if verdict.workaround:
        conversion.deployment = verdict.workaround
        verdict = conversion.engine.judge(reading.model, conversion.deployment)
    scale_faults = []
    if conversion.model.has_data:
        scale_faults = errors(check_calibration(conversion.model, verdict.quantizes_expert_inputs))
    return Candidate(conversion, checkpoint, reading, verdict, scale_faults)


def _source_formats(model: Model) -> Formats:
    # The layouts for stacked experts give every layer one format, so a wholly dense layer counts there.
    counts_dense = model.architecture.family.stacks_experts and not partly_dense_groups(model)
    experts = {type(matrix.format) for matrix in model.served_experts() if counts_dense or not matrix.is_dense}
    return experts or {type(matrix.format) for matrix in model.matrices.values() if not matrix.is_dense}


def _preferences(base: Conversion) -> tuple[str, ...]:
    if not base.engine.supports(base.family):
        return "same", "bf16"
    formats = _source_formats(base.model)
    suitable = [target for target in TARGETS.values() if target.suits(formats, base.model)]
    return tuple(target.name for target in sorted(suitable, key=lambda target: target.rank))


def _serving(base: Conversion, targets: tuple[str, ...]) -> list[Candidate]:
    """Plan the targets that work, less those that give the same output as an earlier one."""
    candidates: dict[tuple[str, int], Candidate] = {}
    for target in targets:
        try:
            candidate = _plan(base, target)
        except Unsuitable:
            continue
        is_for_the_engine = candidate.conversion.deployment.has_engine == base.deployment.has_engine
        if is_for_the_engine and not candidate.faults:
            candidates.setdefault((candidate.stored.dialect, candidate.size), candidate)
    return list(candidates.values())


def _what_works(base: Conversion) -> Remedy:
    """List the options that give an output which serves. The first is the remedy's command."""
    base = replace(base, options=replace(base.options, gate_up=None))
    targets = tuple(dict.fromkeys((*_preferences(base), *TARGETS)))
    offers = [_Offer.of(candidate) for candidate in _serving(base, targets)]
    if not base.options.weight_only and any(matrix.input_scale for matrix in base.model.matrices.values()):
        weight_only = replace(base, options=replace(base.options, weight_only=True))
        for candidate in _serving(weight_only, targets[:1]):
            if not candidate.conversion.guesses and _Offer.of(candidate) not in offers:
                offers.insert(0, _Offer.of(candidate, "--weight-only"))
    if not offers:
        return Remedy("No target serves on this deployment; change it.")
    command = Command("convert", offers[0].options, without=("--gate-up",))
    return Remedy("These work:", command, choices=tuple(map(str, offers)))


def _unsuitable(base: Conversion, detail: str, *faults: Finding) -> Refusal:
    return Refusal(finding("target-unsuitable", "--to", detail, fix=_what_works(base)), *faults)


def _first_that_serves(base: Conversion) -> Candidate:
    faulty, reasons = [], []
    for target in _preferences(base):
        try:
            candidate = _plan(base, target)
        except Unsuitable as reason:
            reasons.append(f"not {target}: {reason}")
            continue
        if candidate.requantizes:
            reasons.append(f"not {target}: it would be lossy")
        elif errors(candidate.verdict.findings):
            faulty.append(candidate)
        else:
            return candidate  # Bad input scales have a far smaller remedy than the next target, so the user is asked.
    if not faulty:
        raise _unsuitable(base, f"No target fits these options: {'; '.join(reasons)}.")
    lossy = _serving(base, _REQUANTIZING) if base.options.allow_lossy else []
    return lossy[0] if lossy else faulty[-1]


def _warn_of_dense_experts(base: Conversion, candidate: Candidate) -> None:
    """Give the size of the exact output, beside that of the one that --allow-lossy would give."""
    (found,) = check_unquantized(base.model)
    lossy = replace(base, options=replace(base.options, allow_lossy=True))
    targets = _preferences(base) if base.options.to == "auto" else (base.options.to,)
    smaller = [item for item in _serving(lossy, targets) if item.size < candidate.size and not item.requantizes]
    sizes = f"To keep them exact, the output is {format_bytes(candidate.size)}"
    remedy = Remedy("Nothing smaller serves here.")
    if smaller:
        sizes += f"; with them quantized it would be {format_bytes(smaller[0].size)}"
        remedy = by_converting("To quantize just those experts, pass --allow-lossy.", "--allow-lossy")
    candidate.conversion.notes.append(replace(found, message=f"{found.message} {sizes}.").with_remedy(remedy))


def _offer_smaller_targets(base: Conversion, candidate: Candidate) -> None:
    smallest_first = sorted(_serving(base, _REQUANTIZING), key=lambda item: item.size)
    if offers := [_Offer.of(item) for item in smallest_first]:
        detail = f"Smaller outputs exist: {'; '.join(map(str, offers))}."
        candidate.conversion.notes.append(finding("smaller-targets", "--to", detail))


def choose(base: Conversion) -> Candidate:
    """Plan the target asked for, or the best one. Raises Refusal, with the targets that work, where that does not."""
    target = base.options.to
    try:
        candidate = _first_that_serves(base) if target == "auto" else _plan(base, target)
    except Unsuitable as reason:
        raise _unsuitable(base, f"--to {target} cannot be made from this source: {reason}.") from None
    keeps_dense_experts = bool(partly_dense_groups(base.model)) and not base.options.allow_lossy
    if not base.engine.supports(base.family):
        candidate.conversion.notes += check_unquantized(candidate.conversion.model)
        keeps_dense_experts = False
    if keeps_dense_experts and target == "auto" and not candidate.faults:
        # With dense experts in most layers, padding can make the quantized target the larger one.
        candidate = min([candidate, *_serving(base, ("bf16",))], key=lambda item: item.size)
    if keeps_dense_experts and (target == "auto" or TARGETS[target].keeps_codes):
        _warn_of_dense_experts(base, candidate)
    if base.blocking(candidate.faults):
        detail = f"As {candidate.conversion.target}, the model would not serve correctly on this deployment."
        raise _unsuitable(base, detail, *candidate.faults)
    if candidate.conversion.guesses and not base.options.allow_lossy:
        faults = (replace(item, severity="error") for item in candidate.conversion.guesses)
        raise Refusal(finding("lossy-refused", "--allow-lossy", fix=_what_works(base)), *faults)
    if target == "auto" and candidate.conversion.target == "bf16":
        _offer_smaller_targets(base, candidate)
    return candidate
