"""A rule about vLLM, which holds for some of its releases."""

from collections.abc import Container
from dataclasses import KW_ONLY, dataclass

from ckptfix.engines.interface import RuleDescription
from ckptfix.engines.rule import Evidence, Rule, config_key
from ckptfix.engines.vllm.case import VllmCase
from ckptfix.engines.vllm.releases import EVERY_RELEASE, describe_releases
from ckptfix.remedies import by_converting

UPGRADE = by_converting("Upgrade vLLM, or run ckptfix convert with the same --vllm.", without=("--to",))
AT_BACKEND = config_key("--moe-backend")


@dataclass(frozen=True, eq=False)
class VllmRule(Rule[VllmCase]):
    """A condition under which vLLM fails or serves wrong numbers."""

    releases: Container[int] = EVERY_RELEASE
    _: KW_ONLY
    measured: Container[int] = ()
    """The releases on which this was seen on a GPU."""
    reported: Container[int] = ()
    """The releases for which a report in vLLM's tracker is the evidence. For the rest it is their source."""

    def applies(self, case: VllmCase) -> bool:
        return case.release in self.releases and self.when(case)

    def evidence_for(self, case: VllmCase) -> Evidence:
        if case.release in self.measured:
            return "measured"
        return "reported" if case.release in self.reported else "source"

    def describe(self) -> RuleDescription:
        evidence = "reported by others" if self.reported == self.releases else "read in the source"
        if measured := describe_releases(self.measured):
            evidence += f"; measured on {measured}"
        elif self.reported and self.reported != self.releases:
            evidence += f"; reported for {describe_releases(self.reported)}"
        return self._description(engine="vLLM", releases=describe_releases(self.releases), evidence=evidence)
