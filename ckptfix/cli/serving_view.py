"""Show how a checkpoint is served: each card's memory, and its command."""

from ckptfix.cli.output import Screen
from ckptfix.engines.registry import engine_for
from ckptfix.reports import DeploymentReport
from ckptfix.reports.words import describe_memory

_VERDICTS = {True: "serves", False: "FAILS", None: "not judged"}
_LEAD = "Memory      "
_NO_TOKENIZER = "It has no tokenizer, so the server starts only once you add {flag}, with the original model, to:"


def show_memory(screen: Screen, report: DeploymentReport) -> None:
    """Print a line for one card, or a verdict for each of several."""
    if len(report.fleet) == 1 and report.memory:
        screen.paragraph(describe_memory(report.memory), _LEAD)
    if len(report.fleet) > 1:
        screen.line()
        for launch in report.fleet:
            facts = [_VERDICTS[launch.ok]]
            if launch.kernel:
                facts.append(f"MoE kernel {launch.kernel}")
            if launch.memory:
                facts.append(describe_memory(launch.memory))
            screen.paragraph("; ".join(facts), f"{launch.gpu}  ".ljust(len(_LEAD)))


def show_suggestions(screen: Screen, report: DeploymentReport) -> None:
    """Print the flags that a server for chat and tools would add."""
    if report.suggested_flags:
        screen.line()
        screen.line("For reasoning and tool calls, add:")
        screen.paragraph(" ".join(report.suggested_flags), "  ")


def show_commands(screen: Screen, report: DeploymentReport) -> None:
    """Print the serve command, or each card's where they differ."""
    if len({(*launch.serve, *launch.serve_env.items()) for launch in report.fleet}) < 2:
        screen.command(report.serve, report.serve_env)
        return
    for launch in report.fleet:
        screen.line("  ", (f"# {launch.gpu}", "dim"))
        screen.command(launch.serve, launch.serve_env)


def show_how_to_serve(screen: Screen, report: DeploymentReport, outcome: str) -> None:
    """End a report that passed with what it found, and the command."""
    show_suggestions(screen, report)
    lacking = _NO_TOKENIZER.format(flag=engine_for(report.deployment).tokenizer_flag)
    screen.verdict(True, f"{outcome} {lacking if report.needs_tokenizer else 'Serve it with:'}")
    show_commands(screen, report)
