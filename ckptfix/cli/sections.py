"""The parts that several commands print: the comparison, the forward pass, the probe, the memory and the command."""

import json

from ckptfix.cli.output import Screen
from ckptfix.engines.registry import engine_for
from ckptfix.reports import Comparison, DeploymentReport, LayerComparison, TrialReport
from ckptfix.reports.behaviour import (
    FORWARD_HEADINGS,
    RANKING_HEADINGS,
    ForwardSummary,
    ServerAgreement,
    best_value,
    describe_tokens,
    exclusions,
    forward_notes,
    forward_row,
    ranking_row,
)
from ckptfix.reports.trial import KERNEL_HEADINGS, MODULE_HEADINGS, kernel_row, module_row
from ckptfix.reports.words import counted, describe_cut, describe_launch, describe_memory, figure_cells

_LAYERS_SHOWN = 6
_LEAD = "Memory      "
_NO_TOKENIZER = "It has no tokenizer, so the server starts only once you add {flag}, with the original model, to:"


def _row(layer: LayerComparison) -> list[str]:
    item = layer.worst
    number = item.layer.rpartition(".")[2]
    name = item.name.removeprefix(f"{item.layer}.")
    name = name.removeprefix("mlp.").removeprefix("mixer.")
    place = f"mtp.{number}" if item.layer.startswith("mtp.") else number or "-"
    return [place, name, *figure_cells(item), str(layer.failed)]


def show_comparison(screen: Screen, comparison: Comparison | None) -> None:
    """Print the worst layers of a comparison with a reference."""
    if comparison is None:
        return
    shown, hidden = comparison.layers[:_LAYERS_SHOWN], comparison.layers[_LAYERS_SHOWN:]
    compared = (
        f"{counted(comparison.matrices, 'matrix', 'matrices')} and {counted(comparison.other_tensors, 'other tensor')}"
    )
    screen.line()
    screen.line(("Against the reference", "bold"), f": {compared}")
    headings = ("layer", "worst matrix", "cosine", "norm", "error", "worst rows", "failed")
    screen.table(headings, map(_row, shown), names=2, styles=["red" if layer.failed else "" for layer in shown])
    if hidden:
        failing = sum(layer.failed > 0 for layer in hidden)
        screen.line((f"  and {counted(len(hidden), 'more layer')}, {failing or 'none'} with failures", "dim"))


def show_forward(screen: Screen, forward: ForwardSummary | None) -> None:
    """Print the forward pass's table and its figures."""
    if forward is None:
        return
    screen.line()
    screen.line(("Forward pass", "bold"), f": {describe_tokens(forward)}, on {forward.device}")
    if forward.layers:
        styles = ["" if layer.ok else "red" for layer in forward.layers]
        screen.table(FORWARD_HEADINGS, map(forward_row, forward.layers), names=2, styles=styles)
        screen.line()
    for name, text in forward_notes(forward).items():
        screen.paragraph(text, f"  {name:13}")
    if best := best_value(forward):
        screen.line()
        screen.line(("Best to keep in bf16", "bold"), ", by the KL recovered for each byte")
        screen.table(RANKING_HEADINGS, map(ranking_row, best))
        screen.paragraph("Give a pattern to ckptfix convert --restore, or quantize again with these:", "  ")
        for quantizer, patterns in exclusions(best).items():
            screen.line((f"  {quantizer}:", "dim"))
            screen.paragraph(json.dumps(patterns), "    ")


def show_memory(screen: Screen, report: DeploymentReport) -> None:
    """Print a line for one GPU, or a verdict for each of several."""
    if len(report.fleet) == 1 and report.deployment.has_engine:
        screen.paragraph(describe_launch(report.fleet[0]), "Engine      ")
    if len(report.fleet) == 1 and report.memory:
        screen.paragraph(describe_memory(report.memory), _LEAD)
    if len(report.fleet) > 1:
        screen.line()
        for launch in report.fleet:
            facts = [describe_launch(launch)]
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
    """Print the serve command, or each GPU's where they differ."""
    if len({(*launch.serve, *launch.serve_env.items()) for launch in report.fleet}) < 2:
        screen.command(report.serve, report.serve_env)
        return
    for launch in report.fleet:
        screen.line("  ", (f"# {launch.gpu}", "dim"))
        screen.command(launch.serve, launch.serve_env)


def show_how_to_serve(screen: Screen, report: DeploymentReport, outcome: str) -> None:
    """End a report that passed with what it found, and the command."""
    show_suggestions(screen, report)
    lacking = _NO_TOKENIZER.format(flag=engine_for(report.deployment).command_line.tokenizer_flag)
    screen.verdict(True, f"{outcome} {lacking if report.needs_tokenizer else 'Serve it with:'}")
    show_commands(screen, report)


def show_agreement(screen: Screen, agreement: ServerAgreement, positions: int) -> None:
    """Print the server's distances from the checkpoint's weights, beside their limits."""
    measured = agreement.figures()
    screen.line()
    screen.line(
        ("Against the checkpoint's weights", "bold"),
        f": {counted(positions, 'position')}, top-1 agreement {agreement.top1_agreement:.0%}",
    )
    screen.table(
        ("distance", "nats", f"limit ({agreement.arithmetic})"),
        [(name, f"{found:.3f}", f"{limit:.3f}") for name, found, limit in measured],
        styles=["red" if found > limit else "" for _, found, limit in measured],
    )


def show_trial(screen: Screen, trial: TrialReport | None) -> None:
    """Print each module of a trial beside its limit, and each start of a search."""
    if trial is None:
        return
    if trial.modules:
        screen.line()
        screen.line(("The engine's modules against ours", "bold"), f": {describe_cut(trial)}")
        styles = ["" if module.ok else "red" for module in trial.modules]
        screen.table(MODULE_HEADINGS, map(module_row, trial.modules), names=3, styles=styles)
    if len(trial.kernels) > 1:
        screen.line()
        screen.line(("Search", "bold"))
        styles = ["green" if kernel.outcome == "right" else "" for kernel in trial.kernels]
        screen.table(KERNEL_HEADINGS, map(kernel_row, trial.kernels), names=3, styles=styles)
