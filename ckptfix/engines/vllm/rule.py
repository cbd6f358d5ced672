"""The shape of one piece of knowledge about vLLM."""

from collections.abc import Callable, Container, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ckptfix.codes import CODES, Severity
from ckptfix.engines.interface import RuleDescription
from ckptfix.engines.vllm.case import Case
from ckptfix.engines.vllm.releases import EVERY_RELEASE, describe_releases
from ckptfix.engines.vllm.workaround import Workaround
from ckptfix.findings import Finding, finding
from ckptfix.remedies import Remedy, by_converting
from ckptfix.storage.documents import Document

UPGRADE = by_converting("Upgrade vLLM, or run ckptfix convert with the same --vllm.", without=("--to",))


@dataclass(frozen=True, eq=False)
class Rule:
    """A condition under which vLLM fails or serves wrong numbers."""

    name: str
    """The id that findings carry. It never changes once released."""
    code: str
    when: Callable[[Case], bool]
    says: str
    """Formatted with `c`, the case, and with `vllm`, the release."""
    releases: Container[int] = EVERY_RELEASE
    _: KW_ONLY
    summary: str | None = None
    """The rule in general, where `says` speaks of the case."""
    measured: Container[int] = ()
    """The releases on which this was seen on a GPU."""
    reported: Container[int] = ()
    """The releases for which a report in vLLM's tracker is the evidence. For the rest it is their source."""
    where: Callable[[Case], Sequence[str]] = lambda case: case.module_class.keys("codes")
    severity: Severity | None = None
    fix: Remedy | str | None = None
    workaround: Workaround | Callable[[Case], Workaround | None] | None = None
    config_repair: Callable[[Case], Document] = lambda case: {}
    """The settings that `convert` should write in the config, which mean the same and avoid it."""
    avoided_in_bf16: bool = False
    """Whether `convert` should dequantize the linear layers that meet it."""

    @property
    def is_error(self) -> bool:
        return (self.severity or CODES[self.code].severity) == "error"

    def workaround_for(self, case: Case) -> Workaround | None:
        """Return the change to the command that should avoid it."""
        return self.workaround(case) if callable(self.workaround) else self.workaround

    def applies(self, case: Case) -> bool:
        """Whether the case meets this fault."""
        return case.release in self.releases and self.when(case)

    def _evidence(self, release: int) -> Literal["measured", "reported", "source"]:
        if release in self.measured:
            return "measured"
        return "reported" if release in self.reported else "source"

    def _remedy(self, workaround: Workaround | None) -> Remedy:
        fix = self.fix or ("" if workaround else CODES[self.code].remedy)
        remedy = Remedy(fix) if isinstance(fix, str) else fix
        return remedy.after(f"Serve {workaround.describe()}.") if workaround else remedy

    def report(self, case: Case, workaround: Workaround | None) -> Finding:
        """Make the finding for a case that the rule applies to."""
        return finding(
            self.code,
            self.where(case),
            self.says.format(c=case, vllm=f"vLLM 0.{case.release}"),
            severity=self.severity,
            fix=self._remedy(workaround),
            evidence=self._evidence(case.release),
            rule=self.name,
        )

    def describe(self) -> RuleDescription:
        """Put the rule in words that hold for any checkpoint."""
        evidence = "reported by others" if self.reported == self.releases else "read in the source"
        if measured := describe_releases(self.measured):
            evidence += f"; measured on {measured}"
        elif self.reported and self.reported != self.releases:
            evidence += f"; reported for {describe_releases(self.reported)}"
        return RuleDescription(
            name=self.name,
            code=self.code,
            severity=self.severity or CODES[self.code].severity,
            summary=self.summary or self.says.format(vllm="vLLM"),
            fix=self._remedy(None if callable(self.workaround) else self.workaround).text(),
            releases=f"vLLM {describe_releases(self.releases)}",
            evidence=evidence,
        )


def config_key(*keys: str) -> Callable[[Case], Sequence[str]]:
    """Place a finding at these config keys or flags."""
    return lambda case: keys


def stored(*pieces: str) -> Callable[[Case], Sequence[str]]:
    """Place a finding at the tensors that hold these pieces of each matrix, such as `scales`."""
    return lambda case: case.module_class.keys(*pieces)


AT_BACKEND, AT_METHOD = config_key("--moe-backend"), config_key("quant_method")
