"""ckptfix probe"""

from ckptfix.cli.output import Screen, emit
from ckptfix.cli.sections import show_agreement
from ckptfix.engines.deployment import ENGINE_TITLES
from ckptfix.options import ProbeOptions
from ckptfix.reports import ProbeReport
from ckptfix.reports.words import counted, tally

EXAMPLES = """\b
Examples:
  ckptfix probe http://localhost:8000 ./served
  ckptfix probe ./served --save expected.json
  ckptfix probe http://localhost:8000 --expected expected.json --wait 600

An API key is read from CKPTFIX_API_KEY or VLLM_API_KEY."""


def _show(screen: Screen, report: ProbeReport) -> None:
    screen.paragraph(report.checkpoint, "Checkpoint  ")
    facts = (
        report.url,
        report.model and f"model {report.model}",
        report.server_version and f"{ENGINE_TITLES[report.engine or '']} {report.server_version}",
    )
    screen.paragraph(", ".join(filter(None, facts)), "Server      ")
    screen.paragraph(report.saved or "", "Saved       ")
    screen.paragraph("" if report.perplexity is None else f"{report.perplexity:.4g}", "Perplexity  ")
    if report.agreement:
        show_agreement(screen, report.agreement, report.positions)
    screen.findings(report.findings)
    found = tally(report)
    if not report.ok:
        screen.verdict(False, f"FAILED: {found}.")
    elif report.url is None:
        screen.verdict(True, f"Saved the expected values for {counted(report.positions, 'position')}. Use them with:")
        screen.command(["ckptfix", "probe", "URL", "--expected", report.saved or ""])
    else:
        screen.not_checked(report)
        screen.verdict(True, "OK: the server gives the checkpoint's numbers" + (f"; {found}." if found else "."))


def command(options: ProbeOptions, as_json: bool) -> None:
    """Check that a running server gives the checkpoint's numbers."""
    from ckptfix.operations.probe import run_probe  # HTTP and TLS would slow the start of every other command.

    emit(run_probe(options), as_json, _show)
