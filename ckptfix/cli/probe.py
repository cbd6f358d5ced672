"""ckptfix probe"""

from functools import partial

from ckptfix.cli.options import Json
from ckptfix.cli.output import Screen, emit, show_report
from ckptfix.cli.sections import show_agreement, show_first_fix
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


def _verdict(screen: Screen, report: ProbeReport) -> None:
    found = tally(report)
    if not report.ok:
        screen.verdict(False, f"FAILED: {found}.")
        show_first_fix(screen, report)
    elif report.url is None:
        screen.verdict(True, f"Saved the expected values for {counted(report.positions, 'position')}. Use them with:")
        screen.command(["ckptfix", "probe", "URL", "--expected", report.saved or ""])
    else:
        screen.verdict(True, "OK: the server gives the checkpoint's numbers" + (f"; {found}." if found else "."))


def _details(screen: Screen, report: ProbeReport) -> None:
    screen.fact("Checkpoint", report.checkpoint)
    facts = (
        report.url,
        report.model and f"model {report.model}",
        report.server_version and f"{ENGINE_TITLES[report.engine or '']} {report.server_version}",
    )
    screen.fact("Server", ", ".join(filter(None, facts)))
    screen.fact("Saved", report.saved)
    if report.perplexity is not None:
        screen.fact("Perplexity", f"{report.perplexity:.4g}")
    if report.agreement:
        show_agreement(screen, report.agreement, report.positions)
    screen.findings(report.findings)
    if report.ok and report.url:
        screen.not_checked(report)


def command(options: ProbeOptions, as_json: Json) -> None:
    """Check that a running server gives the checkpoint's numbers."""
    from ckptfix.operations.probe import run_probe  # HTTP and TLS would slow the start of every other command.

    emit(run_probe(options), as_json, partial(show_report, verdict=_verdict, details=_details))
