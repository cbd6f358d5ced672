"""Choose the target: plan each candidate, judge the plan as the engine would, and take the first that serves."""

from dataclasses import dataclass, replace

from ckptfix.engines.verdict import Verdict, judge
from ckptfix.findings import Finding, Refusal, errors, finding
from ckptfix.formats.schemes import Fp8, Integer, Mxfp4, Nvfp4, ScaledFp4
from ckptfix.mappers.reading import read_model
from ckptfix.models.model import Model
from ckptfix.operations.dense_experts import partly_dense_groups
from ckptfix.operations.draft import Draft, Unsuitable
from ckptfix.operations.targets import TARGETS, run_recipe
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.storage.plan import headers_of
from ckptfix.units import format_bytes
from ckptfix.validators.experts import check_unquantized
from ckptfix.validators.labels import check_labels
from ckptfix.validators.scale_sets import check_calibration


@dataclass(frozen=True)
class Candidate:
    draft: Draft
    checkpoint: Checkpoint
    stored: Model
    """The plan, read back as any checkpoint would be."""
    verdict: Verdict
    faults: list[Finding]
    """The errors that it would have on the deployment."""

    @property
    def requantizes(self) -> bool:
        return any(step.name == "requantize" for step in self.draft.steps)

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.checkpoint.tensors.values())

    def offer(self, flags: str = "") -> str:
        consent = " --allow-lossy" * bool(self.draft.guesses)
        return f"--to {self.draft.target}{flags}{consent} ({format_bytes(self.size)}, {self.draft.fidelity})"


def _plan(base: Draft, target: str) -> Candidate:
    """Raises Unsuitable."""
    draft = base.branch(target)
    checkpoint = run_recipe(draft)
    draft.notes += checkpoint.findings
    reading = read_model(headers_of(checkpoint))
    if own_faults := errors([*reading.findings, *check_labels(reading)]):
        raise RuntimeError(f"the planned {target} output is unsound: {own_faults[0]}")
    verdict = judge(reading.model, draft.deployment)
    if verdict.avoiding:
        draft.deployment = verdict.avoiding
        verdict = judge(reading.model, draft.deployment)
    faults = errors(verdict.findings)
    if draft.model.has_data:
        faults += errors(check_calibration(draft.model, verdict.quantizes_activations))
    return Candidate(draft, checkpoint, reading.model, verdict, faults)


def _preferences(model: Model) -> tuple[str, ...]:
    is_gpt_oss = model.architecture.is_gpt_oss
    counts_dense = is_gpt_oss and not partly_dense_groups(model)
    experts = {type(matrix.format) for matrix in model.served_experts() if counts_dense or not matrix.is_dense}
    formats = experts or {type(matrix.format) for matrix in model.matrices.values() if not matrix.is_dense}
    if formats == {Integer}:
        return "int4", "int8", "marlin", "bf16"
    if not is_gpt_oss:
        return ("modelopt", "bf16") if formats and formats <= {Nvfp4, Fp8} else ("bf16",)
    by_format = {Nvfp4: ("nvfp4", "humming"), ScaledFp4: ("humming",), Mxfp4: ("mxfp4",)}
    return (*(by_format.get(formats.pop(), ()) if len(formats) == 1 else ()), "bf16")


def _serving(base: Draft, targets: tuple[str, ...]) -> list[Candidate]:
    """The targets that work, less those that give the same output as an earlier one."""
    candidates: dict[tuple[str, int], Candidate] = {}
    for target in targets:
        try:
            candidate = _plan(base, target)
        except Unsuitable:
            continue
        if not candidate.faults and (candidate.draft.deployment.vllm or not base.deployment.vllm):
            candidates.setdefault((candidate.stored.dialect, candidate.size), candidate)
    return list(candidates.values())


