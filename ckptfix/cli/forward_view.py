"""The forward pass: a row for each part of each layer, the modules that cost most, and the whole model's figures."""

from ckptfix.cli.output import Screen
from ckptfix.reports.behaviour import (
    FORWARD_HEADINGS,
    RANKING_HEADINGS,
    ForwardSummary,
    describe_tokens,
    forward_notes,
    forward_row,
    ranking_row,
)

_MODULES_SHOWN = 5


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
    if costly := [module for module in forward.ranking[:_MODULES_SHOWN] if module.error]:
        screen.line()
        screen.line(("Modules that add most error", "bold"), ": the first to keep in higher precision")
        screen.table(RANKING_HEADINGS, map(ranking_row, costly), names=2)
