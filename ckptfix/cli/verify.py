"""ckptfix verify"""

from ckptfix.cli.output import Screen, emit
from ckptfix.cli.sections import show_commands, show_comparison, show_forward, show_how_to_serve, show_memory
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


def _show(screen: Screen, report: VerifyReport) -> None:
    screen.paragraph(report.checkpoint, "Checkpoint  ")
    screen.paragraph(report.reference or "", "Reference   ")
    screen.paragraph(describe_deployment(report.deployment), "Deployment  ")
    if len(report.fleet) < 2:
        screen.paragraph(report.kernel or "", "MoE kernel  ")
    show_memory(screen, report)
    show_comparison(screen, report.comparison)
    show_forward(screen, report.forward)
    screen.findings(report.findings)
    screen.not_checked(report)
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


def command(options: VerifyOptions, as_json: bool) -> None:
    """Say whether a checkpoint will serve, and why not."""
    emit(run_verify(options), as_json, _show)
