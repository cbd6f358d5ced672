"""ckptfix convert"""

from collections.abc import Sequence
from typing import Annotated

from ckptfix.cli import options
from ckptfix.cli.comparison_view import show_comparison
from ckptfix.cli.forward_view import show_forward
from ckptfix.cli.options import option, place
from ckptfix.cli.output import Screen, emit
from ckptfix.cli.serving_view import show_how_to_serve, show_memory
from ckptfix.operations.convert import convert
from ckptfix.reports import ConvertReport, OutputFile
from ckptfix.reports.words import counted, describe_deployment, tally
from ckptfix.units import format_bytes

EXAMPLES = """\b
Examples:
  ckptfix convert ./export ./served
  ckptfix convert ./export ./served --gpu b200 --tp 4 --reference ./bf16
  ckptfix convert ./export ./served --gpu a100,h100,b200 -- -tp 2
  ckptfix convert ./export ./served --no-plugin
  ckptfix convert org/model ./served --dry-run"""


def _describe_target(report: ConvertReport) -> str:
    measured = f", adding a relative error of up to {report.added_error:.3g}" if report.added_error else ""
    return f"{report.target} (fidelity: {report.fidelity}{measured})"


def _file_rows(files: Sequence[OutputFile]) -> list[tuple[str, str]]:
    """The shards share one row."""
    shards = [file for file in files if file.name.endswith(".safetensors")]
    if len(shards) > 1:
        together = OutputFile(f"{shards[0].name} and {len(shards) - 1} more", sum(file.size for file in shards))
        files = [together, *(file for file in files if file not in shards)]
    return [(file.name, format_bytes(file.size)) for file in files]


def _show_plan(screen: Screen, report: ConvertReport) -> None:
    screen.line()
    screen.line(("Would change" if report.dry_run else "Changed", "bold"))
    for step in report.steps:
        screen.paragraph(step.description + ("" if step.fidelity == "exact" else f" ({step.fidelity})"), "  - ")
    if not report.steps:
        screen.paragraph("The layout only" if report.changed else "Nothing: the source already serves as it is", "  - ")
    if report.dry_run:
        screen.line()
        screen.table(("file", "size"), _file_rows(report.files))


def _outcome(report: ConvertReport) -> str:
    size = f"{format_bytes(report.output_bytes)} in {counted(len(report.files), 'file')}"
    if report.linked_bytes:
        size += f", {format_bytes(report.linked_bytes)} of it as links,"
    if report.current:
        return f"{report.destination} is up to date."
    return (
        f"Would write {size} to {report.destination}." if report.dry_run else f"Wrote {size} to {report.destination}."
    )


def _show(screen: Screen, report: ConvertReport) -> None:
    screen.paragraph(report.source, "Source      ")
    screen.paragraph(describe_deployment(report.deployment), "Deployment  ")
    if report.ok:
        screen.paragraph(_describe_target(report), "Target      ")
    show_memory(screen, report)
    if report.ok and not report.current:
        _show_plan(screen, report)
    show_comparison(screen, report.comparison)
    show_forward(screen, report.forward)
    screen.findings(item for item in report.findings if item.code != "plugin-needed")
    screen.not_checked(report)
    if not report.ok:
        screen.verdict(False, f"REFUSED: {tally(report)}. Nothing was written.")
        return
    if report.serve:
        show_how_to_serve(screen, report, _outcome(report))
    else:
        screen.verdict(True, _outcome(report))
    for item in report.findings:
        if item.code == "plugin-needed":
            screen.paragraph(f"{item.message} {item.fix}")
    if report.verify and report.forward is None:
        screen.line()
        screen.line("No tokens have run through it. To see that it makes sense, run:")
        screen.command(report.verify)


def command(
    src: Annotated[str, place("SRC")],
    dst: Annotated[str, place("DST", "The folder to write. It appears whole or not at all.")],
    engine_flags: options.EngineFlags = None,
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
    dry_run: Annotated[bool, option("--dry-run", None, "Print the plan and the output size; write nothing.")] = False,
    force: Annotated[bool, option("--force", None, "Replace a stale DST that ckptfix wrote.")] = False,
    forward: Annotated[
        bool, option("--forward", None, "Run tokens through the output; keep it only if it passes.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint that serves correctly."""
    result = convert(
        src,
        dst,
        engine_flags=engine_flags or (),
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
        force=force,
        forward=forward,
    )
    emit(result, as_json, _show)
