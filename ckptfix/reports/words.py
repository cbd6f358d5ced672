"""Wording that the terminal and the HTML page share."""

from collections import Counter

from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Finding
from ckptfix.reports import Report, VerifyReport

_EVIDENCE = {"measured": "measured on a GPU", "source": "read in vLLM's source", "reported": "reported by others"}
_ORIGINS = {
    "assumed": "assumed",
    "detected": "detected",
    "recorded": "as converted",
    "environment": "from the environment",
}


def printable(text: str) -> str:
    """Spell out control characters, escape codes and direction overrides, so that text stays text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Put a count before its noun, such as `2 files`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def describe_evidence(item: Finding) -> str:
    """Name the rule behind a claim about the engine, and how it is known."""
    evidence = _EVIDENCE.get(item.evidence or "", item.evidence)
    return ", ".join(filter(None, (item.rule, evidence)))


def describe_deployment(deployment: Deployment) -> str:
    """List the settings, each with where it came from."""
    if not deployment.has_engine:
        return "none; the files alone are judged"
    by_origin: dict[str, list[str]] = {}
    for name, text in deployment.describe_settings().items():
        by_origin.setdefault(_ORIGINS.get(deployment.origins.get(name, ""), ""), []).append(text)
    groups = ((", ".join(texts), origin) for origin, texts in by_origin.items())
    return "; ".join(f"{text} ({origin})" if origin else text for text, origin in groups)


def tally(report: Report) -> str:
    """Count the report's errors and warnings in words."""
    counts = Counter(item.severity for item in report.findings)
    return ", ".join(counted(counts[severity], severity) for severity in ("error", "warning") if counts[severity])


def describe_verdict(report: VerifyReport) -> str:
    """Return the last line of `verify`."""
    found = tally(report)
    if any(item.severity == "error" for item in report.findings):
        return f"FAILED: {found}."
    if not report.ok:
        return f"FAILED under --strict: {found}."
    ending = f"; {found}." if found else "."
    if not report.deployment.has_engine:
        return f"OK: no error found for the files{ending}"
    if not report.serve:
        return f"NOT JUDGED for the engine. No error found in the files{ending}"
    return f"OK: no error found for this deployment{ending}"
