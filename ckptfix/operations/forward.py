"""Run tokens through a checkpoint, for `verify`, `serve` and `convert`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from ckptfix.codes import Severity
from ckptfix.context import Context
from ckptfix.engines.prediction import Verdict
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, errors, finding
from ckptfix.forward import Kernels, Setting, choose_device
from ckptfix.forward.prompts import Prompts, prompts_for
from ckptfix.forward.texts import for_evaluation
from ckptfix.mappers.reading import Reading
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Model
from ckptfix.operations.loading import load
from ckptfix.options import ConversionOptions
from ckptfix.reports import ConvertReport, ServeReport, VerifyReport
from ckptfix.reports.behaviour import ForwardSummary, RankedGroup
from ckptfix.storage.sources import Source
from ckptfix.transforms.padding import restored
from ckptfix.transforms.repairs import without_kv_cache
from ckptfix.validators.reference import as_donor, check_architecture
from ckptfix.validators.side_scales import is_uninitialized

if TYPE_CHECKING:
    from ckptfix.forward.arithmetic import Range

WithForward = TypeVar("WithForward", ConvertReport, ServeReport, VerifyReport)
_NOTHING_TO_RECOVER = 1e-6
_OF_THE_LOGITS = ("forward-garbage", "forward-drifts", "kl-exceeded")
COULD_NOT_RUN = ("forward-failed", "extra-missing")
NO_FORWARD = "whether the model makes sense, and its input scales fit real inputs: --no-forward runs no tokens"


@dataclass(frozen=True)
class ForwardRequest:
    """How to run the forward pass."""

    device: str | None = None
    prompts: list[Any] | None = None
    max_kl: float | None = None
    is_asked: bool = False
    """Whether the user asked for it. It is then an error if it cannot run, and otherwise a warning."""
    is_brief: bool = False
    """Whether the short texts will do where there is no reference. They show garbage, but measure no quality."""

    def takes_reference(self, min_cosine: float | None) -> bool:
        """A model that needs --min-cosine was trained further, and its layers are not meant to match."""
        return self.is_asked or min_cosine is None


@dataclass(frozen=True)
class ForwardCheck:
    """What the forward pass adds to a report."""

    summary: ForwardSummary | None
    findings: list[Finding]
    not_checked: list[str]

    def added_to(self, report: WithForward) -> WithForward:
        """Return the report with this in it. A pass that found no fault settles what the weights alone left open."""
        findings = list(report.findings)
        if self.summary and self.summary.logits and not errors(self.findings):
            fix = "Nothing to do: the forward pass found these layers' outputs sound."
            for place, item in enumerate(findings):
                if item.code == "weights-undecided":
                    findings[place] = replace(item, severity="info").with_remedy(fix)
        return replace(report, findings=tuple(findings), forward=self.summary).extended(self.findings, self.not_checked)


@dataclass(frozen=True)
class Served:
    """A model as stored, and what a deployment's kernels round besides its weights."""

    model: Model
    verdict: Verdict

    def quantizes_inputs(self, slot: Slot, scheme: str) -> bool:
        if slot.expert is not None:
            return self.verdict.quantizes_expert_inputs
        return scheme in self.verdict.quantized_linear_inputs

    def quantized(self) -> tuple[str, ...]:
        matrices = [(slot, self.model.matrices[slot.name]) for slot in self.model.slots() if not slot.is_mtp]
        found = {
            "activations": any(
                m.input_scale and self.quantizes_inputs(slot, str(m.activations)) for slot, m in matrices
            ),
            "kv_cache": self.verdict.quantizes_kv_cache,
        }
        return tuple(name for name, is_quantized in found.items() if is_quantized)

    def kernels(self) -> Kernels | None:
        """Return None where only the weights are rounded."""
        quantized = self.quantized()
        return Kernels(self.quantizes_inputs, "kv_cache" in quantized) if quantized else None


def _not_checked(model: Model, prompts: Prompts, has_reference: bool) -> list[str]:
    texts = []
    if not has_reference:
        texts.append("small errors in the layers' outputs: with no --reference, the forward pass sees only gross ones")
    if not prompts.is_text:
        unseen = "the perplexity" + ("" if has_reference else ", and so garbage such as misread gate and up")
        texts.append(
            f"{unseen}: with no --prompts, and no tokenizer.json that spells plain text, the token ids are seeded"
        )
    if prompts.why_not_chat:
        texts.append(f"the perplexity in the chat format: {prompts.why_not_chat}")
    if any(matrix.activations and not matrix.input_scale for matrix in model.matrices.values()):
        texts.append("the rounding of dynamic activations: the forward pass leaves them unquantized")
    if model.slots("tower"):
        texts.append("the towers' outputs: the forward pass runs the language model on text alone")
    if any(slot.is_mtp for slot in model.slots()):
        texts.append("the MTP layers' outputs: the forward pass leaves them out")
    return texts


def _ranking(model: Model, reference: Model, prompts: Prompts, setting: Setting) -> list[RankedGroup]:
    from ckptfix.forward.ranking import rank
    from ckptfix.forward.runner import computing

    with computing(setting.team):  # It takes more memory than the pass, which should not fail with it.
        return rank(model, reference, as_donor(model, reference, setting.team, setting.progress), prompts, setting)


