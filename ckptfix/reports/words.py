"""Wording that the terminal and the HTML page share."""

from collections import Counter

from ckptfix.engines.deployment import Deployment
from ckptfix.reports import Report, VerifyReport

EVIDENCE = {"measured": "measured on a GPU", "source": "read in vLLM's source", "reported": "reported by others"}
_ORIGINS = {
    "assumed": "assumed",
    "detected": "detected",
    "recorded": "as converted",
    "environment": "from the environment",
}


def printable(text: str) -> str:
    """Control characters, escape codes and direction overrides spelled out, so that text stays text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def describe_deployment(deployment: Deployment) -> str:
    if deployment.vllm is None:
        return "none; the files alone are judged"
    settings = {
        "vllm": f"vLLM {deployment.vllm}",
        "gpu": deployment.gpu,
        "tp": f"TP {deployment.tp}",
        "dp": f"DP {deployment.dp}" * (deployment.dp > 1),
        "ep": "EP" * deployment.ep,
        "moe_backend": f"--moe-backend {deployment.moe_backend}" * bool(deployment.moe_backend),
        "no_plugin": "no plugin" * deployment.no_plugin,
    }
    by_origin: dict[str, list[str]] = {}
    for name, text in settings.items():
        if text:
            by_origin.setdefault(_ORIGINS.get(deployment.origins.get(name, ""), ""), []).append(text)
    return "; ".join(", ".join(texts) + f" ({origin})" * bool(origin) for origin, texts in by_origin.items())


def tally(report: Report) -> str:
    counts = Counter(item.severity for item in report.findings)
    return ", ".join(counted(counts[severity], severity) for severity in ("error", "warning") if counts[severity])


def describe_verdict(report: VerifyReport) -> str:
    found = tally(report)
    if any(item.severity == "error" for item in report.findings):
        return f"FAILED: {found}."
    if not report.ok:
        return f"FAILED under --strict: {found}."
    subject = "the files" if report.deployment.vllm is None else "this deployment"
    return f"OK: no error found for {subject}" + (f"; {found}." if found else ".")
