"""Print a report, as text or as JSON. Names from a checkpoint are never read as markup or as terminal codes."""

from __future__ import annotations

import json
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

from ckptfix.context import HOST, launched_rank
from ckptfix.findings import Finding
from ckptfix.remedies import shell_line
from ckptfix.reports import AnyReport, Report
from ckptfix.reports.words import describe_evidence, printable

if TYPE_CHECKING:
    from rich.console import Console

SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}
_WIDEST = 100
_FACT_COLUMN = 12
_NAMES_SHOWN = 4
_SCREENFUL = 24
_FIX = "  fix: "


def plain_console(stderr: bool = False) -> Console:
    """Return a console that reads no markup in what it prints."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class Screen:
    """Prints lines, paragraphs, tables and findings at the terminal's width."""

    def __init__(self, stderr: bool = False, verbose: bool = False) -> None:
        self.verbose = verbose
        self.lines_printed = 0
        self._console = plain_console(stderr)
        self.width = max(40, min(self._console.width, _WIDEST))

    def __enter__(self) -> Screen:
        """Hold the lines back and write them at once, so that a reader which stops early, as `head` does, gets all."""
        self._console.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._console.__exit__(*failure)

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Text, or pairs of text and style, never broken: it may be a name to search for or a command to paste."""
        from rich.text import Text

        encoding = self._console.encoding
        pairs = ((part, "") if isinstance(part, str) else part for part in parts)
        shown = (
            (printable(text).encode(encoding, "backslashreplace").decode(encoding), style) for text, style in pairs
        )
        self._console.print(Text.assemble(*shown), soft_wrap=True)
        self.lines_printed += 1

    def paragraph(self, text: str, lead: str = "", style: str = "") -> None:
        """Wrapped under its lead, between words only."""
        lines = textwrap.wrap(printable(text), self.width - len(lead), break_long_words=False, break_on_hyphens=False)
        for number, line in enumerate(lines):
            self.line((" " * len(lead) if number else lead, "dim"), (line, style))

    def fact(self, name: str, text: str | None) -> None:
        """One entry of a report's summary, unless there is nothing to say."""
        self.paragraph(text or "", f"{name}  ".ljust(_FACT_COLUMN))

    def heading(self, title: str, rest: str = "") -> None:
        self.line()
        self.line((title, "bold"), rest)

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1, styles: Sequence[str] = ()
    ) -> None:
        """The first `names` columns are aligned left, and the figures after them right."""
        cells = [list(headings), *([printable(cell) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row, style in zip(cells, ["dim", *styles, *[""] * len(cells)], strict=False):
            aligned = (cell.ljust(widths[i]) if i < names else cell.rjust(widths[i]) for i, cell in enumerate(row))
            self.line("  ", ("  ".join(aligned).rstrip(), style))

    def findings(self, findings: Iterable[Finding]) -> None:
        for item in findings:
            self.line()
            evidence = f"  ({describe_evidence(item)})" if item.evidence else ""
            self.line((item.severity, SEVERITY_STYLES[item.severity]), " ", (item.code, "bold"), (evidence, "dim"))
            self.paragraph(item.message, "  ")
            is_whole = len(item.where) <= _NAMES_SHOWN + 1 or item.code == "files-left-out"
            shown = item.where if is_whole else item.where[:_NAMES_SHOWN]
            more = [f"and {len(item.where) - len(shown):,} more"] if len(shown) < len(item.where) else []
            self.paragraph(", ".join([*(name[:300] for name in shown), *more]), "  in:  ")
            self._remedy(item)

    def _remedy(self, item: Finding) -> None:
        """Print a command on one line, so that it can be pasted, and each of a list of choices on its own."""
        remedy = item.how_to_fix
        indent = " " * len(_FIX)
        command = shlex.join(item.command or remedy.arguments())
        fits = len(_FIX) + len(item.fix) <= self.width
        if remedy.choices:
            self.paragraph(remedy.prose, _FIX)
            for choice in remedy.choices:
                self.line(indent, choice)
        elif remedy.leads_into_command and not fits:
            self.paragraph(remedy.prose, _FIX)
            self.line(indent, command)
        else:
            self.paragraph(item.fix, _FIX)
            if item.command and not remedy.leads_into_command:
                self.line(indent, command)

    def not_checked(self, report: Report) -> None:
        if report.not_checked:
            self.heading("Not checked")
        for text in report.not_checked:
            self.paragraph(text, "  - ")

    def verdict(self, ok: bool, text: str) -> None:
        self.paragraph(text, style="bold green" if ok else "bold red")

    def command(self, arguments: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self.line("  ", (shell_line(arguments, env), "bold"))


def show_report(
    screen: Screen,
    report: AnyReport,
    verdict: Callable[[Screen, AnyReport], None],
    details: Callable[[Screen, AnyReport], None],
) -> None:
    """Lead with the verdict and the next command. A long failure ends with them too, as its top scrolls away."""
    verdict(screen, report)
    screen.line()
    details(screen, report)
    if not report.ok and screen.lines_printed > _SCREENFUL:
        screen.line()
        verdict(screen, report)


def print_json(report: Report) -> None:
    """Print the report as one line of strict JSON."""
    sys.stdout.write(json.dumps(report.to_dict(), allow_nan=False) + "\n")
    sys.stdout.flush()


def emit(report: AnyReport, as_json: bool, show: Callable[[Screen, AnyReport], None], verbose: bool = False) -> None:
    """Print the report and exit with its code. Under torchrun, rank 0 speaks for the job."""
    HOST.get().progress.finish()
    if not launched_rank():
        if as_json:
            print_json(report)
        else:
            with Screen(verbose=verbose) as screen:
                show(screen, report)
    raise typer.Exit(0 if report.ok else 1)


def emit_failure(findings: tuple[Finding, ...], as_json: bool) -> None:
    """Print the findings of a command that could not finish."""
    if launched_rank():
        return
    if as_json:
        print_json(Report(ok=False, findings=findings))
    else:
        Screen(stderr=True).findings(findings)
