"""The part of `verify` that runs tokens through the checkpoint."""

from dataclasses import dataclass
from typing import Any

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.verdict import PLUGIN_LAYOUTS, Verdict
from ckptfix.findings import Finding, usage_error
from ckptfix.forward import choose_device
from ckptfix.forward.prompts import choose_prompts, read_prompts
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Model
from ckptfix.operations.context import Context
from ckptfix.reports.behaviour import ForwardSummary
from ckptfix.storage.sources import PathLike, Source
from ckptfix.transforms.restore import restored
from ckptfix.validators.reference import check_architecture

_FIRST_SM_WITH = {"fp8": 89, "nvfp4": 100}


@dataclass(frozen=True)
class ForwardOptions:
    device: str
    prompts: list[Any] | None


@dataclass(frozen=True)
class ForwardCheck:
    summary: ForwardSummary | None
    findings: list[Finding]
    not_checked: list[str]


def forward_options(forward: bool, quick: bool, device: str | None, prompts: PathLike | None) -> ForwardOptions | None:
    """Fails at once on what would otherwise fail only after every weight has been compared."""
    if not forward:
        for option, value in (("--device", device), ("--prompts", prompts)):
            if value is not None:
                raise usage_error(option, f"{option} needs --forward.")
        return None
    if quick:
        raise usage_error("--forward", "--forward reads the weights, and --quick only the headers.", "Leave one out.")
    entries = read_prompts(prompts)
    return ForwardOptions(choose_device(device, "--forward"), entries)


def _reads_input_scale(slot: Slot, scheme: str, model: Model, deployment: Deployment, verdict: Verdict) -> bool:
    if slot.expert is not None:
        return verdict.quantizes_activations
    is_stock = model.dialect not in PLUGIN_LAYOUTS
    return deployment.vllm is not None and is_stock and deployment.sm >= _FIRST_SM_WITH[scheme]


def check_forward(
    model: Model,
    reference: Model | None,
    sources: list[Source],
    options: ForwardOptions,
    deployment: Deployment,
    verdict: Verdict,
    context: Context,
) -> ForwardCheck:
    """`model` is as stored. A tokenizer is taken from the first of `sources` that has one."""
    from ckptfix.forward.comparison import Outcome, compare, run_alone
    from ckptfix.forward.ranges import check_ranges, summarized
    from ckptfix.forward.runner import computing

    if reference is not None and check_architecture(restored(model), reference):
        return ForwardCheck(None, [], ["the forward pass: the reference is another model"])
    prompts = choose_prompts(options.prompts, sources, model.architecture.number("vocab_size"))

    def run() -> Outcome:
        setting = (prompts, options.device, context.team, context.progress)
        with computing(context.team):
            return run_alone(model, *setting) if reference is None else compare(model, reference, *setting)

    outcome = context.team.lead(run)
    # Random tokens reach states that no calibration saw, so on them clipping is never more than a warning.
    is_text = prompts.origin != "seeded"
    range_findings = check_ranges(
        outcome.ranges, lambda item: is_text and _reads_input_scale(item.slot, item.format, model, deployment, verdict)
    )
    ranges = sorted(
        map(summarized, outcome.ranges), key=lambda item: (-item.clipping_error, -item.largest / item.allowed)
    )
    summary = ForwardSummary(
        device=options.device,
        prompts=prompts.origin,
        tokens=sum(prompts.lengths),
        layers=tuple(outcome.layers),
        first_wrong=outcome.first_wrong,
        logits=outcome.logits,
        input_ranges=tuple(ranges),
    )
    not_checked = ["the layers' outputs: with no --reference, the forward pass sees only NaN and clipping"]
    not_checked = not_checked if reference is None else []
    if any(slot.is_draft for slot in model.slots()):
        not_checked.append("the MTP layers' outputs: the forward pass leaves them out")
    return ForwardCheck(summary, [*outcome.findings, *range_findings], not_checked)
