"""ckptfix trial"""

from ckptfix.cli.output import Screen, emit
from ckptfix.cli.sections import show_trial
from ckptfix.options import TrialOptions
from ckptfix.reports import TrialReport
from ckptfix.reports.words import describe_deployment, describe_trial

EXAMPLES = """\b
Examples:
  ckptfix trial ./served -- -tp 2
  ckptfix trial ./served --search
  ckptfix trial ./served --reproducer ./bug -- --moe-backend triton"""


def _show(screen: Screen, report: TrialReport) -> None:
    screen.paragraph(report.checkpoint, "Checkpoint  ")
    screen.paragraph(describe_deployment(report.deployment), "Deployment  ")
    screen.paragraph(report.log or "", "Log         ")
    screen.paragraph(report.reproducer or "", "Reproducer  ")
    show_trial(screen, report)
    screen.findings(report.findings)
    screen.not_checked(report)
    lead = "Serve it with:" if report.ok else "This command is right:"
    screen.verdict(report.ok, f"{describe_trial(report)} {lead if report.serve else ''}")
    if report.serve:
        screen.command(report.serve, report.serve_env)


def command(options: TrialOptions, as_json: bool) -> None:
    """Run the installed engine on the first layers, and check each of its modules."""
    from ckptfix.operations.trial import run_trial  # It would slow the start of every other command.

    emit(run_trial(options), as_json, _show)
