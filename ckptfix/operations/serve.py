"""`ckptfix.serve`: convert a checkpoint if it must be, run tokens through it, start the engine, and probe that."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from ckptfix.context import working
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Launch
from ckptfix.engines.gpus import card_named
from ckptfix.engines.interface import Endpoint
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import present_card, resolve_deployment
from ckptfix.findings import EnvironmentFailure, environment_failures, failures, finding, usage_error
from ckptfix.forward import check_device_name
from ckptfix.forward.prompts import read_prompts
from ckptfix.operations.before_start import TokenOptions, check_tokens
from ckptfix.operations.cache import Cache, by_content
from ckptfix.operations.forward import forward_options
from ckptfix.operations.gate import Gate, wait_until_listening
from ckptfix.operations.loading import with_weights
from ckptfix.operations.options import (
    as_words,
    check_min_cosine,
    check_report_path,
    conversion_options,
    invocation_of,
    other_models,
)
from ckptfix.operations.preparing import ServeRequest, prepare
from ckptfix.operations.probe import LONGEST_WAIT
from ckptfix.probe.expected import read_expected
from ckptfix.remedies import flags_of
from ckptfix.reports import DeploymentReport, ProbeReport, ServeReport
from ckptfix.reports.page import write_page
from ckptfix.secrecy import HIDDEN, shown_command
from ckptfix.serving import supervision
from ckptfix.serving.holding import holding_clients
from ckptfix.serving.listeners import require_no_stranger
from ckptfix.serving.ready_file import ReadyFile
from ckptfix.storage.locating import locate
from ckptfix.storage.sources import Folder, PathLike, Source

Announce = Callable[[ServeReport], None]


def _find_program(name: str) -> str:
    """An environment that was not activated still has the engine beside ckptfix."""
    if program := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return program
    raise EnvironmentFailure(finding("engine-missing", name))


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


def _as_started(deployment: Deployment, launch: Launch, command: list[str]) -> Deployment:
    """Return the deployment on this machine's GPU, under the command that will run."""
    here = next((card for card in deployment.on_each_card() if card.card.name == launch.gpu), deployment)
    engine = engine_for(deployment)
    given = engine.read_flags(command)
    backend = engine.settings_in(given)["moe_backend"][1]
    return replace(here, engine_flags=given, moe_backend=None if backend == "auto" else backend)


def _check_engine_flags(words: list[str], deployment: Deployment, source: Source, src: PathLike) -> None:
    if any(HIDDEN in word for word in words):
        detail = f"The engine's flags hold {HIDDEN}, which stands for a secret in a printed command."
        raise usage_error("ENGINE FLAGS", detail, "Put the key or the password back in its place.")
    if others := other_models(deployment, source.name, os.fspath(src)):
        detail = f"The engine's flags name another model than SRC: {others[0][:200]}."
        raise usage_error("--model", detail, "Give the model as SRC alone, and take it out of the flags or their file.")


def _judged(report: ServeReport, strict: bool) -> ServeReport:
    ok = report.ok and not failures(report.findings, strict=strict)
    return replace(report, ok=ok, awaits_probe=report.awaits_probe and ok)


def _safe_path(*sources: Source | None) -> dict[str, str]:
    """The engines start Python with -m, which imports from the working folder."""
    roots = [source.root.resolve() for source in sources if isinstance(source, Folder)]
    return {"PYTHONSAFEPATH": "1"} if any(Path.cwd().is_relative_to(root) for root in roots) else {}


@dataclass(frozen=True, kw_only=True)
class _Start:
    """All that it takes to run the engine as a child."""

    program: str
    command: list[str]
    env: dict[str, str]
    deployment: Deployment
    endpoint: Endpoint
    gate: Gate | None
    ready: ReadyFile | None
    wait: float
    strict: bool


