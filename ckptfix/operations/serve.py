"""`ckptfix.serve`: judge a checkpoint for this machine, convert it only if it must be, and run the engine."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Launch
from ckptfix.engines.gpus import card_named
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import present_card, resolve_deployment
from ckptfix.findings import EnvironmentFailure, Refusal, environment_failures, finding, fold, usage_error
from ckptfix.operations import supervision, verify
from ckptfix.operations.cache import Cache
from ckptfix.operations.convert import run_conversion
from ckptfix.operations.gate import Gate, expected_values
from ckptfix.operations.loading import with_weights
from ckptfix.operations.options import as_words, check_min_cosine, conversion_options, invocation_of
from ckptfix.operations.rehearsal import convert_command
from ckptfix.remedies import flags_of
from ckptfix.reports import ConvertReport, DeploymentReport, ServeReport
from ckptfix.storage.locating import locate
from ckptfix.storage.sources import PathLike, Source
from ckptfix.targets.options import Options

Announce = Callable[[ServeReport], None]


@dataclass(frozen=True, kw_only=True)
class _ServeRequest:
    source: Source
    reference: Source | None
    name: str
    """The model as the user spelled it, which is what clients ask for."""
    options: Options
    deployment: Deployment
    cache: Cache
    dry_run: bool


def _find_program(name: str) -> str:
    """An environment that was not activated still has the engine beside ckptfix."""
    if program := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return program
    raise EnvironmentFailure(finding("engine-missing", name))


def _asks_for_conversion(options: Options) -> bool:
    shaping = (options.gate_up, options.pad_hidden, options.pad_intermediate, options.weight_only, options.undo)
    return options.to != "auto" or any(shaping)


def _as_it_is(request: _ServeRequest, context: Context) -> DeploymentReport | None:
    """Return the verdict on the source if it serves, under corrected flags. Its headers mostly say that it will not."""
    options, report = request.options, None
    for quick in (True,) if request.dry_run else (True, False):
        checks = verify.VerifyRequest(
            source=request.source,
            reference=request.reference,
            gate_up=options.source_gate_up,
            quick=quick,
            min_cosine=options.min_cosine,
            ignore=options.ignore or [],
            takes_corrections=True,
        )
        report, checked = verify.check(checks, request.deployment, context)
        if checked and checked.fleet.engine.runs_unasked_code(checked.reading.model, request.deployment):
            raise Refusal(finding("remote-code-needed", "auto_map"))
        gains_side_files = any(item.code == "side-file-missing" and convert_command(item) for item in report.findings)
        if not report.ok or gains_side_files or _asks_for_conversion(options):
            return None
    return report


def _converted(request: _ServeRequest, context: Context) -> ConvertReport:
    def convert_into(folder: Path, force: bool) -> ConvertReport:
        return run_conversion(
            request.source,
            request.reference,
            folder,
            request.options,
            request.deployment,
            context,
            force=force,
            dry_run=request.dry_run,
        )

    own = request.cache.conversion(request.source, request.options, request.deployment)
    for other in [] if own.exists() or request.dry_run else request.cache.others_like(own):
        with suppress(OSError):
            if (report := convert_into(other, force=False)).current:
                return report
    return convert_into(own, force=True)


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


def _prepare(request: _ServeRequest, context: Context) -> ServeReport:
    """Settle what the engine will load, and its command."""
    try:
        verdict = _as_it_is(request, context) or _converted(request, context)
    except Refusal as refusal:
        verdict = DeploymentReport(ok=False, findings=refusal.findings, deployment=request.deployment)
    shared = {item.name: getattr(verdict, item.name) for item in fields(DeploymentReport)}
    report = ServeReport(**shared, source=request.source.name, dry_run=request.dry_run)
    if not report.ok:
        return report
    if not report.fleet:
        raise usage_error("--to", "The engine does not load that layout of this model.", "Leave out --to.")
    report = replace(report, checkpoint=request.source.name)
    if isinstance(verdict, ConvertReport):
        report = replace(report, checkpoint=verdict.destination, target=verdict.target, converted=not verdict.current)
    launch, engine = _launch_here(report), engine_for(request.deployment)
    naming = [] if request.name in launch.serve[:3] else engine.naming_flags(request.deployment, request.name)
    return replace(report, serve=[*launch.serve, *naming], serve_env=launch.serve_env, memory=launch.memory)


def _supervise(
    report: ServeReport, program: str, gate: Gate | None, ready_file: Path | None, announce: Announce
) -> ServeReport:
    with supervision.running(program, report.serve, report.serve_env) as engine:
        if gate:
            if (outcome := engine.outlived_by(gate.ask)) is None:
                status = engine.status(None)
                if engine.was_signalled:
                    return replace(report, ok=status == 0, exit_code=status)
                stopped = finding(
                    "engine-stopped", report.serve[0], f"The engine ended with status {status}, unprobed."
                )
                return replace(report, ok=False, findings=fold([stopped, *report.findings]), exit_code=status)
            probed = outcome.result()
            report = replace(report, ok=probed.ok, probe=probed, findings=fold([*probed.findings, *report.findings]))
            if not probed.ok:
                return report
            announce(report)
        try:
            if ready_file:
                ready_file.touch()
            status = engine.status(None)
        finally:
            if ready_file:
                ready_file.unlink(missing_ok=True)
        return replace(report, ok=status == 0, exit_code=status)


def _check_probe_options(probe: bool, wait: float, **only_for_probe: object) -> None:
    if not (isinstance(wait, int | float) and wait >= 0):
        raise usage_error("--wait", "--wait must be a number of seconds, 0 or more.")
    for option in () if probe else flags_of(**only_for_probe):
        raise usage_error(option, f"{option} needs --probe.")


def serve(
    src: PathLike,
    *,
    engine_flags: str | Iterable[str] = (),
    cache: PathLike | None = None,
    probe: bool = False,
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

    `announce` gets the report before the engine starts, and again once the probe has passed it. With
    `replace_process` and no probe, this process becomes the engine, and the call does not return.
    """
    settings = {"vllm": vllm, "sglang": sglang, "gpu": gpu, "gpu_memory": gpu_memory, "tp": tp, "dp": dp, "ep": ep}
    settings |= {"moe_backend": moe_backend, "no_plugin": no_plugin}
    deployment = resolve_deployment(settings, as_words(engine_flags))
    if not deployment.has_engine:
        raise usage_error("--vllm", "serve needs an engine, and --vllm is none.", "Leave it out.")
    _check_probe_options(probe, wait, ready_file=ready_file, device=device, prompts=prompts)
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
    engine, gate = engine_for(deployment), None
    if probe:
        engine.endpoint(deployment)  # A server that cannot be probed is refused before an hour of converting.
    with working(src, workers) as context:
        source = locate(src, "SRC", engine.revision(deployment.engine_flags))
        other = None if reference is None else locate(reference, "REF")
        check_min_cosine(min_cosine, with_weights(other) is not None)
        name = source.place.name if source.place.revision else os.fspath(src)
        request = _ServeRequest(
            source=source,
            reference=other,
            name=name,
            options=options,
            deployment=deployment,
            cache=Cache.at(cache),
            dry_run=dry_run,
        )
        program = "" if dry_run else _find_program(engine.program)
        own_flags = flags_of(cache=cache, probe=probe, ready_file=ready_file, device=device, prompts=prompts)
        invocation = replace(invocation_of(source, other, options, deployment), serve_flags=own_flags)
        report = _prepare(request, context).for_invocation(invocation)
        if not report.ok or dry_run:
            return report
        if probe:
            served = locate(report.checkpoint or "")
            try:
                expected = expected_values(served, request.cache, device, prompts, context)
            except Refusal as refusal:
                return replace(report, ok=False, findings=fold([*refusal.findings, *report.findings]))
            started = replace(report.deployment, engine_flags=engine.read_flags(report.serve))
            gate = Gate(
                expected=expected,
                endpoint=engine.endpoint(started),
                deployment=started,
                invocation=invocation_of(served, None, Options(), started),
                wait=wait,
            )
            gate.check_length(report.memory.context_length if report.memory else None)
        if ready_file:
            Path(ready_file).touch()  # A path that cannot be written is said now, and not once the server is up.
            Path(ready_file).unlink()
    announce = announce or (lambda report: None)
    announce(report)
    with environment_failures(program):
        if replace_process and not probe:
            supervision.become(program, report.serve, report.serve_env)
        return _supervise(report, program, gate, Path(ready_file) if ready_file else None, announce)
