"""The parts that several commands print: the comparison, the forward pass, the probe, the memory and the command."""

import json

from ckptfix.cli.output import Screen
from ckptfix.engines.registry import engine_for
from ckptfix.findings import errors
from ckptfix.reports import Comparison, DeploymentReport, LayerComparison, Report, TrialReport
from ckptfix.reports.behaviour import (
    FORWARD_HEADINGS,
    RANKING_HEADINGS,
    ForwardSummary,
    RankedGroup,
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
_GROUPS_SHOWN = 3
_USUAL_NOTES = ("Perplexity", "KL", "First wrong")
_NO_TOKENIZER = "It has no tokenizer, so the server starts only once you add {flag}, with the original model, to:"


def _row(layer: LayerComparison) -> list[str]:
    item = layer.worst
    number = item.layer.rpartition(".")[2]
    name = item.name.removeprefix(f"{item.layer}.")
    name = name.removeprefix("mlp.").removeprefix("mixer.")
    place = f"mtp.{number}" if item.layer.startswith("mtp.") else number or "-"
    return [place, name, *figure_cells(item), str(layer.failed)]


def show_gpus(screen: Screen, report: DeploymentReport) -> None:
    """Print the engine's verdict and the memory: on two lines for one GPU, or in an entry for each of several."""
    for launch in report.fleet:
        verdict = describe_launch(launch) + (f"; MoE kernel {launch.kernel}" if launch.kernel else "")
        if len(report.fleet) > 1:
            screen.fact(launch.gpu, f"{verdict}; {describe_memory(launch.memory)}" if launch.memory else verdict)
        elif report.deployment.has_engine:
            screen.fact("Engine", verdict)
    if len(report.fleet) == 1 and report.memory:
        screen.fact("Memory", describe_memory(report.memory))


def show_figures(screen: Screen, comparison: Comparison | None, forward: ForwardSummary | None) -> None:
    """Sum up the comparison with the reference, and the forward pass."""
    if comparison:
        compared = counted(comparison.matrices, "matrix", "matrices")
        failed = sum(layer.failed for layer in comparison.layers)
        outcome = f"{failed:,} failed" if failed else f"least cosine {comparison.min_cosine:.5f}"
        screen.fact("Weights", f"{compared} and {counted(comparison.other_tensors, 'other tensor')}; {outcome}")
    if forward:
        screen.fact("Ran", f"{describe_tokens(forward)}, on {forward.device}")
        for name, text in forward_notes(forward).items():
            if screen.verbose or name in _USUAL_NOTES or (name == "Counted" and forward.quantized and forward.logits):
                screen.fact(name, text)


def show_suggestions(screen: Screen, report: DeploymentReport) -> None:
    """Print what the server needs beside its command, and the flags that one for chat and tools would add."""
    if report.ok and report.needs_plugin:
        screen.fact("Plugin", "install ckptfix beside vLLM, or convert with --no-plugin")
    if report.ok and report.serve and report.suggested_flags:
        screen.fact("Tool calls", f"add {' '.join(report.suggested_flags)}")


def _show_weights(screen: Screen, comparison: Comparison) -> None:
    shown = comparison.layers if screen.verbose else comparison.layers[:_LAYERS_SHOWN]
    hidden = comparison.layers[len(shown) :]
    screen.heading("Weights against the reference", ", the worst layer first")
    headings = ("layer", "worst matrix", "cosine", "norm", "error", "worst rows", "failed")
    screen.table(headings, map(_row, shown), names=2, styles=["red" if layer.failed else "" for layer in shown])
    if hidden:
        failing = sum(layer.failed > 0 for layer in hidden)
        screen.line((f"  and {counted(len(hidden), 'more layer')}, {failing or 'none'} with failures", "dim"))


def _show_outputs(screen: Screen, forward: ForwardSummary) -> None:
    wrong = [layer for layer in forward.layers if not layer.ok]
    if shown := forward.layers if screen.verbose else wrong[:_LAYERS_SHOWN]:
        screen.heading("Outputs against the reference", f": {len(wrong)} of {len(forward.layers)} parts are wrong")
        styles = ["" if layer.ok else "red" for layer in shown]
        screen.table(FORWARD_HEADINGS, map(forward_row, shown), names=2, styles=styles)


def _show_ranking(screen: Screen, best: list[RankedGroup]) -> None:
    screen.heading("Best to keep in bf16", ", with ckptfix convert --restore PATTERN")
    screen.table(RANKING_HEADINGS, map(ranking_row, best if screen.verbose else best[:_GROUPS_SHOWN]))
    if not screen.verbose:
        screen.line(("  --verbose adds the patterns for ModelOpt and llm-compressor.", "dim"))
        return
    for quantizer, patterns in exclusions(best).items():
        screen.line((f"  {quantizer}:", "dim"))
        screen.paragraph(json.dumps(patterns), "    ")


def show_layers(screen: Screen, comparison: Comparison | None, forward: ForwardSummary | None) -> None:
    """Print the layers that fail, or with --verbose all of them, and the ranking."""
    if comparison and (screen.verbose or any(layer.failed for layer in comparison.layers)):
        _show_weights(screen, comparison)
    if forward:
        _show_outputs(screen, forward)
    if forward and not forward.first_wrong and (best := best_value(forward)):
        _show_ranking(screen, best)


def show_commands(screen: Screen, report: DeploymentReport) -> None:
    """Print the serve command, or each GPU's where they differ."""
    if len({(*launch.serve, *launch.serve_env.items()) for launch in report.fleet}) < 2:
        screen.command(report.serve, report.serve_env)
        return
    for launch in report.fleet:
        screen.line("  ", (f"# {launch.gpu}", "dim"))
        screen.command(launch.serve, launch.serve_env)


def show_how_to_serve(screen: Screen, report: DeploymentReport, outcome: str) -> None:
    """Print the verdict of a report that passed, and the command."""
    lacking = _NO_TOKENIZER.format(flag=engine_for(report.deployment).command_line.tokenizer_flag)
    screen.verdict(True, f"{outcome} {lacking if report.needs_tokenizer else 'Serve it with:'}")
    show_commands(screen, report)


def show_first_fix(screen: Screen, report: Report) -> None:
    """Follow a failure's verdict with its first error's code, and with the command or the advice for that."""
    if not (faults := errors(report.findings)):
        return
    first = faults[0]
    remedy = first.how_to_fix
    if not first.command:
        screen.paragraph(f"Fix for {first.code}: {first.fix}")
        return
    advice = "" if remedy.choices else remedy.prose.removesuffix("Run:")
    screen.paragraph(f"Fix for {first.code}: {advice}")
    screen.command(first.command)


def show_agreement(screen: Screen, agreement: ServerAgreement, positions: int) -> None:
    """Print the server's distances from the checkpoint's weights, beside their limits."""
    measured = agreement.figures()
    compared = f": {counted(positions, 'position')}, top-1 agreement {agreement.top1_agreement:.0%}"
    screen.heading("Against the checkpoint's weights", compared)
    screen.table(
        ("distance", "nats", f"limit ({agreement.arithmetic})"),
        [(name, f"{found:.3f}", f"{limit:.3f}") for name, found, limit in measured],
        styles=["red" if found > limit else "" for _, found, limit in measured],
    )


def show_trial(screen: Screen, trial: TrialReport) -> None:
    """Print each module of a trial beside its limit, and each start of a search."""
    if trial.modules:
        screen.heading("The engine's modules against ckptfix's own", f": {describe_cut(trial)}")
        styles = ["" if module.ok else "red" for module in trial.modules]
        screen.table(MODULE_HEADINGS, map(module_row, trial.modules), names=3, styles=styles)
    if len(trial.kernels) > 1:
        screen.heading("Search")
        styles = ["green" if kernel.outcome == "right" else "" for kernel in trial.kernels]
        screen.table(KERNEL_HEADINGS, map(kernel_row, trial.kernels), names=3, styles=styles)
