"""The comparison with a reference, as a short table by layer that leads with the worst."""

from ckptfix.cli.output import Screen
from ckptfix.reports import Comparison, LayerComparison
from ckptfix.reports.comparison import figure_cells
from ckptfix.reports.words import counted

_LAYERS_SHOWN = 6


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
