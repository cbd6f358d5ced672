"""ckptfix explain"""

import textwrap
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated

import typer

from ckptfix.cli import options
from ckptfix.cli.output import SEVERITY_STYLES, Screen, emit
from ckptfix.codes import CODES, GROUPS, Code
from ckptfix.codes.entry import REPAIRS
from ckptfix.findings import usage_error
from ckptfix.reports import Report

EXAMPLES = """\b
Examples:
  ckptfix explain
  ckptfix explain scale-not-finite"""


@dataclass(frozen=True, kw_only=True)
class _Explanation(Report):
    codes: tuple[Code, ...]


def _show_list(screen: Screen, report: _Explanation) -> None:
    column = max(map(len, CODES)) + 2
    for title, codes in GROUPS.items():
        screen.line((title, "bold"))
        for code in codes:
            summary = textwrap.shorten(code.summary, screen.width - column - 2, placeholder="...")
            screen.line("  ", (code.name.ljust(column), SEVERITY_STYLES[code.severity]), summary)
        screen.line()
    screen.line("For one of them, run: ckptfix explain CODE")


def _show_one(screen: Screen, report: _Explanation) -> None:
    (code,) = report.codes
    screen.line((code.name, "bold"), " (usually ", (code.severity, SEVERITY_STYLES[code.severity]), ")")
    for lead, text in (
        ("What", code.summary),
        ("Effect", code.effect),
        ("Fix", code.fix),
        ("convert", REPAIRS[code.repair]),
    ):
        screen.paragraph(text, f"  {lead:9}")


def command(
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="[CODE]", help="A finding code. Default: list them all.", autocompletion=options.offering(CODES)
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Explain a finding code, or list them all."""
    if code is not None and code not in CODES:
        near = get_close_matches(code, CODES, n=1)
        raise usage_error(code, "There is no such finding code.", f"Run: ckptfix explain {' '.join(near)}".strip())
    chosen = (CODES[code],) if code else tuple(CODES.values())
    emit(_Explanation(ok=True, codes=chosen), as_json, _show_one if code else _show_list)
