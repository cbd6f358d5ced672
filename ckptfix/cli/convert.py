"""ckptfix convert"""

from collections.abc import Sequence

from ckptfix.cli.output import Screen, emit
from ckptfix.cli.sections import show_comparison, show_forward, show_how_to_serve, show_memory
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
    if report.recalibration:
        screen.paragraph(report.recalibration.describe(), "Calibrated  ")
    if report.restoration:
        screen.paragraph(report.restoration.describe(), "Restored    ")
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


def command(options: ConvertOptions, as_json: bool) -> None:
    """Write a checkpoint that serves correctly."""
    emit(run_convert(options), as_json, _show)