def _ways_forward(base: Draft) -> str:
    base = replace(base, options=replace(base.options, gate_up=None))
    targets = tuple(dict.fromkeys((*_preferences(base.model), *TARGETS)))
    offers = [candidate.offer() for candidate in _serving(base, targets)]
    if not base.options.weight_only and any(matrix.input_scale for matrix in base.model.matrices.values()):
        without_inputs = replace(base, options=replace(base.options, weight_only=True))
        first = [candidate for candidate in _serving(without_inputs, targets[:1]) if not candidate.draft.guesses]
        offers = [item.offer(" --weight-only") for item in first if item.offer() not in offers] + offers
    return f"These work: {'; '.join(offers)}." if offers else "No target serves on this deployment; change it."


def _refuse_faults(base: Draft, candidate: Candidate) -> Refusal:
    detail = f"As {candidate.draft.target}, the model would not serve rightly on this deployment."
    return Refusal(finding("target-unsuitable", "--to", detail, fix=_ways_forward(base)), *candidate.faults)


def _first_that_serves(base: Draft) -> Candidate:
    preferences, faulty, reasons = _preferences(base.model), [], []
    for target in preferences:
        try:
            candidate = _plan(base, target)
        except Unsuitable as reason:
            reasons.append(f"not {target}: {reason}")
            continue
        if candidate.requantizes:
            reasons.append(f"not {target}: it would be lossy")
        elif not candidate.faults or all(item.evidence is None for item in candidate.faults):
            return candidate  # Bad input scales have a far smaller remedy than the next target, so the user is asked.
        else:
            faulty.append(candidate)
    if faulty:
        lossy = _serving(base, ("int8", "mxfp4")) if base.options.allow_lossy else []
        return lossy[0] if lossy else faulty[-1]
    detail = f"No target fits these options: {'; '.join(reasons)}."
    raise Refusal(finding("target-unsuitable", "--to", detail, fix=_ways_forward(base)))


def _warn_of_dense_experts(base: Draft, candidate: Candidate) -> None:
    """With the size of the exact output beside that of the one that --allow-lossy would give."""
    (found,) = check_unquantized(base.model)
    lossy = replace(base, options=replace(base.options, allow_lossy=True))
    targets = _preferences(base.model) if base.options.to == "auto" else (base.options.to,)
    sizes = f"To keep them exact, the output is {format_bytes(candidate.size)}"
    smaller = [item for item in _serving(lossy, targets) if item.size < candidate.size and not item.requantizes]
    if smaller:
        sizes += f"; with them quantized it would be {format_bytes(smaller[0].size)}"
    fix = "To quantize just those experts, pass --allow-lossy." if smaller else "Nothing smaller serves here."
    candidate.draft.notes.append(replace(found, message=f"{found.message} {sizes}.", fix=fix))


def choose(base: Draft) -> Candidate:
    """Raises Refusal, with the targets that do work, where the one asked for does not."""
    target = base.options.to
    try:
        candidate = _first_that_serves(base) if target == "auto" else _plan(base, target)
    except Unsuitable as reason:
        detail = f"--to {target} cannot be made from this source: {reason}."
        raise Refusal(finding("target-unsuitable", "--to", detail, fix=_ways_forward(base))) from None
    keeps_dense_experts = partly_dense_groups(base.model) and not base.options.allow_lossy
    if keeps_dense_experts and target == "auto" and not candidate.faults:
        # With dense experts in most layers, padding can make the quantized target the larger one.
        candidate = min([candidate, *_serving(base, ("bf16",))], key=lambda item: item.size)
    if keeps_dense_experts and (target == "auto" or TARGETS[target].keeps_codes):
        _warn_of_dense_experts(base, candidate)
    if base.heeded(candidate.faults):
        raise _refuse_faults(base, candidate)
    if candidate.draft.guesses and not base.options.allow_lossy:
        faults = (replace(item, severity="error") for item in candidate.draft.guesses)
        raise Refusal(finding("lossy-refused", "--allow-lossy", fix=_ways_forward(base)), *faults)
    if target == "auto" and candidate.draft.target == "bf16" and (smaller := _serving(base, ("mxfp4", "int8"))):
        offers = "; ".join(item.offer() for item in smaller)
        candidate.draft.notes.append(finding("smaller-targets", "--to", f"Smaller outputs exist: {offers}."))
    return candidate
