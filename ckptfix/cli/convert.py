"""ckptfix convert"""

from typing import Annotated

from ckptfix.cli import options
from ckptfix.cli.comparison_view import show_comparison
from ckptfix.cli.options import option, place
from ckptfix.cli.output import Screen, emit
from ckptfix.models.matrix import GATE_UP_ORDERS
from ckptfix.operations.convert import convert
from ckptfix.reports import ConvertReport
from ckptfix.reports.words import counted, describe_deployment, tally
from ckptfix.targets import TARGETS
from ckptfix.transforms.misreadings import KINDS
from ckptfix.units import format_bytes

EXAMPLES = """\b
Examples:
  ckptfix convert ./export ./served
  ckptfix convert ./export ./served --gpu b200 --tp 4 --reference ./bf16
  ckptfix convert ./export ./served --no-plugin
  ckptfix convert org/model ./served --dry-run"""
_TARGETS = ("auto", *TARGETS)


def _show_plan(screen: Screen, report: ConvertReport) -> None:
    measured = f", adding a relative error of up to {report.added_error:.3g}" if report.added_error else ""
    screen.paragraph(f"{report.target} (fidelity: {report.fidelity}{measured})", "Target      ")
    screen.line()
    screen.line(("Would change" if report.dry_run else "Changed", "bold"))
    for step in report.steps:
        screen.paragraph(step.description + ("" if step.fidelity == "exact" else f" ({step.fidelity})"), "  - ")
    if not report.steps:
        screen.paragraph("The layout only" if report.changed else "Nothing: the source already serves as it is", "  - ")
    if report.dry_run:
        screen.line()
        screen.table(("file", "size"), ((file.name, format_bytes(file.size)) for file in report.files))


def _outcome(report: ConvertReport) -> str:
    size = f"{format_bytes(report.output_bytes)} in {counted(len(report.files), 'file')}"
    if report.current:
        return f"{report.destination} is up to date."
    return (
        f"Would write {size} to {report.destination}." if report.dry_run else f"Wrote {size} to {report.destination}."
    )


def _show(screen: Screen, report: ConvertReport) -> None:
    screen.paragraph(report.source, "Source      ")
    screen.paragraph(describe_deployment(report.deployment), "Deployment  ")
    if report.ok and not report.current:
        _show_plan(screen, report)
    show_comparison(screen, report.comparison)
    screen.findings(item for item in report.findings if item.code != "plugin-needed")
    screen.not_checked(report)
    if not report.ok:
        screen.verdict(False, f"REFUSED: {tally(report)}. Nothing was written.")
        return
    if report.serve:
        screen.verdict(True, f"{_outcome(report)} Serve it with:")
        screen.command(report.serve)
    else:
        screen.verdict(True, _outcome(report))
    for item in report.findings:
        if item.code == "plugin-needed":
            screen.paragraph(f"{item.message} {item.fix}")


def command(
    src: Annotated[str, place("SRC")],
    dst: Annotated[str, place("DST", "The folder to write. It appears whole or not at all.")],
    to: Annotated[str, option("--to", "TARGET", f"One of {', '.join(_TARGETS)}. Default: auto.", _TARGETS)] = "auto",
    vllm: options.Vllm = None,
    gpu: options.Gpu = None,
    tp: options.Tp = None,
    dp: options.Dp = None,
    ep: options.Ep = None,
    moe_backend: options.MoeBackend = None,
    no_plugin: options.NoPlugin = None,
    gate_up: Annotated[
        str | None, option("--gate-up", "ORDER", f"The order written: {', '.join(GATE_UP_ORDERS)}.", GATE_UP_ORDERS)
    ] = None,
    source_gate_up: options.SourceGateUp = None,
    pad_hidden: Annotated[
        int | None, option("--pad-hidden", "N", "Round the hidden size up to a multiple of N.")
    ] = None,
    pad_intermediate: Annotated[
        int | None, option("--pad-intermediate", "N", "Round the intermediate size up to a multiple of N.")
    ] = None,
    weight_only: Annotated[
        bool, option("--weight-only", None, "Drop NVFP4's input scales and label it W4A16.")
    ] = False,
    reference: Annotated[
        str | None,
        option("--reference", "REF", "Compare with REF before committing, and take missing tokenizer files from it."),
    ] = None,
    allow_lossy: Annotated[bool, option("--allow-lossy", None, "Allow repairs that guess or lose precision.")] = False,
    undo: Annotated[
        list[str] | None,
        option("--undo", "FAULT[:SCOPE]", f"Undo a misreading that verify named: {', '.join(KINDS)}.", KINDS),
    ] = None,
    min_cosine: options.MinCosine = None,
    ignore: options.Ignore = None,
    max_shard_size: Annotated[str, option("--max-shard-size", "SIZE", "The largest shard. Default: 5GB.")] = "5GB",
    workers: options.Workers = None,
    dry_run: Annotated[bool, option("--dry-run", None, "Print the plan and the output size; write nothing.")] = False,
    force: Annotated[bool, option("--force", None, "Replace a stale DST that ckptfix wrote.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint that serves correctly."""
    result = convert(
        src,
        dst,
        to=to,
        vllm=vllm,
        gpu=gpu,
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
        workers=workers,
        dry_run=dry_run,
        force=force,
    )
    emit(result, as_json, _show)
