"""A report as one self-contained HTML page. It has no script, and every name in it is escaped."""

import html
import shlex
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

from ckptfix import __version__
from ckptfix.findings import Finding
from ckptfix.remedies import shell_line
from ckptfix.reports import (
    Comparison,
    LayerComparison,
    MatrixComparison,
    ProbeReport,
    ServeReport,
    TrialReport,
    VerifyReport,
)
from ckptfix.reports.behaviour import (
    FORWARD_HEADINGS,
    RANKING_HEADINGS,
    ForwardSummary,
    ServerAgreement,
    describe_tokens,
    forward_notes,
    forward_row,
    ranking_row,
)
from ckptfix.reports.trial import KERNEL_HEADINGS, MODULE_HEADINGS, kernel_row, module_row
from ckptfix.reports.words import (
    counted,
    describe_cut,
    describe_deployment,
    describe_evidence,
    describe_memory,
    describe_trial,
    describe_verdict,
    figure_cells,
    printable,
    tally,
)

PagedReport = VerifyReport | ServeReport | ProbeReport | TrialReport
_SHADES = 8
_NAMES_SHOWN = 4
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _names(names: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li><code>{_text(name)}</code></li>" for name in names) + "</ul>"


def _finding(item: Finding) -> Iterator[str]:
    evidence = f" <small>{_text(describe_evidence(item))}</small>" if item.evidence else ""
    yield f'<article class="{item.severity}"><h3><b>{item.severity}</b> {_text(item.code)}{evidence}</h3>'
    yield f"<p>{_text(item.message)}</p>{_names(item.where[:_NAMES_SHOWN])}"
    if rest := item.where[_NAMES_SHOWN:]:
        yield f"<details><summary>and {len(rest):,} more</summary>{_names(rest)}</details>"
    yield f"<p><strong>Fix.</strong> {_text(item.fix)}</p>"
    if item.command and not item.how_to_fix.leads_into_command:
        yield f"<p><code>{_text(shlex.join(item.command))}</code></p>"
    yield "</article>"


def _cell(items: list[MatrixComparison]) -> str:
    if not items:
        return "<td></td>"
    worst = max(items, key=lambda item: (not item.ok, item.relative_error / item.limit))
    shade = min(int(_SHADES * worst.relative_error / worst.limit), _SHADES - 1)
    cosine, _, error, _ = figure_cells(worst)
    title = _text(f"{worst.name}: error {error}, limit {worst.limit:.3g}, cosine {cosine}")
    return f'<td class="s{shade}" title="{title}"></td>' if worst.ok else f'<td class="failed" title="{title}">!</td>'


def _heat_map(comparison: Comparison) -> Iterator[str]:
    """Shaded from no error to the limit. A scale that fitted the errors found would make noise look like a hot spot."""
    cells: dict[str, dict[int | None, list[MatrixComparison]]] = {}
    for item in comparison.details:
        cells.setdefault(item.layer or item.name, {}).setdefault(item.expert, []).append(item)
    experts = 1 + max((item.expert for item in comparison.details if item.expert is not None), default=-1)
    legend = "".join(f'<i class="s{shade}"></i>' for shade in range(_SHADES))
    yield "<h2>Relative error by layer and expert</h2>"
    yield f'<p class="legend">0 {legend} the limit for its format; <i class="failed">!</i> failed.'
    yield " Each cell is its worst matrix; point at it for the figures.</p>"
    yield '<div class="scroll"><table class="heat"><tr><th></th><th>other</th>'
    numbers = (expert if experts <= 32 or expert % 8 == 0 else "" for expert in range(experts))
    yield "".join(f"<th>{number}</th>" for number in numbers) + "</tr>"
    for layer, row in cells.items():
        shown = "".join(_cell(row.get(expert, [])) for expert in (None, *range(experts)))
        yield f"<tr><th>{_text(layer)}</th>{shown}</tr>"
    yield "</table></div>"


def _table(headings: Iterable[str], rows: Iterable[tuple[Iterable[object], bool]]) -> Iterator[str]:
    """Each row comes with whether it passed."""
    cells = "".join(f"<th>{text.capitalize()}</th>" for text in headings)
    yield f'<div class="scroll"><table class="figures"><tr>{cells}</tr>'
    for row, ok in rows:
        cells = "".join(f"<td>{_text(cell)}</td>" for cell in row)
        yield f'<tr class="{"" if ok else "error"}">{cells}</tr>'
    yield "</table></div>"


def _layer_row(layer: LayerComparison) -> list[object]:
    return [layer.worst.name, *figure_cells(layer.worst), f"{layer.worst.limit:.3f}", layer.failed]


def _layer_table(comparison: Comparison) -> Iterator[str]:
    yield f"<h2>Worst of {counted(comparison.matrices, 'matrix', 'matrices')}, by layer</h2>"
    headings = ("matrix", "cosine", "norm ratio", "relative error", "worst rows", "limit", "failed")
    yield from _table(headings, ((_layer_row(layer), layer.worst.ok) for layer in comparison.layers))


def _forward(forward: ForwardSummary) -> Iterator[str]:
    yield f"<h2>Forward pass over {_text(describe_tokens(forward))}</h2>"
    yield from (f"<p>{name}: {_text(text)}</p>" for name, text in forward_notes(forward).items())
    if forward.ranking:
        yield "<h2>Modules by the error that they add</h2><p>The first are those to keep in higher precision.</p>"
        yield from _table(RANKING_HEADINGS, ((ranking_row(module), True) for module in forward.ranking))
    if forward.layers:
        yield "<h2>Each part on the reference's hidden states</h2>"
        yield from _table(FORWARD_HEADINGS, ((forward_row(layer), layer.ok) for layer in forward.layers))


def _agreement(agreement: ServerAgreement) -> Iterator[str]:
    yield "<h2>The server against the checkpoint's weights</h2>"
    rows = (([name, f"{found:.3f}", f"{limit:.3f}"], found <= limit) for name, found, limit in agreement.figures())
    yield from _table(("distance", "nats", f"limit ({agreement.arithmetic})"), rows)


def _trial(trial: TrialReport) -> Iterator[str]:
    if trial.modules:
        yield f"<h2>The engine's modules against ours: {_text(describe_cut(trial))}</h2>"
        yield from _table(MODULE_HEADINGS, ((module_row(module), module.ok) for module in trial.modules))
    if len(trial.kernels) > 1:
        yield "<h2>Search</h2>"
        yield from _table(
            KERNEL_HEADINGS, ((kernel_row(kernel), kernel.outcome != "wrong") for kernel in trial.kernels)
        )


def _facts(report: PagedReport) -> dict[str, str | None]:
    if isinstance(report, ProbeReport):
        return {"Checkpoint": report.checkpoint, "Server": report.url, "Model": report.model, "Saved": report.saved}
    facts: dict[str, str | None] = {"Checkpoint": report.checkpoint}
    facts["Deployment"] = describe_deployment(report.deployment)
    if isinstance(report, TrialReport):
        return facts | {
            "Serve": shell_line(report.serve, report.serve_env),
            "Log": report.log,
            "Reproducer": report.reproducer,
        }
    facts["Memory"] = describe_memory(report.memory) if report.memory else None
    if isinstance(report, ServeReport):
        return {"Source": report.source, **facts, "Command": shell_line(report.serve, report.serve_env)}
    facts["Reference"] = report.reference
    facts["MoE kernel"] = report.kernel
    facts["Remedy"] = shell_line(report.remedy.command, report.remedy.env) if report.remedy else None
    if report.ok and report.deployment.has_engine and report.serve:
        for launch in report.fleet:
            name = "Serve" if len(report.fleet) == 1 else f"Serve on {launch.gpu}"
            facts[name] = shell_line(launch.serve, launch.serve_env)
    return facts


def _heading(report: PagedReport) -> str:
    if isinstance(report, VerifyReport):
        return describe_verdict(report)
    if isinstance(report, TrialReport):
        return describe_trial(report)
    return f"{'OK' if report.ok else 'FAILED'}: {tally(report) or 'no error found'}."


def _figures(report: PagedReport) -> Iterator[str]:
    probe = report.probe if isinstance(report, ServeReport) else report
    if isinstance(probe, ProbeReport) and probe.agreement:
        yield from _agreement(probe.agreement)
    trial = report.trial if isinstance(report, ServeReport) else report
    if isinstance(trial, TrialReport):
        yield from _trial(trial)
    if isinstance(report, ProbeReport | TrialReport):
        return
    if report.forward:
        yield from _forward(report.forward)
    if report.comparison and report.comparison.details:
        yield from _heat_map(report.comparison)
    if report.comparison:
        yield from _layer_table(report.comparison)


def _body(report: PagedReport) -> Iterator[str]:
    yield f'<header class="{"ok" if report.ok else "error"}"><h1>{_text(_heading(report))}</h1><dl>'
    facts = _facts(report)
    yield from (f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in facts.items() if value)
    yield "</dl></header><h2>Findings</h2>"
    if not report.findings:
        yield "<p>None.</p>"
    for item in report.findings:
        yield from _finding(item)
    yield from _figures(report)
    if report.not_checked:
        yield "<h2>Not checked</h2><ul>" + "".join(f"<li>{_text(text)}</li>" for text in report.not_checked) + "</ul>"
    yield f"<footer>ckptfix {__version__}</footer>"


def write_page(report: PagedReport, path: Path) -> None:
    """Write the report as one HTML page."""
    style = resources.files(__package__).joinpath("page.css").read_text()
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ckptfix: {_text(report.checkpoint or '')}</title><style>{style}</style><body>"
    )
    path.write_text("\n".join([head, *_body(report), "</body></html>\n"]), encoding="utf-8")
