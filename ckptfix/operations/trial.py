"""`ckptfix trial`: ask the installed engine itself whether it computes a checkpoint's modules correctly."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment, Workaround
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import present_card, resolve_deployment, resolve_engine
from ckptfix.findings import EnvironmentFailure, Refusal, errors, finding, usage_error
from ckptfix.manifest import read_manifest
from ckptfix.operations.loading import check_report_path, invocation_of, load, unjudged_models
from ckptfix.operations.record import converted_for
from ckptfix.operations.trial_request import TrialRequest, in_trial_folder, require_no_obstacle
from ckptfix.operations.trial_steps import try_engine
from ckptfix.options import ConversionOptions, TrialOptions
from ckptfix.reports import TrialReport
from ckptfix.reports.page import write_page
from ckptfix.reports.trial import TrialKernel
from ckptfix.secrecy import shown_command
from ckptfix.storage.locating import locate, notes_on
from ckptfix.storage.sources import Source
from ckptfix.trials.installation import Installation, find_installation

_NOT_CHECKED = "norms, compilation, CUDA graphs and batches of requests: ckptfix probe checks the running server"


def run_trial(options: TrialOptions) -> TrialReport:
    """Run the installed engine on the first layers of `ckpt`, with the options of `ckptfix trial`.

    A wrong kernel, and an engine that refuses, crashes or hangs, are a report whose `ok` is false. Wrong usage and a
    missing engine raise CkptfixError.
    """
    given = resolve_engine(vars(options), options.engine_flags)
    if not given.has_engine:
        raise usage_error("--vllm", "trial needs an engine, and --vllm is none.", "Leave it out.")
    with working(options.ckpt, options.workers) as context:
        source = locate(options.ckpt, "CKPT", flags.value_of(given.engine_flags, "--revision"))
        check_report_path(options.report, source)
        reproducer = _new_folder(options)
        asked, installation = _deployment(source, options)
        here = _on_this_machine(asked, installation)
        try:
            report = _try(source, options, here, installation, reproducer, context)
        except Refusal as refusal:
            report = TrialReport(ok=False, checkpoint=source.name).extended(refusal.findings, ["any kernel"])

        notes = [*_other_than_asked(asked, here), *unjudged_models(here, source.name), _NOT_CHECKED]
        report = replace(report, deployment=here).extended(notes_on(source), notes).ignoring(options.ignore)
        converting = ConversionOptions(source_gate_up=options.source_gate_up, ignore=options.ignore)
        report = replace(report, ok=bool(report.modules) and not errors(report.findings))
        report = report.for_invocation(invocation_of(source, None, converting, here))
        if options.report is not None:
            write_page(report, Path(options.report), options.command("trial"))
        return report


def _new_folder(options: TrialOptions) -> Path | None:
    """Refuse a bad --reproducer now, and not after minutes of starting engines."""
    if options.reproducer is None:
        return None
    path = Path(options.reproducer).absolute()
    if not path.parent.is_dir() or (os.path.lexists(path) and (not path.is_dir() or any(path.iterdir()))):
        raise usage_error("--reproducer", f"{path} is not a new or empty folder.", "Name one, in a folder that exists.")
    return path


def _deployment(source: Source, options: TrialOptions) -> tuple[Deployment, Installation]:
    """What the checkpoint was converted for holds, unless that engine is not the one here."""
    recorded = None
    with suppress(Refusal):
        recorded = converted_for(read_manifest(source))
    for settings in (recorded, None):
        deployment = resolve_deployment(vars(options), options.engine_flags, settings)
        if deployment.engine and (installation := find_installation(deployment.engine)):
            return deployment, installation
    detail = f"{deployment.engine_title} is not installed for this Python, nor for a program of its name on the PATH."
    fix = "Run the trial on the machine that will serve. Away from it, ckptfix verify predicts what the engine will do."
    raise EnvironmentFailure(finding("engine-missing", str(deployment.engine), detail, fix=fix))


def _on_this_machine(asked: Deployment, installation: Installation) -> Deployment:
    engine = str(asked.engine)
    here = asked.on_engine(engine, installation.packages[engine])
    if here.engine_version != asked.engine_version or not asked.was_given(engine):
        here = here.with_origin(engine, "detected")
    if card := present_card(asked.gpus):
        here = replace(here, gpu=card.gpu, cards=(card,), gpu_memory=None).with_origin("gpu", "detected")
    return here.with_origin("gpu_memory", "detected")


def _other_than_asked(asked: Deployment, here: Deployment) -> Iterator[str]:
    if asked.engine_was_given and asked.version != here.version:
        yield f"{asked.engine_title} {asked.engine_version}: a trial runs the release that is installed"
    if asked.was_given("gpu") and (others := [card.name for card in asked.cards if card.gpu != here.gpu]):
        yield f"{', '.join(others)}: a trial runs on the GPU that is here"


def with_backends(deployment: Deployment, kernel: TrialKernel) -> Deployment:
    """Return the deployment with the flags that a search has found."""
    changes = dict(list(pairwise(kernel.flags))[::2])
    flag = engine_for(deployment).command_line.setting_flags["moe_backend"]
    return Workaround(changes, backend_flag=flag if flag in changes else None).applied_to(deployment)


def _try(
    source: Source,
    options: TrialOptions,
    deployment: Deployment,
    installation: Installation,
    reproducer: Path | None,
    context: Context,
) -> TrialReport:
    """No rule has a say. The engine gets the user's flags, and those without which it cannot read the model."""
    engine = engine_for(deployment)
    model = load(source, options.source_gate_up, headers_only=True).model
    started = engine.serve_flags(model, deployment, source.place)
    if flags.has(started, "--trust-remote-code") and not flags.has(deployment.engine_flags, "--trust-remote-code"):
        raise Refusal(finding("remote-code-needed", "auto_map"))
    require_no_obstacle(model, deployment)

    def run(folder: Path) -> TrialReport:
        request = TrialRequest(
            checkpoint=source.download(),
            gate_up=options.source_gate_up,
            deployment=replace(deployment, engine_flags=started),
            installation=installation,
            folder=folder,
            timeout=options.trial_timeout,
            layers=options.layers,
            searches=options.search,
            reproducer=reproducer,
        )
        return try_engine(request, context)

    report = replace(in_trial_folder(run, context), checkpoint=source.name)
    if backend := report.right_backend:
        deployment = with_backends(deployment, backend)
    elif not report.ok:
        return report
    command = engine.serve_command(source.place, engine.serve_flags(model, deployment, source.place))
    return replace(report, serve=shown_command(command), serve_env=dict(deployment.engine_env))
