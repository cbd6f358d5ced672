"""ckptfix serve"""

from dataclasses import replace

import typer

from ckptfix.cli.options import Json, Verbose
from ckptfix.cli.output import Screen, print_json, show_report
from ckptfix.cli.sections import (
    show_agreement,
    show_figures,
    show_first_fix,
    show_gpus,
    show_layers,
    show_suggestions,
    show_trial,
)
from ckptfix.cli.streams import keep_output_from_children
from ckptfix.context import HOST
from ckptfix.options import ServeOptions
from ckptfix.reports import ServeReport
from ckptfix.reports.behaviour import UNDECIDED
from ckptfix.reports.words import counted, describe_cut, describe_deployment, tally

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


def _verdict(screen: Screen, report: ServeReport) -> None:
    if not report.ok:
        screen.verdict(False, f"REFUSED: {tally(report)}. The engine was not started.")
        show_first_fix(screen, report)
        return
    verdict = "Would start, unless a check that a dry run leaves out fails:" if report.dry_run else "Starting:"
    if report.needs_tokenizer:
        verdict = f"It has no tokenizer, so the engine will stop unless you add --tokenizer after --. {verdict}"
    screen.verdict(True, verdict)
    screen.command(report.serve, report.serve_env)


def _details(screen: Screen, report: ServeReport) -> None:
    trial = report.trial
    screen.fact("Source", report.source)
    screen.fact("Deployment", describe_deployment(report.deployment))
    screen.fact("Serving", _describe_checkpoint(report))
    show_gpus(screen, report)
    if trial and trial.ok:
        screen.fact("Trial", f"{counted(len(trial.modules), 'module')} passed; {describe_cut(trial)}")
    show_figures(screen, report.comparison, report.forward)
    show_suggestions(screen, report)
    if trial and (screen.verbose or not trial.ok):
        show_trial(screen, trial)
    screen.findings(item for item in report.findings if item.code != "plugin-needed")
    show_layers(screen, report.comparison, report.forward)
    screen.not_checked(report)


def _show_outcome(screen: Screen, report: ServeReport) -> None:
    probe = report.probe
    if probe is None:
        screen.findings(item for item in report.findings if item.code == "engine-stopped")
        return
    screen.line()
    if not report.ok:
        screen.verdict(False, f"FAILED: {tally(probe)}. The server was stopped.")
    elif UNDECIDED in probe.not_checked:
        screen.verdict(False, f"NOT CHECKED: the probe could not tell. The server at {probe.url} now takes clients.")
    else:
        screen.verdict(True, f"OK: the server at {probe.url} gives the checkpoint's numbers, and now takes clients.")
    if probe.agreement and (screen.verbose or probe.findings):
        show_agreement(screen, probe.agreement, probe.positions)
    screen.findings(probe.findings)


class _Announcer:
    """Prints the report as the engine starts and once it is probed; or, as JSON, once, when that is complete."""

    def __init__(self, as_json: bool, verbose: bool) -> None:
        self.as_json = as_json
        self.verbose = verbose
        self.has_started = self.is_complete = False
        if as_json:  # The engine inherits descriptor 1, and its log must not follow the JSON.
            keep_output_from_children()

    def __call__(self, report: ServeReport) -> None:
        if self.is_complete:
            return
        HOST.get().progress.finish()
        self.is_complete = not report.awaits_probe
        if self.as_json:
            if self.is_complete:
                print_json(report)
        elif self.has_started:
            _show_outcome(Screen(verbose=self.verbose), report)
        else:
            show_report(Screen(verbose=self.verbose), report, _verdict, _details)
        self.has_started = True


def command(options: ServeOptions, as_json: Json, verbose: Verbose) -> None:
    """Fix and check a checkpoint, and start the engine on it.

    Use it in place of vllm serve or sglang serve, with their flags after --. It converts SRC into a cache if it must,
    runs tokens through it, and tests the engine's kernels. Clients get 503 until the server gives the right numbers.
    """
    from ckptfix.operations.serve import run_serve  # HTTP and TLS would slow the start of every other command.

    announce = _Announcer(as_json, verbose)
    report = run_serve(replace(options, announce=announce), replace_process=True)
    announce(report)
    raise typer.Exit(report.exit_code or (0 if report.ok else 1))
