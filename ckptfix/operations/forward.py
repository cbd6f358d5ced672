"""The part of `verify` that runs tokens through the checkpoint."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckptfix.context import Context
from ckptfix.engines.interface import Verdict
from ckptfix.findings import Finding, finding, usage_error
from ckptfix.forward import choose_device
from ckptfix.forward.prompts import Prompts, choose_prompts, read_prompts
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import Model
from ckptfix.models.slots import Slot
from ckptfix.reports.behaviour import ForwardSummary
from ckptfix.storage.sources import PathLike, Source
from ckptfix.transforms.repairs import without_kv_cache
from ckptfix.transforms.restore import restored
from ckptfix.validators.kv_cache import is_uninitialized
from ckptfix.validators.reference_shapes import check_architecture

if TYPE_CHECKING:
    from ckptfix.forward.outcome import Outcome


@dataclass(frozen=True)
class ForwardOptions:
    """The options of `verify` that go with --forward."""

    device: str
    prompts: list[Any] | None
    max_kl: float | None


@dataclass(frozen=True)
class ForwardCheck:
    """What the forward pass adds to a report."""

    summary: ForwardSummary | None
    findings: list[Finding]
    not_checked: list[str]


def forward_options(
    *,
    forward: bool,
    quick: bool,
    device: str | None,
    prompts: PathLike | None,
    max_kl: float | None,
    has_reference: bool,
) -> ForwardOptions | None:
    """Check the forward pass's options now, since the pass runs only after every weight has been compared."""
    if max_kl is not None and not (isinstance(max_kl, int | float) and 0 <= max_kl < math.inf):
        raise usage_error("--max-kl", "--max-kl must be a number of nats, 0 or more.")
    if max_kl is not None and not (forward and has_reference):
        raise usage_error("--max-kl", "--max-kl needs --forward and --reference.")
    if not forward:
        for option, value in (("--device", device), ("--prompts", prompts)):
            if value is not None:
                raise usage_error(option, f"{option} needs --forward.")
        return None
    if quick:
        raise usage_error("--forward", "--forward reads the weights, and --quick only the headers.", "Leave one out.")
    entries = read_prompts(prompts)
    return ForwardOptions(choose_device(device, "--forward"), entries, max_kl)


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


def _check_kl(outcome: "Outcome", max_kl: float | None) -> list[Finding]:
    if max_kl is None or outcome.logits is None or outcome.logits.kl <= max_kl:
        return []
    kl, error = outcome.logits.kl, outcome.logits.kl_standard_error
    detail = f"The mean KL from the reference is {kl:.3g} nats (standard error {error:.2g}), over --max-kl {max_kl:g}."
    return [finding("kl-exceeded", [module.name for module in outcome.ranking[:3]], detail)]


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


def _run(
    reading: Reading,
    reference: Model | None,
    sources: list[Source],
    options: ForwardOptions,
    served: Served,
    context: Context,
) -> ForwardCheck:
    from ckptfix.forward import garbage
    from ckptfix.forward.arithmetic import Kernels
    from ckptfix.forward.comparison import compare
    from ckptfix.forward.outcome import Setting, run_alone
    from ckptfix.forward.ranges import check_cache_ranges, check_input_ranges, most_clipped_first
    from ckptfix.forward.runner import computing

    model, quantized = served.model, served.quantized()
    vocabulary = model.architecture.number("vocab_size")
    prompts = choose_prompts(options.prompts, sources, vocabulary)
    kernels = Kernels(served.quantizes_inputs, "kv_cache" in quantized) if quantized else None
    setting = Setting(options.device, context.team, context.progress, kernels)
    with computing(context.team):
        if reference is None:
            outcome = run_alone(model, prompts, setting)
            built_in = prompts if options.prompts is None else choose_prompts(None, sources, vocabulary)
            outcome.findings += garbage.Judge(reading, built_in, setting).alone(outcome.losses)
        else:
            outcome = compare(model, reference, prompts, setting)
            outcome.findings += [*garbage.against_reference(outcome), *_check_kl(outcome, options.max_kl)]
    inputs, cached = ([item for item in outcome.ranges if item.is_cache == is_cache] for is_cache in (False, True))
    # Random tokens reach states that no calibration saw, so on them clipped inputs are never more than a warning.
    findings = [
        *outcome.findings,
        *check_input_ranges(inputs, lambda item: prompts.is_text and served.quantizes_inputs(item.slot, item.format)),
        *check_cache_ranges(cached),
    ]
    summary = ForwardSummary(
        device=options.device,
        prompts=prompts.origin,
        tokens=sum(prompts.lengths),
        layers=tuple(outcome.layers),
        first_wrong=outcome.first_wrong,
        logits=outcome.logits,
        input_ranges=most_clipped_first(inputs),
        kv_ranges=most_clipped_first(cached),
        chat_format=prompts.is_chat,
        quantized=quantized,
        perplexity=outcome.losses.perplexity(),
        reference_perplexity=outcome.reference_losses.perplexity() if outcome.reference_losses else None,
        ranking=tuple(outcome.ranking),
    )
    return ForwardCheck(summary, findings, _not_checked(model, prompts, reference is not None))


def check_forward(
    reading: Reading,
    reference: Model | None,
    sources: list[Source],
    options: ForwardOptions,
    verdict: Verdict,
    context: Context,
) -> ForwardCheck:
    """Run tokens through the checkpoint. The tokenizer is taken from the first of `sources` that has one."""
    family = reading.model.architecture.family
    if family.layers_module is None:
        return ForwardCheck(None, [], [f"the forward pass: ckptfix does not know how {family.title}'s layers run"])
    if reference is not None and check_architecture(restored(reading.model), reference):
        return ForwardCheck(None, [], ["the forward pass: the reference is another model"])
    if is_uninitialized(reading.model):  # That is reported already, and would hide whatever else the pass can show.
        reading = replace(reading, model=without_kv_cache(reading.model))
    served = Served(reading.model, verdict)
    return context.team.lead(lambda: _run(reading, reference, sources, options, served, context))
