"""`ckptfix serve`: convert a checkpoint if it must be, try the kernels, run tokens, start the engine, and probe it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from ckptfix.context import Context, working
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.fleet import Launch
from ckptfix.engines.gpus import card_named
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import present_card
from ckptfix.findings import environment_failures, failures, finding, usage_error
from ckptfix.operations.loading import invocation_of
from ckptfix.operations.serve_request import request_and_choice
from ckptfix.operations.serve_source import ServeRequest
from ckptfix.operations.serve_tokens import check_tokens, fits_beside_a_trial, plan_tokens
from ckptfix.operations.serve_trial import Choice, as_tried, check_kernels
from ckptfix.operations.startup_probe import StartupProbe, wait_until_listening
from ckptfix.operations.token_jobs import TokenRuns
from ckptfix.options import ServeOptions
from ckptfix.remedies import as_argument
from ckptfix.reports import DeploymentReport, ProbeReport, ServeReport
from ckptfix.reports.page import write_page
from ckptfix.secrecy import shown_command
from ckptfix.serving import supervision
from ckptfix.serving.endpoint import endpoint_of, require_no_stranger
from ckptfix.serving.supervision import ReadyFile, holding_clients


@dataclass(frozen=True, kw_only=True)
class _Start:
    """All that it takes to run the engine."""

    command: list[str]
    env: dict[str, str]
    deployment: Deployment
    """On this machine's GPU, under that command."""
    probe: StartupProbe | None


def run_serve(options: ServeOptions, replace_process: bool = False) -> ServeReport:
    """Serve the checkpoint `src` until the engine ends, with the options of `ckptfix serve`.

    The trial, the forward pass and the probe run unless they are false; where true, it is an error if they cannot.
    `announce` gets the report before the engine starts, and again once the probe has passed it.
    """
    ready = ReadyFile(Path(options.ready_file)) if options.ready_file else None

    def publish(report: ServeReport) -> ServeReport:
        if options.report is not None:
            with environment_failures(options.report):
                write_page(report, Path(options.report), options.command("serve"))
        return report

    def announce(report: ServeReport) -> None:
        publish(report)
        if options.announce:
            options.announce(report)

    with ExitStack() as held:
        with working(options.src, options.workers) as context:
            context = replace(context, patience=options.wait)
            if ready and not options.dry_run:
                ready.prepare()
            request, choice = request_and_choice(options, held, context)
            invocation = invocation_of(request.source, request.reference, options, request.deployment)
            report = choice.report
            if not report.ok:
                return publish(report.for_invocation(invocation))
            for name in request.cache.trim():
                context.progress.note(f"Dropped {name} from the cache, which was over --cache-size.")

            launch = _launch_here(report)
            started = _as_started(report.deployment, launch, _named_as_source(launch, request))
            report, started, probe = _check(choice, request, launch, started, context)
            report = _judged(replace(report, awaits_probe=probe is not None), options.strict).for_invocation(invocation)
            if not report.ok or options.dry_run:
                return publish(report)

            endpoint = endpoint_of(started)
            if (probe or ready) and endpoint.port:
                require_no_stranger(endpoint.host, endpoint.port)
            command, env = _command(launch, started), launch.serve_env | request.env
            start = _Start(command=command, env=env, deployment=started, probe=probe)
        announce(report)
        program = request.program
        with environment_failures(program):
            if replace_process and not (probe or ready):
                supervision.become(program, command, start.env)
            return publish(_supervise(program, start, ready, options, report, announce))


def _check(
    choice: Choice, request: ServeRequest, launch: Launch, chosen: Deployment, context: Context
) -> tuple[ServeReport, Deployment, StartupProbe | None]:
    """Run the trial and the tokens, side by side where they can. The trial may change the deployment's backends."""
    with TokenRuns(request, context) as runs:
        plan = plan_tokens(choice.report, request, chosen)
        if plan.job and fits_beside_a_trial(launch.memory):
            runs.start(plan.job)
        report, tried = check_kernels(choice, request, chosen, context)
        report = _with_command(report, as_tried(launch, report.trial), _command(launch, tried))
        if not report.ok:
            return report, tried, None
        if tried != chosen:
            plan = plan_tokens(report, request, tried)
        report, probe = check_tokens(report, plan, runs, request, tried)
    return report, tried, probe


