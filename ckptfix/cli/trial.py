"""ckptfix trial"""

from functools import partial

from ckptfix.cli.options import Json
from ckptfix.cli.output import Screen, emit, show_report
from ckptfix.cli.sections import show_first_fix, show_trial
from ckptfix.options import TrialOptions
from ckptfix.reports import TrialReport
from ckptfix.reports.words import describe_deployment, describe_trial

EXAMPLES = """\b
Examples:
  ckptfix trial ./served -- -tp 2
  ckptfix trial ./served --search
  ckptfix trial ./served --reproducer ./bug -- --moe-backend triton"""


def _verdict(screen: Screen, report: TrialReport) -> None:
    if report.serve:
        screen.verdict(report.ok, f"{describe_trial(report)} Serve it with{'' if report.ok else ' this instead'}:")
        screen.command(report.serve, report.serve_env)
    else:
        screen.verdict(report.ok, describe_trial(report))
        show_first_fix(screen, report)


def _details(screen: Screen, report: TrialReport) -> None:
    screen.fact("Checkpoint", report.checkpoint)
    screen.fact("Deployment", describe_deployment(report.deployment))
    screen.fact("Log", report.log)
    screen.fact("Reproducer", report.reproducer)
    show_trial(screen, report)
    screen.findings(report.findings)
    screen.not_checked(report)


def command(options: TrialOptions, as_json: Json) -> None:
    """Find a wrong kernel in the engine, on this GPU.

    It runs the installed vLLM or SGLang on the checkpoint's first layers, and checks what each module computes.
    """
    from ckptfix.operations.trial import run_trial  # It would slow the start of every other command.

    emit(run_trial(options), as_json, partial(show_report, verdict=_verdict, details=_details))