def _supervise(start: _Start, report: ServeReport, announce: Announce) -> ServeReport:
    """Run the engine until it ends. It gets its clients and its ready file only once it has passed any probe."""
    with ExitStack() as stack:
        command, env, hold = start.command, start.env, None
        if start.gate:
            hold = stack.enter_context(holding_clients())
            hold_flags, hold_env = engine_for(start.deployment).holding(start.deployment)
            command, env = [*command, *hold_flags], env | hold_env | hold.env
        engine = stack.enter_context(
            supervision.running(start.program, command, env, start.ready, hold.folder if hold else None)
        )

        def come_up(has_ended: Event) -> ProbeReport | None:
            if start.gate and hold:
                return start.gate.ask(hold, engine.pid, has_ended)
            if start.ready:
                wait_until_listening(start.endpoint, start.wait, engine.pid, has_ended)
            return None

        outcome = engine.outlived_by(come_up)
        report = replace(report, awaits_probe=False)
        if outcome is not None:
            if (probed := outcome.result()) is not None:
                report = replace(report, probe=probed).extended(probed.findings, probed.not_checked)
                report = _judged(report, start.strict)
            if not report.ok:
                return report
            if hold:
                hold.let_clients_in()
            engine.has_clients = True
            if start.ready:
                start.ready.create()
            if probed is not None:
                announce(report)
        status = engine.status(None)
    report = replace(report, ok=status == 0, exit_code=status)
    if outcome is None and start.gate and not engine.was_signalled:
        stopped = finding("engine-stopped", command[0], f"The engine ended with status {status}, unprobed.")
        return replace(report, ok=False).extended([stopped])
    if outcome is None and start.gate:
        detail = "A signal ended the engine before it was probed."
        unprobed = finding("check-not-run", "--probe", detail, severity="error" if start.gate.is_asked else None)
        return _judged(report.extended([unprobed]), start.strict)
    return report


def _token_options(
    *,
    forward: bool | None,
    probe: bool | None,
    max_kl: float | None,
    expected: PathLike | None,
    ready_file: PathLike | None,
    device: str | None,
    prompts: PathLike | None,
    wait: float,
    has_reference: bool,
) -> TokenOptions:
    if not (isinstance(wait, int | float) and wait >= 0):
        raise usage_error("--wait", "--wait must be a number of seconds, 0 or more.")
    for_probe = flags_of(expected=expected, ready_file=ready_file)
    if forward is False:
        for_probe |= flags_of(device=device, prompts=prompts)
    if probe is False and for_probe:
        option = next(iter(for_probe))
        raise usage_error(option, f"{option} needs the probe, which --no-probe leaves out.", "Leave one out.")
    check_device_name(device)
    entries = read_prompts(prompts)
    options = forward_options(forward=forward, max_kl=max_kl, has_reference=has_reference)
    return TokenOptions(
        forward=options and replace(options, device=device, prompts=entries),
        probes=probe is not False,
        must_decide=bool(probe),
        expected=None if expected is None else read_expected(Path(expected)),
        device=device,
        prompts=entries,
        wait=min(wait, LONGEST_WAIT),
    )


