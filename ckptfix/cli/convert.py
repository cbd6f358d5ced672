"""ckptfix convert"""

from collections.abc import Sequence
from functools import partial

from ckptfix.cli.options import Json, Verbose
from ckptfix.cli.output import Screen, emit, show_report
from ckptfix.cli.sections import (
    show_figures,
    show_first_fix,
    show_gpus,
    show_how_to_serve,
    show_layers,
    show_suggestions,
)
from ckptfix.operations.convert import run_convert
from ckptfix.options import ConvertOptions
from ckptfix.reports import ConvertReport, OutputFile
from ckptfix.reports.words import counted, describe_deployment, tally
from ckptfix.units import format_bytes

EXAMPLES = """\b
Examples:
  ckptfix convert ./export ./served
  ckptfix convert ./export ./served --gpu b200 --tp 4 --reference ./bf16
  ckptfix convert ./export ./served --gpu a100,h100,b200 -- -tp 2
  ckptfix convert ./export ./served --no-plugin
  ckptfix convert ./export ./served --recalibrate
  ckptfix convert ./export ./out --reference ./bf16 --restore '*.layers.0'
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
    screen.heading("Would change" if report.dry_run else "Changed")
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


def _verdict(screen: Screen, report: ConvertReport) -> None:
    if not report.ok:
        screen.verdict(False, f"REFUSED: {tally(report)}. Nothing was written.")
        show_first_fix(screen, report)
    elif report.serve:
        show_how_to_serve(screen, report, _outcome(report))
    else:
        screen.verdict(True, _outcome(report))
    if report.verify and report.forward is None:
        screen.paragraph("No tokens have run through it, so first check that it makes sense:")
        screen.command(report.verify)


def _details(screen: Screen, report: ConvertReport) -> None:
    screen.fact("Source", report.source)
    screen.fact("Deployment", describe_deployment(report.deployment))
    if report.ok:
        screen.fact("Target", _describe_target(report))
    if report.recalibration:
        screen.fact("Calibrated", report.recalibration.describe())
    if report.restoration:
        screen.fact("Restored", report.restoration.describe())
    show_gpus(screen, report)
    show_figures(screen, report.comparison, report.forward)
    show_suggestions(screen, report)
    if report.ok and not report.current:
        _show_plan(screen, report)
    screen.findings(item for item in report.findings if item.code != "plugin-needed")
    show_layers(screen, report.comparison, report.forward)
    screen.not_checked(report)


def command(options: ConvertOptions, as_json: Json, verbose: Verbose) -> None:
    """Write a checkpoint in a layout that the engine serves correctly. SRC is never changed."""
    emit(run_convert(options), as_json, partial(show_report, verdict=_verdict, details=_details), verbose)
