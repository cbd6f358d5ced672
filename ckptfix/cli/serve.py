"""ckptfix serve"""

from typing import Annotated

import typer

from ckptfix.cli import options
from ckptfix.cli.forward_view import show_forward
from ckptfix.cli.options import option, place
from ckptfix.cli.output import Screen, print_json
from ckptfix.cli.probe import show_agreement
from ckptfix.cli.serving_view import show_memory, show_suggestions
from ckptfix.cli.streams import keep_output_from_children
from ckptfix.context import HOST
from ckptfix.reports import ServeReport
from ckptfix.reports.behaviour import UNDECIDED
from ckptfix.reports.words import describe_deployment, tally

EXAMPLES = """\b
Examples:
  ckptfix serve ./export -- --port 8000
  ckptfix serve org/model --cache /models/cache --strict -- -tp 2
  ckptfix serve ./export --dry-run -- --max-model-len 8192"""


def _describe_checkpoint(report: ServeReport) -> str:
    if report.target is None:
        return "the source, as it is" if report.checkpoint else ""
    if report.dry_run:
        return f"a conversion to {report.target}, in {report.checkpoint}"
    return f"{report.checkpoint} ({report.target}, {'converted now' if report.converted else 'already converted'})"


def _show_start(screen: Screen, report: ServeReport) -> None:
    screen.paragraph(report.source, "Source      ")
    screen.paragraph(describe_deployment(report.deployment), "Deployment  ")
    screen.paragraph(_describe_checkpoint(report), "Serving     ")
    show_memory(screen, report)
    show_forward(screen, report.forward)
    screen.findings(item for item in report.findings if item.code != "plugin-needed")
    screen.not_checked(report)
    if not report.ok:
        screen.verdict(False, f"REFUSED: {tally(report)}. The engine was not started.")
        return
    show_suggestions(screen, report)
    verdict = "Would start:" if report.dry_run else "Starting:"
    if report.needs_tokenizer:
        verdict = f"It has no tokenizer, so the engine will stop unless you add --tokenizer after --. {verdict}"
    screen.verdict(True, verdict)
    screen.command(report.serve, report.serve_env)


def _show_outcome(screen: Screen, report: ServeReport) -> None:
    probe = report.probe
    if probe is None:
        screen.findings(item for item in report.findings if item.code == "engine-stopped")
        return
    if probe.agreement:
        show_agreement(screen, probe.agreement, probe.positions)
    screen.findings(probe.findings)
    if not report.ok:
        screen.verdict(False, f"FAILED: {tally(probe)}. The server was stopped.")
    elif UNDECIDED in probe.not_checked:
        screen.verdict(False, f"NOT CHECKED: the probe could not tell. The server at {probe.url} now takes clients.")
    else:
        screen.verdict(True, f"OK: the server at {probe.url} gives the checkpoint's numbers, and now takes clients.")


class _Announcer:
    """Prints the report as the engine starts and once it is probed; or, as JSON, once, when that is complete."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.has_started = self.is_complete = False
        if as_json:  # The engine inherits descriptor 1, and its log must not follow the JSON.
            keep_output_from_children()

    def __call__(self, report: ServeReport) -> None:
        if self.is_complete:
            return
        HOST.get().progress.finish()
        self.is_complete = not report.awaits_probe
        if not self.as_json:
            (_show_outcome if self.has_started else _show_start)(Screen(), report)
        elif self.is_complete:
            print_json(report)
        self.has_started = True


def command(
    src: Annotated[str, place("SRC")],
    engine_flags: options.EngineFlags = None,
    cache: Annotated[
        str | None, option("--cache", "DIR", "Where conversions are kept. Default: ~/.cache/ckptfix/models.")
    ] = None,
    cache_size: Annotated[
        str | None, option("--cache-size", "SIZE", "Over this, unused conversions are dropped. Default: 200GB.")
    ] = None,
    forward: options.Forward = None,
    probe: Annotated[
        bool | None,
        option("--probe/--no-probe", None, "Hold clients back until the server's numbers are right. Default: on."),
    ] = None,
    strict: options.Strict = False,
    max_kl: options.MaxKl = None,
    expected: Annotated[
        str | None, option("--expected", "FILE", "Probe against what ckptfix probe --save wrote.")
    ] = None,
    report: options.Page = None,
    wait: Annotated[
        float, option("--wait", "SECONDS", "For the server, or for another replica's conversion. Default: 3600.")
    ] = 3600,
    ready_file: Annotated[
        str | None, option("--ready-file", "FILE", "Exists from when the probe has passed until the server ends.")
    ] = None,
    device: options.Device = None,
    prompts: options.Prompts = None,
    to: options.To = "auto",
    vllm: options.Vllm = None,
    sglang: options.Sglang = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    tp: options.Tp = None,
    dp: options.Dp = None,
    ep: options.Ep = None,
    moe_backend: options.MoeBackend = None,
    no_plugin: options.NoPlugin = None,
    gate_up: options.GateUp = None,
    source_gate_up: options.SourceGateUp = None,
    pad_hidden: options.PadHidden = None,
    pad_intermediate: options.PadIntermediate = None,
    weight_only: options.WeightOnly = False,
    reference: options.Donor = None,
    allow_lossy: options.AllowLossy = False,
    undo: options.Undo = None,
    min_cosine: options.MinCosine = None,
    ignore: options.Ignore = None,
    max_shard_size: options.MaxShardSize = "5GB",
    link: options.Link = False,
    workers: options.Workers = None,
    dry_run: Annotated[bool, option("--dry-run", None, "Print the command; convert and start nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run vllm serve or sglang serve, converting SRC first if it will not serve as it is."""
    from ckptfix.operations.serve import serve  # HTTP and TLS would slow the start of every other command.

    announce = _Announcer(as_json)
    result = serve(
        src,
        engine_flags=engine_flags or (),
        cache=cache,
        cache_size=cache_size,
        forward=forward,
        probe=probe,
        strict=strict,
        max_kl=max_kl,
        expected=expected,
        report=report,
        wait=wait,
        ready_file=ready_file,
        device=device,
        prompts=prompts,
        to=to,
        vllm=vllm,
        sglang=sglang,
        gpu=gpu,
        gpu_memory=gpu_memory,
        tp=tp,
        dp=dp,
        ep=ep,
        moe_backend=moe_backend,
        no_plugin=no_plugin,
        gate_up=gate_up,
        source_gate_up=source_gate_up,
        pad_hidden=pad_hidden,
        pad_intermediate=pad_intermediate,
        weight_only=weight_only,
        reference=reference,
        allow_lossy=allow_lossy,
        undo=undo or (),
        min_cosine=min_cosine,
        ignore=ignore or (),
        max_shard_size=max_shard_size,
        link=link,
        workers=workers,
        dry_run=dry_run,
        announce=announce,
        replace_process=True,
    )
    announce(result)
    raise typer.Exit(result.exit_code or (0 if result.ok else 1))
