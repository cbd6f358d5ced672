"""A verify report as one self-contained HTML page. It has no script, and every name in it is escaped."""

import html
import shlex
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

from ckptfix import __version__
from ckptfix.findings import Finding
from ckptfix.reports import Comparison, MatrixComparison, VerifyReport
from ckptfix.reports.behaviour import FORWARD_HEADINGS, ForwardSummary, forward_notes, forward_row
from ckptfix.reports.words import EVIDENCE, counted, describe_deployment, describe_verdict, printable

_SHADES = 8
_NAMES_SHOWN = 4
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _names(names: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li><code>{_text(name)}</code></li>" for name in names) + "</ul>"


def _finding(item: Finding) -> Iterator[str]:
    evidence = f" <small>{_text(EVIDENCE.get(item.evidence, item.evidence))}</small>" if item.evidence else ""
    yield f'<article class="{item.severity}"><h3><b>{item.severity}</b> {_text(item.code)}{evidence}</h3>'
    yield f"<p>{_text(item.message)}</p>{_names(item.where[:_NAMES_SHOWN])}"
    if rest := item.where[_NAMES_SHOWN:]:
        yield f"<details><summary>and {len(rest):,} more</summary>{_names(rest)}</details>"
    yield f"<p><strong>Fix.</strong> {_text(item.fix)}</p></article>"


def _cell(items: list[MatrixComparison], least: float, most: float) -> str:
    if not items:
        return "<td></td>"
    worst = max(items, key=lambda item: (not item.ok, item.relative_error))
    shade = round((_SHADES - 1) * (worst.relative_error - least) / (most - least)) if most > least else 0
    title = _text(f"{worst.name}: error {worst.relative_error:.4g}, cosine {worst.cosine:.5f}")
    return f'<td class="s{shade}" title="{title}"></td>' if worst.ok else f'<td class="failed" title="{title}">!</td>'


def _heat_map(comparison: Comparison) -> Iterator[str]:
    cells: dict[str, dict[int | None, list[MatrixComparison]]] = {}
    for item in comparison.details:
        cells.setdefault(item.layer or item.name, {}).setdefault(item.expert, []).append(item)
    experts = 1 + max((item.expert for item in comparison.details if item.expert is not None), default=-1)
    worst = [
        max(item.relative_error for item in cell)
        for row in cells.values()
        for cell in row.values()
        if all(i.ok for i in cell)
    ]
    least, most = min(worst, default=0.0), max(worst, default=0.0)
    legend = "".join(f'<i class="s{shade}"></i>' for shade in range(_SHADES))
    yield "<h2>Relative error by layer and expert</h2>"
    yield f'<p class="legend">{least:.4f} {legend} {most:.4f} <i class="failed">!</i> failed.'
    yield " Each cell is its worst matrix; point at it for the figures.</p>"
    yield '<div class="scroll"><table class="heat"><tr><th></th><th>other</th>'
    yield (
        "".join(f"<th>{expert if experts <= 32 or expert % 8 == 0 else ''}</th>" for expert in range(experts)) + "</tr>"
    )
    for layer, row in cells.items():
        shown = "".join(_cell(row.get(expert, []), least, most) for expert in (None, *range(experts)))
        yield f"<tr><th>{_text(layer)}</th>{shown}</tr>"
    yield "</table></div>"


def _layer_table(comparison: Comparison) -> Iterator[str]:
    yield f"<h2>Worst of {counted(comparison.matrices, 'matrix', 'matrices')}, by layer</h2>"
    headings = ("Matrix", "Cosine", "Norm ratio", "Relative error", "Limit", "Worst rows", "Failed")
    yield '<div class="scroll"><table class="figures"><tr>' + "".join(f"<th>{text}</th>" for text in headings) + "</tr>"
    for layer in comparison.layers:
        item = layer.worst
        figures = (f"{item.cosine:.5f}", f"{item.norm_ratio:.4g}", f"{item.relative_error:.4g}", f"{item.limit:.3f}")
        rows = ", ".join(str(row) for row, _ in item.worst_rows)
        cells = "".join(f"<td>{_text(cell)}</td>" for cell in (item.name, *figures, rows, layer.failed))
        yield f'<tr class="{"" if item.ok else "error"}">{cells}</tr>'
    yield "</table></div>"


def _forward(forward: ForwardSummary) -> Iterator[str]:
    yield f"<h2>Forward pass over {counted(forward.tokens, 'token')}</h2>"
    yield from (f"<p>{name}: {_text(text)}</p>" for name, text in forward_notes(forward).items())
    if forward.layers:
        headings = "".join(f"<th>{text.capitalize()}</th>" for text in FORWARD_HEADINGS)
        yield f'<div class="scroll"><table class="figures"><tr>{headings}</tr>'
        for layer in forward.layers:
            cells = "".join(f"<td>{_text(cell)}</td>" for cell in forward_row(layer))
            yield f'<tr class="{"" if layer.ok else "error"}">{cells}</tr>'
        yield "</table></div>"


def _body(report: VerifyReport) -> Iterator[str]:
    yield f'<header class="{"ok" if report.ok else "error"}"><h1>{_text(describe_verdict(report))}</h1><dl>'
    facts = {
        "Checkpoint": report.checkpoint,
        "Deployment": describe_deployment(report.deployment),
        "MoE kernel": report.kernel,
        "Serve": report.ok and report.deployment.vllm and shlex.join(report.serve),
    }
    yield from (f"<dt>{name}</dt><dd>{_text(value)}</dd>" for name, value in facts.items() if value)
    yield "</dl></header><h2>Findings</h2>" + "<p>None.</p>" * (not report.findings)
    for item in report.findings:
        yield from _finding(item)
    if report.comparison:
        yield from _heat_map(report.comparison)
        yield from _layer_table(report.comparison)
    if report.forward:
        yield from _forward(report.forward)
    if report.not_checked:
        yield "<h2>Not checked</h2><ul>" + "".join(f"<li>{_text(text)}</li>" for text in report.not_checked) + "</ul>"
    yield f"<footer>ckptfix {__version__}</footer>"


def write_page(report: VerifyReport, path: Path) -> None:
    style = resources.files(__package__).joinpath("page.css").read_text()
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ckptfix: {_text(report.checkpoint)}</title><style>{style}</style><body>"
    )
    path.write_text("\n".join([head, *_body(report), "</body></html>\n"]), encoding="utf-8")
