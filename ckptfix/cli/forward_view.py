"""The forward pass, as a table with a row for each part of each layer."""

from ckptfix.cli.output import Screen
from ckptfix.reports.behaviour import FORWARD_HEADINGS, ForwardSummary, forward_notes, forward_row
from ckptfix.reports.words import counted


def show_forward(screen: Screen, forward: ForwardSummary | None) -> None:
    if forward is None:
        return
    screen.line()
    screen.line(
        ("Forward pass", "bold"), f": {counted(forward.tokens, 'token')} ({forward.prompts}), on {forward.device}"
    )
    if forward.layers:
        styles = ["" if layer.ok else "red" for layer in forward.layers]
        screen.table(FORWARD_HEADINGS, map(forward_row, forward.layers), names=2, styles=styles)
    for name, text in forward_notes(forward).items():
        screen.paragraph(text, f"  {name:13}")
