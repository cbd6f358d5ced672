"""A model under one `sglang serve` command: its runners, its rules and its memory."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckptfix.engines.interface import Memory
from ckptfix.engines.modules import module_classes
from ckptfix.engines.sglang.memory import WEIGHTS, Pools, held_bytes
from ckptfix.engines.sglang.profile import SglangProfile
from ckptfix.engines.sglang.rule import SglangCase, SglangRule
from ckptfix.engines.sglang.runners import choose_runner, reads_input_scales
from ckptfix.engines.sglang.server import SglangServer
from ckptfix.engines.trial import Trial
from ckptfix.engines.weights import weight_bytes
from ckptfix.engines.workaround import Workaround
from ckptfix.findings import Finding
from ckptfix.remedies import Remedy


@dataclass(frozen=True)
class SglangTrial(Trial[SglangCase]):
    """One stored model on one deployment of SGLang."""

    profile: SglangProfile

    @property
    def server(self) -> SglangServer:
        return SglangServer(self.model, self.deployment)

    def _with_runner(self, case: SglangCase) -> SglangCase:
        wanted = self.deployment.moe_backend or self.profile.default_runner(case)
        return replace(case, kernel=choose_runner(case, wanted))

    def make_cases(self) -> list[SglangCase]:
        cases = [SglangCase(self.server, modules) for modules in module_classes(self.model)]
        return [self._with_runner(case) if case.experts else case for case in cases]

    def rule_book(self) -> Sequence[SglangRule]:
        return self.profile.rules

    def quantizes_inputs(self, experts: SglangCase) -> bool:
        return reads_input_scales(experts)

    @cached_property
    def _pools(self) -> Pools:
        return Pools(self.server, weight_bytes(self.server, self.cases, held_bytes))

    def estimate_memory(self) -> Memory:
        return self._pools.summary()

    def weights_do_not_fit(self, fix: Remedy | None) -> Finding:
        return WEIGHTS.of_weights(self._pools.weight_bytes, self._pools.static_bytes, self.deployment, fix)

    def shortages(self, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
        return self._pools.shortages(ignored)

    def overruled_codes(self) -> Iterator[str]:
        yield from self.server.overruled_cache_faults()
        yield from self.profile.harmless_codes(self.model)
