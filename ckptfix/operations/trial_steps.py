"""A trial from its cut to its report: the first start, any search, and any reproducer."""

import shlex
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckptfix.context import Context
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding, errors, finding
from ckptfix.operations.convert import convert_or_refuse
from ckptfix.operations.loading import load
from ckptfix.operations.request import ConvertRequest
from ckptfix.operations.trial_request import TrialRequest
from ckptfix.options import ConversionOptions
from ckptfix.remedies import Remedy, by_converting, by_trying
from ckptfix.reports import TrialReport
from ckptfix.reports.trial import TrialKernel
from ckptfix.reports.words import counted
from ckptfix.storage.sources import Folder
from ckptfix.trials.cut import cut_checkpoint
from ckptfix.trials.running import Attempt, Trial
from ckptfix.trials.search import flags_to_try, preference, search_backends, summary_of

# Those that an engine loads, the smallest first.
_TARGETS = ("nvfp4", "marlin", "modelopt", "humming", "int4", "mxfp4", "int8", "fp8", "bf16")


def _as_targets(trial: Trial, first: Attempt) -> Iterator[TrialKernel]:
    """Convert the cut to each target that it has, until the engine is right on one."""
    command_line = engine_for(trial.deployment).command_line
    deployment = command_line.without_backend(trial.deployment)
    for target in _TARGETS:
        folder = trial.folder / target
        folder.mkdir()
        request = ConvertRequest(
            source=trial.cut.folder,
            reference=None,
            dst=str(folder / "model"),
            options=ConversionOptions(to=target),
            deployment=deployment,
            tries_inversions=False,
        )
        converted = convert_or_refuse(request, trial.context)
        if not (converted.ok and converted.changed and converted.fleet):
            continue
        output, launch = Folder(request.destination), converted.fleet[0]
        cut = replace(trial.cut, folder=output, reading=load(output))
        served = replace(deployment, engine_flags=launch.engine_flags, engine_env=launch.serve_env)
        (attempt,) = replace(trial, cut=cut, deployment=served, folder=folder).attempts([{}])
        shutil.rmtree(output.root)
        kernel = replace(summary_of(attempt, first, target), env=launch.serve_env)
        trial.context.progress.note(f"--to {target}: {kernel.outcome}")
        yield kernel
        if kernel.outcome == "right":
            return


def _fix(chosen: TrialKernel | None, was_searched: bool, named: list[str]) -> Remedy | str | None:
    if chosen and chosen.target:
        prose = "No backend is right for this layout, and the engine is right for another:"
        return by_converting(prose, to=chosen.target, moe_backend=None)
    if chosen:
        return f"Serve with {shlex.join(chosen.flags)}, the fastest that is right."
    if named:
        return f"Leave out {' and '.join(named)}, and serve will take the fastest backend that is right."
    if was_searched:
        prose = "No other backend or target is right. Try another release of the engine. To report the fault, run:"
        return by_trying(prose, reproducer="reproducer")
    return None


def _search(trial: Trial, first: Attempt, request: TrialRequest) -> Iterator[TrialKernel]:
    outcomes = set()
    for attempt in search_backends(trial, first, request.fixed_flags):
        kernel = summary_of(attempt, first)
        outcomes.add(kernel.outcome)
        yield kernel
    if "right" not in outcomes:
        yield from _as_targets(trial, first)


def _reproduce(trial: Trial, first: Attempt, chosen: TrialKernel | None, path: Path) -> Finding | None:
    failure = first.recording.failure
    if not (failure or first.wrong):
        return finding(
            "reproducer-not-written", str(path), "There is no fault to reproduce.", severity="info", fix="None."
        )
    if failure and failure.outcome in ("unusable", "hung"):
        return finding("reproducer-not-written", str(path), "A reproducer needs wrong numbers or an error to show.")
    from ckptfix.trials.reproducer import write_reproducer

    if write_reproducer(trial, first, chosen, path):
        return None
    return finding("reproducer-not-written", str(path), "The fault does not show on random weights of these formats.")


def try_engine(request: TrialRequest, context: Context) -> TrialReport:
    """Return the report, less its deployment and its command. Raises Refusal for a checkpoint that cannot be run."""
    cut = cut_checkpoint(load(request.checkpoint, request.gate_up), request.layers, request.folder / "model", context)
    trial = Trial(cut, request.deployment, request.installation, request.folder, request.timeout, context)
    context.progress.note(f"Trying {request.deployment.engine_title} on {counted(cut.layers, 'layer')}.")
    (first,) = trial.attempts([{}])
    # This imports torch, for which the engine's start should not wait.
    from ckptfix.trials.verdict import findings_of, is_worth_a_search, unreached_experts

    # Where the user has named the kernel that is wrong, another flag would at best hide it.
    named = [flag for flag in list(flags_to_try(trial, first))[:1] if flag in request.fixed_flags]
    searches = request.searches and is_worth_a_search(first) and not named
    kernels = [summary_of(first, first)] if request.searches else []
    kernels += _search(trial, first, request) if searches else ()
    right = [kernel for kernel in kernels[1:] if kernel.outcome == "right"]
    chosen = min(right, key=preference, default=None)

    findings = list(findings_of(first, _fix(chosen, searches, named)))
    if cut.model.architecture.family.is_inferred and cut.layers < cut.all_layers and not chosen:
        # ckptfix does not know all that this family's config says of its layers, so the cut may be what was refused.
        findings = [
            replace(item, code="trial-incomplete") if item.code == "engine-refused" else item for item in findings
        ]
    not_written = _reproduce(trial, first, chosen, request.reproducer) if request.reproducer else None
    ok = not errors(findings)
    report = TrialReport(
        ok=ok,
        checkpoint=request.checkpoint.name,
        layers=cut.layers,
        all_layers=cut.all_layers,
        tokens=trial.lengths.long,
        modules=tuple(first.modules),
        kernels=tuple(kernels),
        chosen=chosen,
        versions=request.installation.packages,
        log=None if ok else str(first.recording.log),
        reproducer=str(request.reproducer) if request.reproducer and not not_written else None,
        start_seconds=first.recording.start_seconds,
    )
    not_checked = list(unreached_experts(first))
    if trial.examiner.is_quantized_on_loading:
        not_checked.insert(0, "small faults: --quantization has the engine round the weights, which is not imitated")
    return report.extended([*findings, *filter(None, [not_written])], not_checked)