def serve(
    src: PathLike,
    *,
    engine_flags: str | Iterable[str] = (),
    cache: PathLike | None = None,
    cache_size: str | int | None = None,
    forward: bool | None = None,
    probe: bool | None = None,
    strict: bool = False,
    max_kl: float | None = None,
    expected: PathLike | None = None,
    report: PathLike | None = None,
    wait: float = 3600,
    ready_file: PathLike | None = None,
    device: str | None = None,
    prompts: PathLike | None = None,
    to: str = "auto",
    vllm: str | None = None,
    sglang: str | None = None,
    gpu: str | None = None,
    gpu_memory: str | int | None = None,
    tp: int | None = None,
    dp: int | None = None,
    ep: bool | None = None,
    moe_backend: str | None = None,
    no_plugin: bool | None = None,
    gate_up: str | None = None,
    source_gate_up: str | None = None,
    pad_hidden: int | None = None,
    pad_intermediate: int | None = None,
    weight_only: bool = False,
    reference: PathLike | None = None,
    allow_lossy: bool = False,
    undo: Iterable[str] = (),
    min_cosine: float | None = None,
    ignore: Iterable[str] = (),
    max_shard_size: str | int = "5GB",
    link: bool = False,
    workers: int | None = None,
    dry_run: bool = False,
    announce: Announce | None = None,
    replace_process: bool = False,
) -> ServeReport:
    """Serve the checkpoint `src` until the engine ends, with the options of `ckptfix serve`.

    The forward pass and the probe run unless they are false; where true, it is an error if they cannot.
    `announce` gets the report before the engine starts, and again once the probe has passed it. With
    `replace_process` and no probe, this process becomes the engine, and the call does not return.
    """
    settings = {"vllm": vllm, "sglang": sglang, "gpu": gpu, "gpu_memory": gpu_memory, "tp": tp, "dp": dp, "ep": ep}
    settings |= {"moe_backend": moe_backend, "no_plugin": no_plugin}
    words = as_words(engine_flags)
    deployment = resolve_deployment(settings, words)
    if not deployment.has_engine:
        raise usage_error("--vllm", "serve needs an engine, and --vllm is none.", "Leave it out.")
    options = conversion_options(
        to=to,
        gate_up=gate_up,
        source_gate_up=source_gate_up,
        pad_hidden=pad_hidden,
        pad_intermediate=pad_intermediate,
        weight_only=weight_only,
        allow_lossy=allow_lossy,
        undo=undo,
        min_cosine=min_cosine,
        ignore=ignore,
        max_shard_size=max_shard_size,
        link=link,
    )
    engine = engine_for(deployment)
    ready = ReadyFile(Path(ready_file)) if ready_file else None

    def publish(result: ServeReport) -> ServeReport:
        if report is not None:
            with environment_failures(report):
                write_page(result, Path(report))
        return result

    def tell(result: ServeReport) -> None:
        publish(result)
        if announce:
            announce(result)

    with ExitStack() as held:
        with working(src, workers) as context:
            if ready and not dry_run:
                ready.prepare()
            source = locate(src, "SRC", engine.revision(deployment.engine_flags))
            other = None if reference is None else locate(reference, "REF")
            has_reference = with_weights(other) is not None
            check_min_cosine(min_cosine, has_reference)
            check_report_path(report, source, other)
            _check_engine_flags(words, deployment, source, src)
            tokens = _token_options(
                forward=forward,
                probe=probe,
                max_kl=max_kl,
                expected=expected,
                ready_file=ready_file,
                device=device,
                prompts=prompts,
                wait=wait,
                has_reference=has_reference,
            )
            tokens.require_probe_possible(engine.endpoint(deployment).obstacle)  # Before an hour of converting.
            program = "" if dry_run else _find_program(engine.program)
            context = replace(context, patience=tokens.wait)
            kept = Cache.at(cache, cache_size, dry_run)
            request = ServeRequest(
                source=by_content(source, kept, context),
                reference=other and by_content(other, kept, context),
                options=options,
                deployment=deployment,
                cache=kept,
                dry_run=dry_run,
            )
            own_flags = flags_of(cache=cache, cache_size=cache_size, ready_file=ready_file, strict=strict)
            own_flags |= flags_of(forward=forward, no_forward=forward is False, probe=probe, no_probe=probe is False)
            own_flags |= flags_of(max_kl=max_kl, device=device, prompts=prompts)
            invocation = replace(invocation_of(source, other, options, deployment), serve_flags=own_flags)

            result = prepare(request, held, context)
            if not result.ok:
                return publish(result.for_invocation(invocation))
            for name in kept.trim():
                context.progress.note(f"Dropped {name} from the cache, which was over --cache-size.")
            launch = _launch_here(result)
            name = source.place.name if source.place.revision else os.fspath(src)
            command = [*launch.command, *([] if name in launch.command[:3] else engine.naming_flags(deployment, name))]
            result = replace(result, serve=shown_command(command), serve_env=launch.serve_env, memory=launch.memory)
            started = _as_started(result.deployment, launch, command)
            result, gate = check_tokens(result, request, tokens, started, context)
            result = _judged(replace(result, awaits_probe=gate is not None), strict).for_invocation(invocation)
            if not result.ok or dry_run:
                return publish(result)
            endpoint = engine.endpoint(started)
            if (gate or ready) and endpoint.port:
                require_no_stranger(endpoint.host, endpoint.port)
            env = launch.serve_env | _safe_path(source, other)
        tell(result)
        with environment_failures(program):
            if replace_process and not (gate or ready):
                supervision.become(program, command, env)
            start = _Start(
                program=program,
                command=command,
                env=env,
                deployment=started,
                endpoint=endpoint,
                gate=gate,
                ready=ready,
                wait=tokens.wait,
                strict=strict,
            )
            return publish(_supervise(start, result, tell))