def _command(launch: Launch, started: Deployment) -> list[str]:
    return [*launch.command[:3], *flags.words_of(started.engine_flags)]


def _launch_here(report: DeploymentReport) -> Launch:
    """Of a fleet's commands, take that for the GPU which is present."""
    if len(report.fleet) == 1 or (present := present_card()) is None:
        return report.fleet[0]
    named = [launch for launch in report.fleet if launch.gpu == present.name]
    alike = [launch for launch in report.fleet if (card := card_named(launch.gpu)) and card.gpu == present.gpu]
    if not (named or alike):
        detail = f"This machine's GPU is {present.name}, which --gpu does not list."
        raise usage_error("--gpu", detail, "Add it to the list, or leave --gpu out.")
    return (named or alike)[0]


def _named_as_source(launch: Launch, request: ServeRequest) -> EngineFlags:
    """Clients ask for the model by SRC's name, unless the user has given it another."""
    place = request.source.place
    name = place.name if place.revision else os.fspath(request.options.src)
    if name in launch.command[:3] or flags.has(launch.engine_flags, "--served-model-name"):
        return launch.engine_flags
    return flags.with_value(launch.engine_flags, "--served-model-name", as_argument(name))


def _as_started(deployment: Deployment, launch: Launch, given: EngineFlags) -> Deployment:
    """Return the deployment on this machine's GPU, under the flags that it will run with."""
    here = next((card for card in deployment.on_each_gpu() if card.card.name == launch.gpu), deployment)
    backend = engine_for(deployment).command_line.settings_in(given)["moe_backend"][1]
    return replace(
        here, engine_flags=given, engine_env=launch.serve_env, moe_backend=None if backend == "auto" else backend
    )


def _with_command(report: ServeReport, launch: Launch, command: list[str]) -> ServeReport:
    """Return the report with the command that will run, for this GPU of the fleet too."""
    here = replace(launch, serve=shown_command(command), command=command)
    fleet = tuple(here if other.gpu == launch.gpu else other for other in report.fleet)
    return replace(report, serve=here.serve, serve_env=here.serve_env, memory=here.memory, fleet=fleet)


def _judged(report: ServeReport, strict: bool) -> ServeReport:
    ok = report.ok and not failures(report.findings, strict=strict)
    return replace(report, ok=ok, awaits_probe=report.awaits_probe and ok)


def _supervise(
    program: str,
    start: _Start,
    ready: ReadyFile | None,
    options: ServeOptions,
    report: ServeReport,
    announce: Callable[[ServeReport], None],
) -> ServeReport:
    """Run the engine until it ends. It gets its clients and its ready file only once it has passed any probe."""
    command, env, probe = start.command, start.env, start.probe
    report = replace(report, awaits_probe=False)
    with ExitStack() as stack:
        hold = None
        if probe:
            hold = stack.enter_context(holding_clients())
            hold_flags, hold_env = engine_for(start.deployment).holding(start.deployment)
            command = [*command, *hold_flags]
            env = env | hold_env | hold.env
        engine = stack.enter_context(supervision.running(program, command, env, ready, hold.folder if hold else None))

        def come_up(has_ended: Event) -> ProbeReport | None:
            if probe and hold:
                return probe.ask(hold, engine.pid, has_ended)
            if ready:
                wait_until_listening(endpoint_of(start.deployment), options.wait, engine.pid, has_ended)
            return None

        outcome = engine.run_until_engine_exits(come_up)
        if outcome is not None:
            probed = outcome.result()
            if probed is not None:
                report = replace(report, probe=probed).extended(probed.findings, probed.not_checked)
                report = _judged(report, options.strict)
            if not report.ok:
                return report
            if hold:
                hold.let_clients_in()
            engine.has_clients = True
            if ready:
                ready.create()
            if probed is not None:
                announce(report)
        status = engine.status(None)

    report = replace(report, ok=status == 0, exit_code=status)
    if probe is None or outcome is not None:
        return report
    if engine.was_signalled:
        detail = "A signal ended the engine before it was probed."
        unprobed = finding("check-not-run", "--probe", detail, severity="error" if probe.is_asked else None)
        return _judged(report.extended([unprobed]), options.strict)
    stopped = finding("engine-stopped", command[0], f"The engine ended with status {status}, unprobed.")
    return replace(report, ok=False).extended([stopped])
