"""A report as one self-contained HTML page. It has no script, and every name in it is escaped."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timezone
from importlib import resources
from pathlib import Path

from ckptfix import __version__
from ckptfix.findings import Finding
from ckptfix.remedies import shell_line
from ckptfix.reports import (
    Comparison,
    LayerComparison,
    ProbeReport,
    ServeReport,
    TrialReport,
    VerifyReport,
)
from ckptfix.reports.behaviour import (
    FORWARD_HEADINGS,
    ForwardSummary,
    ServerAgreement,
    best_value,
    describe_tokens,
    exclusions,
    forward_notes,
    forward_row,
)
from ckptfix.reports.charts import escaped, heat_map, range_chart, ranking_chart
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
    tally,
)

PagedReport = VerifyReport | ServeReport | ProbeReport | TrialReport
_NAMES_SHOWN = 4
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _names(names: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li><code>{escaped(name)}</code></li>" for name in names) + "</ul>"


def _finding(item: Finding) -> Iterator[str]:
    evidence = f" <small>{escaped(describe_evidence(item))}</small>" if item.evidence else ""
    yield f'<article class="{item.severity}"><h3><b>{item.severity}</b> {escaped(item.code)}{evidence}</h3>'
    yield f"<p>{escaped(item.message)}</p>{_names(item.where[:_NAMES_SHOWN])}"
    if rest := item.where[_NAMES_SHOWN:]:
        yield f"<details><summary>and {len(rest):,} more</summary>{_names(rest)}</details>"
    yield f"<p><strong>Fix.</strong> {escaped(item.fix)}</p>"
    if item.command and not item.how_to_fix.leads_into_command:
        yield f"<p><code>{escaped(shlex.join(item.command))}</code></p>"
    yield "</article>"


def _table(headings: Iterable[str], rows: Iterable[tuple[Iterable[object], bool]]) -> Iterator[str]:
    """Each row comes with whether it passed."""
    cells = "".join(f"<th>{text.capitalize()}</th>" for text in headings)
    yield f'<div class="scroll"><table class="figures"><tr>{cells}</tr>'
    for row, ok in rows:
        cells = "".join(f"<td>{escaped(cell)}</td>" for cell in row)
        yield f'<tr class="{"" if ok else "error"}">{cells}</tr>'
    yield "</table></div>"


def _layer_row(layer: LayerComparison) -> list[object]:
    return [layer.worst.name, *figure_cells(layer.worst), f"{layer.worst.limit:.3f}", layer.failed]


def _folded(title: str, content: Iterable[str], is_open: bool) -> Iterator[str]:
    yield f"<details{' open' * is_open}><summary><h2>{title}</h2></summary>{''.join(content)}</details>"


def _layer_table(comparison: Comparison) -> Iterator[str]:
    headings = ("matrix", "cosine", "norm ratio", "relative error", "worst rows", "limit", "failed")
    table = _table(headings, ((_layer_row(layer), layer.worst.ok) for layer in comparison.layers))
    title = f"Worst of {counted(comparison.matrices, 'matrix', 'matrices')}, by layer"
    yield from _folded(title, table, is_open=any(layer.failed for layer in comparison.layers))


def _definitions(facts: Mapping[str, str | None]) -> str:
    entries = (f"<dt>{escaped(name)}</dt><dd>{escaped(value)}</dd>" for name, value in facts.items() if value)
    return f"<dl>{''.join(entries)}</dl>"


def _forward(forward: ForwardSummary) -> Iterator[str]:
    yield f"<h2>Forward pass over {escaped(describe_tokens(forward))}</h2>{_definitions(forward_notes(forward))}"
    if forward.ranking:
        yield "<h2>Best to keep in bf16</h2><p>The KL that each group would recover, the most for each byte first."
        yield " <code>ckptfix convert --restore</code> takes these patterns.</p>"
        yield from ranking_chart(forward.ranking)
    if best := best_value(forward):
        yield f"<p>To quantize again without the first {len(best)}:</p>"
        yield _definitions({quantizer: json.dumps(patterns) for quantizer, patterns in exclusions(best).items()})
    for title, ranges in (("Input ranges", forward.input_ranges), ("KV cache ranges", forward.kv_ranges)):
        if ranges:
            yield f"<h2>{title}</h2><p>The largest value over what its scale allows, which is the line."
            yield " To its right values clip, and to its left they have room. The axis is logarithmic.</p>"
            yield from range_chart(ranges)
    if forward.layers:
        table = _table(FORWARD_HEADINGS, ((forward_row(layer), layer.ok) for layer in forward.layers))
        yield from _folded("Each part on the reference's hidden states", table, is_open=bool(forward.first_wrong))


def _agreement(agreement: ServerAgreement) -> Iterator[str]:
    yield "<h2>The server against the checkpoint's weights</h2>"
    rows = (([name, f"{found:.3f}", f"{limit:.3f}"], found <= limit) for name, found, limit in agreement.figures())
    yield from _table(("distance", "nats", f"limit ({agreement.arithmetic})"), rows)


def _trial(trial: TrialReport) -> Iterator[str]:
    if trial.modules:
        yield f"<h2>The engine's modules against ckptfix's own: {escaped(describe_cut(trial))}</h2>"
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
    if report.comparison:
        yield from _layer_table(report.comparison)


def _first_screen(report: PagedReport, command: list[str]) -> Iterator[str]:
    date = datetime.now(timezone.utc)
    yield f'<header class="{"ok" if report.ok else "error"}"><h1>{escaped(_heading(report))}</h1>'
    yield f'<p><time datetime="{date:%Y-%m-%dT%H:%MZ}">{date:%Y-%m-%d %H:%M} UTC</time>'
    yield f" <code>{escaped(shlex.join(command))}</code></p></header><main>"
    if isinstance(report, VerifyReport | ServeReport) and report.comparison and report.comparison.details:
        yield from heat_map(report.comparison)
    codes = dict.fromkeys(item.code for item in report.findings if item.severity != "info")
    forward = report.forward if isinstance(report, VerifyReport | ServeReport) else None
    kl = f"{forward.logits.kl:.3g} nats from the reference" if forward and forward.logits else None
    yield _definitions({"Found": ", ".join(codes), "KL": kl, **_facts(report)}) + "</main>"


def _body(report: PagedReport, command: list[str]) -> Iterator[str]:
    yield from _first_screen(report, command)
    yield "<h2>Findings</h2>"
    if not report.findings:
        yield "<p>None.</p>"
    for item in report.findings:
        yield from _finding(item)
    yield from _figures(report)
    if report.not_checked:
        yield "<h2>Not checked</h2><ul>" + "".join(f"<li>{escaped(text)}</li>" for text in report.not_checked) + "</ul>"
    yield f"<footer>ckptfix {__version__}</footer>"


def write_page(report: PagedReport, path: Path, command: list[str]) -> None:
    """Write the report of this command as one HTML page."""
    style = resources.files(__package__).joinpath("page.css").read_text()
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ckptfix: {escaped(report.checkpoint or '')}</title><style>{style}</style><body>"
    )
    path.write_text("\n".join([head, *_body(report, command), "</body></html>\n"]), encoding="utf-8")
