"""Wording that the terminal and the HTML page share."""

from collections import Counter

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Launch
from ckptfix.engines.memory import Memory
from ckptfix.findings import Finding
from ckptfix.reports import NOT_MEASURABLE, MatrixComparison, Report, SuggestedFix, TrialReport, VerifyReport
from ckptfix.units import format_bytes, format_count, format_memory

_EVIDENCE = {
    "trial": "by the trial on this machine",
    "measured": "measured on a GPU",
    "source": "from the engine's own code",
    "reported": "reported by others",
}
_ORIGINS = {
    "assumed": "assumed",
    "detected": "detected",
    "recorded": "as converted",
    "environment": "from the environment",
    "chosen": "chosen by ckptfix",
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


def describe_launch(launch: Launch) -> str:
    """Give one GPU's verdict, and what it rests on."""
    if launch.ok is None:
        return "not judged: run ckptfix trial"
    if launch.basis is None:
        return "serves" if launch.ok else "FAILS, as the checkpoint has errors"
    return f"{'serves' if launch.ok else 'FAILS'} ({_EVIDENCE[launch.basis]})"


def describe_deployment(deployment: Deployment) -> str:
    """List the settings, each with where it came from."""
    if not deployment.has_engine:
        return "none; the files alone are judged"
    by_origin: dict[str, list[str]] = {}
    for name, text in deployment.describe_settings().items():
        by_origin.setdefault(_ORIGINS.get(deployment.origins.get(name, ""), ""), []).append(text)
    groups = ((", ".join(texts), origin) for origin, texts in by_origin.items())
    return "; ".join(f"{text} ({origin})" if origin else text for text, origin in groups)


def describe_memory(memory: Memory) -> str:
    """Say what a GPU holds, in one line."""
    weights = f"{format_memory(memory.weight_bytes)} of weights on each GPU"
    if memory.gpu_bytes is None:
        return f"{weights}; name the GPU to see what fits"
    weights += f" of {format_memory(memory.gpu_bytes)}"
    if memory.fits is False:
        return f"{weights}; they do not fit"
    if memory.cache_bytes is None or memory.context_tokens is None:
        return weights
    cache = format_memory(memory.cache_bytes)
    tokens = format_count(memory.context_tokens)
    return f"{weights}; about {cache} of cache, or {tokens} tokens"


def describe_fix(remedy: SuggestedFix) -> str:
    """Lead into the one command of a failed `verify`."""
    if remedy.target is None:
        return "The checkpoint needs no change. Serve it with this instead:"
    output = f"{remedy.target} ({format_bytes(remedy.output_bytes or 0)}, {remedy.fidelity})"
    if remedy.unmended:
        return f"No command fixes {', '.join(remedy.unmended)}. To fix the rest, convert it to {output}:"
    return f"To fix it, convert it to {output}:"


def tally(report: Report) -> str:
    """Count the report's errors and warnings in words."""
    counts = Counter(item.severity for item in report.findings)
    return ", ".join(counted(counts[severity], severity) for severity in ("error", "warning") if counts[severity])


def describe_verdict(report: VerifyReport) -> str:
    """Return the verdict of `verify`."""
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
    if unjudged := [launch.gpu for launch in report.fleet if launch.ok is None]:
        return f"NOT JUDGED on {', '.join(unjudged)}: run ckptfix trial there. No error found{ending}"
    return f"OK: no error found for this deployment{ending}"


def describe_cut(report: TrialReport) -> str:
    """Say what a trial ran on."""
    kept = ", kept from an earlier start" if report.cached else ""
    return f"{report.layers} of {counted(report.all_layers, 'layer')}, {report.tokens:,} tokens{kept}"


def describe_trial(report: TrialReport) -> str:
    """Return the verdict of `trial`."""
    found = tally(report)
    if report.ok and all(module.ok for module in report.modules):
        return (
            f"OK: the engine computes {counted(len(report.modules), 'module')} correctly{f'; {found}' * bool(found)}."
        )
    if report.ok:
        return "OK only because --ignore names the fault that was found."
    if all(item.code == "trial-incomplete" for item in report.findings if item.severity == "error"):
        return "NOT JUDGED: the trial could not compare every module."
    return f"FAILED: {found}."


def figure_cells(item: MatrixComparison) -> list[str]:
    """Return a matrix's cosine, norm ratio, relative error and two worst rows, for the terminal and the HTML page."""
    if item.relative_error >= NOT_MEASURABLE:
        return ["NaN", "NaN", "NaN", "-"]
    norm = f"{item.norm_ratio:.4g}" if item.norm_ratio >= 10 else f"{item.norm_ratio:.3f}"
    rows = " and ".join(str(row) for row, _ in item.worst_rows[:2])
    return [f"{item.cosine:.5f}", norm, f"{item.relative_error:.3g}", rows or "-"]
