"""A rule about SGLang, and the case that it is asked about. The rules were read from one release."""

from dataclasses import dataclass
from typing import Literal

from ckptfix.engines.case import Case
from ckptfix.engines.interface import RuleDescription
from ckptfix.engines.rule import Evidence, Rule, config_key
from ckptfix.engines.sglang.flags import RUNNER
from ckptfix.engines.sglang.server import SglangServer, expert_ranks

RELEASE = (1, 0)
RELEASE_NAME = "1.0"
AT_RUNNER = config_key(RUNNER)
_EVIDENCE = {
    "source": "read in the source",
    "loader": "read in the source; its loader was run on a CPU",
    "gpu": "read in the source; measured on 1.0.1",
}


@dataclass(frozen=True)
class SglangCase(Case):
    """One class of modules, in one model, under one `sglang serve` command."""

    server: SglangServer

    @property
    def judged_as(self) -> str:
        return f"SGLang {RELEASE_NAME}"

    @property
    def ranks(self) -> int:
        kind = self.traits.kind
        if kind == "experts":
            return expert_ranks(self.deployment)
        if kind in ("attention", "mamba", "embedding"):
            return self.server.attention_ranks
        is_replicated_for_exchange = kind == "shared experts" and self.server.choice("--moe-a2a-backend") == "deepep"
        return 1 if kind in ("latent", "router") or is_replicated_for_exchange else self.deployment.tp


@dataclass(frozen=True, eq=False, kw_only=True)
class SglangRule(Rule[SglangCase]):
    """A condition under which SGLang fails or serves wrong numbers."""

    known_from: Literal["source", "loader", "gpu"] = "source"

    def evidence_for(self, case: SglangCase) -> Evidence:
        return "measured" if self.known_from == "gpu" and case.deployment.release == RELEASE else "source"

    def describe(self) -> RuleDescription:
        return self._description(engine="SGLang", releases=RELEASE_NAME, evidence=_EVIDENCE[self.known_from])
