"""ckptfix serve"""

from dataclasses import replace

import typer

from ckptfix.cli.output import Screen, print_json
from ckptfix.cli.sections import show_agreement, show_forward, show_memory, show_suggestions, show_trial
from ckptfix.cli.streams import keep_output_from_children
from ckptfix.context import HOST
from ckptfix.options import ServeOptions
from ckptfix.reports import ServeReport
from ckptfix.reports.behaviour import UNDECIDED
from ckptfix.reports.words import describe_deployment, tally

EXAMPLES = """\b
Examples:
  ckptfix serve ./export -- --port 8000
  ckptfix serve org/model --cache /models/cache --strict -- -tp 2
  ckptfix serve ./export --dry-run -- --max-model-len 8192"""


def _describe_checkpoint(report: ServeReport) -> str:
    if report.target is None:
        return "the source, as it is" if report.checkpoint else ""
    if report.dry_run:
        return f"a conversion to {report.target}, in {report.checkpoint}"
    return f"{report.checkpoint} ({report.target}, {'converted now' if report.converted else 'already converted'})"


def _show_start(screen: Screen, report: ServeReport) -> None:
    screen.paragraph(report.source, "Source      ")
    screen.paragraph(describe_deployment(report.deployment), "Deployment  ")
    screen.paragraph(_describe_checkpoint(report), "Serving     ")
    show_memory(screen, report)
    show_trial(screen, report.trial)
    show_forward(screen, report.forward)
    screen.findings(item for item in report.findings if item.code != "plugin-needed")
    screen.not_checked(report)
    if not report.ok:
        screen.verdict(False, f"REFUSED: {tally(report)}. The engine was not started.")
        return
    show_suggestions(screen, report)
    verdict = "Would start:" if report.dry_run else "Starting:"
    if report.needs_tokenizer:
        verdict = f"It has no tokenizer, so the engine will stop unless you add --tokenizer after --. {verdict}"
    screen.verdict(True, verdict)
    screen.command(report.serve, report.serve_env)


def _show_outcome(screen: Screen, report: ServeReport) -> None:
    probe = report.probe
    if probe is None:
        screen.findings(item for item in report.findings if item.code == "engine-stopped")
        return
    if probe.agreement:
        show_agreement(screen, probe.agreement, probe.positions)
    screen.findings(probe.findings)
    if not report.ok:
        screen.verdict(False, f"FAILED: {tally(probe)}. The server was stopped.")
    elif UNDECIDED in probe.not_checked:
        screen.verdict(False, f"NOT CHECKED: the probe could not tell. The server at {probe.url} now takes clients.")
    else:
        screen.verdict(True, f"OK: the server at {probe.url} gives the checkpoint's numbers, and now takes clients.")


class _Announcer:
    """Prints the report as the engine starts and once it is probed; or, as JSON, once, when that is complete."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.has_started = self.is_complete = False
        if as_json:  # The engine inherits descriptor 1, and its log must not follow the JSON.
            keep_output_from_children()

    def __call__(self, report: ServeReport) -> None:
        if self.is_complete:
            return
        HOST.get().progress.finish()
        self.is_complete = not report.awaits_probe
        if not self.as_json:
            (_show_outcome if self.has_started else _show_start)(Screen(), report)
        elif self.is_complete:
            print_json(report)
        self.has_started = True


def command(options: ServeOptions, as_json: bool) -> None:
    """Run vllm serve or sglang serve, converting SRC first if it will not serve as it is."""
    from ckptfix.operations.serve import run_serve  # HTTP and TLS would slow the start of every other command.

    announce = _Announcer(as_json)
    report = run_serve(replace(options, announce=announce), replace_process=True)
    announce(report)
    raise typer.Exit(report.exit_code or (0 if report.ok else 1))
