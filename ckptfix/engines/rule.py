"""The shape of one piece of knowledge about vLLM."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Literal

from ckptfix.codes import Severity
from ckptfix.engines.case import EVERY_RELEASE, Case
from ckptfix.findings import Finding, finding


@dataclass(frozen=True, eq=False)
class Rule:
    code: str
    when: Callable[[Case], bool]
    says: str
    """Formatted with `c`, the case, and with `vllm`, the release."""
    releases: Container[int] = EVERY_RELEASE
    measured: Container[int] = ()
    """The releases on which this was seen on a GPU."""
    reported: Container[int] = ()
    """The releases for which a report in vLLM's tracker is the evidence. For the rest it is their source."""
    where: Callable[[Case], Sequence[str]] = lambda case: case.part.keys("codes")
    severity: Severity | None = None
    fix: str | None = None
    workaround: str | None = None
    """The --moe-backend that avoids it."""

    def applies(self, case: Case) -> bool:
        return case.release in self.releases and self.when(case)

    def evidence(self, release: int) -> Literal["measured", "reported", "source"]:
        return "measured" if release in self.measured else "reported" if release in self.reported else "source"

    def report(self, case: Case, way_round_works: bool) -> Finding:
        detail, fix = self.says.format(c=case, vllm=f"vLLM 0.{case.release}"), self.fix
        if way_round_works:
            fix = f"Serve with --moe-backend {self.workaround}. {fix or ''}".strip()
        evidence = self.evidence(case.release)
        return finding(self.code, self.where(case), detail, severity=self.severity, fix=fix, evidence=evidence)


def config_key(*keys: str) -> Callable[[Case], Sequence[str]]:
    return lambda case: keys


def stored(*pieces: str) -> Callable[[Case], Sequence[str]]:
    return lambda case: case.part.keys(*pieces)
