"""ckptfix inspect"""

from ckptfix.cli.options import Json
from ckptfix.cli.output import Screen, emit
from ckptfix.operations.inspect import run_inspect
from ckptfix.options import InspectOptions
from ckptfix.reports import InspectReport
from ckptfix.reports.words import counted
from ckptfix.units import format_bytes, format_count

EXAMPLES = """\b
Examples:
  ckptfix inspect ./export
  ckptfix inspect org/model --json"""


def _size(report: InspectReport, key: str) -> str:
    size, original = report.sizes[key], report.original_sizes[key]
    if lengths := report.layer_sizes.get(key):
        return f"{key} {lengths[0]} to {size} by layer"
    return f"{key} {size}" if size == original else f"{key} {size} (padded from {original})"


def _facts(report: InspectReport) -> dict[str, str]:
    sizes = (_size(report, key) for key in report.sizes)
    model = f"{report.family} (inferred from its tensors)" if report.inferred else f"{report.family}"
    degrees = [", ".join(map(str, tp)) or "none" for tp in (report.tp, report.tp_with_ep)]
    scales = "with stored scales" if report.kv_scales else "with scales of 1"
    stored = f"{format_bytes(report.bytes)} in {counted(report.tensors, 'tensor')}"
    return {
        "Wrapper": report.wrapper or "",
        "Model": f"{model}, {counted(report.layers, 'layer')}, {counted(report.experts, 'expert')}",
        "Producer": report.producer or "not recorded",
        "Layout": f"{report.dialect}, gate and up {report.gate_up}" if report.gate_up else f"{report.dialect}",
        "KV cache": f"{report.kv_cache}, {scales}" if report.kv_cache else "",
        "Sizes": ", ".join(sizes),
        "Stored": f"{stored}, {format_count(report.parameters)} parameters",
        "TP degrees": f"{degrees[0]}; with EP: {degrees[1]}" if report.tp or report.tp_with_ep else "none known",
    }


def _show(screen: Screen, report: InspectReport) -> None:
    screen.fact("Checkpoint", report.checkpoint)
    if report.family:
        for name, text in _facts(report).items():
            screen.fact(name, text)
        screen.line()
        rows = (
            (m.kind, m.format, f"{m.matrices:,}", format_count(m.parameters), format_bytes(m.bytes))
            for m in report.modules
        )
        screen.table(("modules", "format", "count", "parameters", "size"), rows, names=2)
    screen.findings(report.findings)


def command(options: InspectOptions, as_json: Json) -> None:
    """Show a checkpoint's producer, formats and sizes."""
    emit(run_inspect(options), as_json, _show)
