"""ckptfix verify"""

from functools import partial

from ckptfix.cli.options import Json, Verbose
from ckptfix.cli.output import Screen, emit, show_report
from ckptfix.cli.sections import (
    show_commands,
    show_figures,
    show_first_fix,
    show_gpus,
    show_how_to_serve,
    show_layers,
    show_suggestions,
)
from ckptfix.operations.verify import run_verify
from ckptfix.options import VerifyOptions
from ckptfix.reports import VerifyReport
from ckptfix.reports.words import describe_deployment, describe_fix, describe_verdict

EXAMPLES = """\b
Examples:
  ckptfix verify ./served
  ckptfix verify ./served --reference ./bf16 --report report.html
  ckptfix verify ./served --no-forward
  ckptfix verify org/model --quick --gpu b200 --tp 8
  ckptfix verify ./served --gpu l40s -- -tp 2 --kv-cache-dtype fp8
  ckptfix verify ./export --vllm none"""


def _details(screen: Screen, report: VerifyReport) -> None:
    screen.fact("Checkpoint", report.checkpoint)
    screen.fact("Reference", report.reference)
    screen.fact("Deployment", describe_deployment(report.deployment))
    show_gpus(screen, report)
    show_figures(screen, report.comparison, report.forward)
    show_suggestions(screen, report)
    screen.findings(report.findings)
    show_layers(screen, report.comparison, report.forward)
    screen.not_checked(report)


def _verdict(screen: Screen, report: VerifyReport) -> None:
    if report.ok and report.deployment.has_engine and report.serve:
        show_how_to_serve(screen, report, describe_verdict(report))
    elif report.remedy:
        screen.verdict(False, f"{describe_verdict(report)} {describe_fix(report.remedy)}")
        if report.remedy.target is None:
            show_commands(screen, report)
        else:
            screen.command(report.remedy.command)
    else:
        screen.verdict(report.ok, describe_verdict(report))
        show_first_fix(screen, report)


def command(options: VerifyOptions, as_json: Json, verbose: Verbose) -> None:
    """Say whether a checkpoint will serve, and why not. It needs no GPU."""
    emit(run_verify(options), as_json, partial(show_report, verdict=_verdict, details=_details), verbose)
