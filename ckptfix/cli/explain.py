"""ckptfix explain"""

import textwrap
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated

import typer

from ckptfix.cli.options import Json, offering
from ckptfix.cli.output import SEVERITY_STYLES, Screen, emit
from ckptfix.codes import CODES, GROUPS, Code, Severity
from ckptfix.codes.entry import REPAIRS
from ckptfix.engines.registry import RULES, is_retired
from ckptfix.engines.rules import RuleDescription
from ckptfix.findings import usage_error
from ckptfix.reports import Report

EXAMPLES = """\b
Examples:
  ckptfix explain
  ckptfix explain scale-not-finite
  ckptfix explain vllm-triton-drops-biases"""
_NAMES = (*CODES, *RULES)


@dataclass(frozen=True)
class _CodeDescription:
    name: str
    severity: Severity
    summary: str
    effect: str
    fix: str
    repair: str

    @classmethod
    def of(cls, code: Code) -> "_CodeDescription":
        return cls(code.name, code.severity, code.summary, code.effect, code.fix, code.repair)


@dataclass(frozen=True, kw_only=True)
class _Explanation(Report):
    codes: tuple[_CodeDescription, ...]
    rules: tuple[RuleDescription, ...]


def _show_list(screen: Screen, report: _Explanation) -> None:
    column = max(map(len, CODES)) + 2
    for title, codes in GROUPS.items():
        screen.line((title, "bold"))
        for code in codes:
            summary = textwrap.shorten(code.summary, screen.width - column - 2, placeholder="...")
            screen.line("  ", (code.name.ljust(column), SEVERITY_STYLES[code.severity]), summary)
        screen.line()
    screen.line("For one of them and its engine rules, run: ckptfix explain CODE")


def _show_code(screen: Screen, report: _Explanation) -> None:
    (code,) = report.codes
    screen.line((code.name, "bold"), " (usually ", (code.severity, SEVERITY_STYLES[code.severity]), ")")
    rules = ", ".join(rule.name for rule in report.rules)
    texts = {"What": code.summary, "Effect": code.effect, "Fix": code.fix, "convert": REPAIRS[code.repair]}
    for lead, text in (texts | {"Rules": rules}).items():
        screen.paragraph(text, f"  {lead:9}")


def _show_rule(screen: Screen, report: _Explanation) -> None:
    (code,), (rule,) = report.codes, report.rules
    screen.line((rule.name, "bold"), " (", (rule.severity, SEVERITY_STYLES[rule.severity]), f" {rule.code})")
    texts = {"What": rule.summary, "Effect": code.effect, "Where": rule.releases, "Evidence": rule.evidence}
    for lead, text in (texts | {"Fix": rule.fix}).items():
        screen.paragraph(text, f"  {lead:9}")


def command(
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="[CODE]",
            help="A finding code, or an engine rule. Default: list the codes.",
            autocompletion=offering(_NAMES),
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Explain a code from a report, or list all the codes."""
    if code is None:
        codes = list(CODES.values())
        rules = list(RULES.values())
        show = _show_list
    elif code in CODES:
        codes = [CODES[code]]
        rules = [rule for rule in RULES.values() if rule.code == code]
        show = _show_code
    elif code in RULES:
        codes = [CODES[RULES[code].code]]
        rules = [RULES[code]]
        show = _show_rule
    elif is_retired(code) and not get_close_matches(code, RULES, cutoff=0.95):
        raise usage_error(
            code, CODES["rule-retired"].summary, "Run ckptfix verify again, and explain the rule that it names."
        )
    else:
        near = get_close_matches(code, _NAMES, n=1)
        raise usage_error(code, "There is no such finding code.", f"Run: ckptfix explain {' '.join(near)}".strip())
    emit(_Explanation(ok=True, codes=tuple(map(_CodeDescription.of, codes)), rules=tuple(rules)), as_json, show)