def _check_scales(inputs: list["Range"], cached: list["Range"], served: Served, prompts: Prompts) -> list[Finding]:
    from ckptfix.forward.ranges import check_cache_ranges, check_input_ranges

    def is_fatal(item: "Range") -> bool:
        """Random tokens reach states that no calibration saw, so on them clipped inputs are only a warning."""
        return prompts.is_text and served.quantizes_inputs(item.slot, item.format)

    findings = list(check_input_ranges(inputs, is_fatal, served.model))
    if served.verdict.kernel and "activations" not in served.quantized():
        harmless = "It does no harm here, as this deployment's kernels quantize no activations."
        findings = [item.with_remedy(item.how_to_fix.after(harmless)) for item in findings]
    return [*findings, *check_cache_ranges(cached)]


def _following_from(cause: Finding, item: Finding) -> Finding:
    """The logits include the kernels' rounding, so a scale that does not fit spoils every figure taken from them."""
    if item.code not in _OF_THE_LOGITS:
        return item
    return item.with_remedy(cause.how_to_fix.after(f"Mend {cause.code} first."))


def _run(
    reading: Reading,
    reference: Model | None,
    sources: list[Source],
    options: ForwardRequest,
    served: Served,
    context: Context,
) -> ForwardCheck:
    device = choose_device(options.device)
    from ckptfix.forward import allowance, garbage
    from ckptfix.forward.comparison import compare
    from ckptfix.forward.outcome import run_alone
    from ckptfix.forward.ranges import most_clipped_first
    from ckptfix.forward.runner import computing

    model = served.model
    short = prompts_for(model.architecture, None, sources)
    prompts = short
    if options.prompts is not None or (short.is_text and (reference or not options.is_brief)):
        prompts = prompts_for(model.architecture, options.prompts, sources, texts=for_evaluation())
    setting = Setting(device, context.team.alone(), context.progress, served.kernels())
    not_checked = _not_checked(model, prompts, reference is not None)
    ranking: list[RankedGroup] = []
    with computing(context.team):
        outcome = compare(model, reference, prompts, setting) if reference else run_alone(model, prompts, setting)
        inputs, cached = ([item for item in outcome.ranges if item.is_cache == is_cache] for is_cache in (False, True))
        unfit = _check_scales(inputs, cached, served, prompts)
        if reference is None:
            outcome.findings += garbage.Judge(reading, short, setting).alone(outcome.losses)
        else:
            cause = next(iter(errors(unfit)), None) if setting.kernels else None
            outcome.findings += garbage.against_reference(outcome)
            try:
                if cause and any(item.code == "forward-garbage" for item in outcome.findings):
                    not_checked.append("which modules to keep in bf16: no estimate holds for garbage")
                elif outcome.logits and outcome.logits.kl > _NOTHING_TO_RECOVER:
                    ranking = _ranking(restored(model), reference, prompts, setting)
            except (Refusal, EnvironmentFailure) as error:
                not_checked.append(f"which modules to keep in bf16: {error.findings[0].message}")
            costliest = [group.name for group in sorted(ranking, key=lambda group: -group.kl_recovered)[:3]]
            outcome.findings += allowance.check_kl(outcome, model, reference, setting, options.max_kl, costliest)
            if cause:
                outcome.findings = [_following_from(cause, item) for item in outcome.findings]

    findings = [*outcome.findings, *unfit]
    summary = ForwardSummary(
        device=device,
        prompts=prompts.origin,
        tokens=sum(prompts.lengths),
        layers=tuple(outcome.layers),
        first_wrong=outcome.first_wrong,
        logits=outcome.logits,
        input_ranges=most_clipped_first(inputs),
        kv_ranges=most_clipped_first(cached),
        chat_format=prompts.is_chat,
        quantized=served.quantized(),
        perplexity=outcome.losses.perplexity(),
        reference_perplexity=outcome.reference_losses.perplexity() if outcome.reference_losses else None,
        ranking=tuple(ranking),
    )
    return ForwardCheck(summary, findings, not_checked)


def not_run(options: ForwardRequest, reason: str, unasked: Severity = "info") -> ForwardCheck:
    """Return the result of a forward pass that cannot run on this model: an error, if it was asked for."""
    severity: Severity = "error" if options.is_asked else unasked
    item = finding("check-not-run", "--forward", f"No tokens ran: {reason}.", severity=severity)
    return ForwardCheck(None, [item], [f"the forward pass: {reason}"])


def original_reading(source: Source, options: ConversionOptions) -> Reading | None:
    """Return the source as a remedy's options would meet it; None once --undo has changed it."""
    return None if options.undo else load(source, options.source_gate_up)


def check_forward(
    reading: Reading,
    reference: Model | None,
    sources: list[Source],
    options: ForwardRequest,
    verdict: Verdict,
    context: Context,
    original: Reading | None = None,
) -> ForwardCheck:
    """Run tokens through the checkpoint. The tokenizer is taken from the first of `sources` that has one.

    A layout fault is named in terms of the `original`, where the checkpoint is a conversion of one.
    """
    if reason := reading.model.architecture.why_no_modules:
        return not_run(options, reason)
    if reference is not None and check_architecture(restored(reading.model), reference):
        return not_run(options, "the reference is another model")
    if is_uninitialized(reading.model):  # That is reported already, and would hide whatever else the pass can show.
        reading = replace(reading, model=without_kv_cache(reading.model))
    served = Served(reading.model, verdict)
    try:
        return context.team.on_rank_zero(
            lambda: _run(original or reading, reference, sources, options, served, context)
        )
    except (Refusal, EnvironmentFailure) as error:
        if options.is_asked or error.findings[0].code not in COULD_NOT_RUN:
            raise
        warnings = [replace(item, severity="warning") for item in error.findings]
        return ForwardCheck(None, warnings, ["the forward pass: it could not be run"])
