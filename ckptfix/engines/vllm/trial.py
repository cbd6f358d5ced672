"""A model under one `vllm serve` command: its kernels, its rules and its memory."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckptfix.engines.interface import Memory
from ckptfix.engines.modules import module_classes
from ckptfix.engines.trial import Trial
from ckptfix.engines.vllm import fitting
from ckptfix.engines.vllm.case import VllmCase
from ckptfix.engines.vllm.kernels import choose_kernel, quantizes_activations
from ckptfix.engines.vllm.memory import Budget, on_unknown_card
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.rule import VllmRule
from ckptfix.engines.vllm.server import VllmServer
from ckptfix.engines.vllm.weights import held_bytes
from ckptfix.engines.weights import weight_bytes
from ckptfix.engines.workaround import Workaround
from ckptfix.findings import Finding
from ckptfix.remedies import Remedy

_FIRST_TO_HEED_CACHE_FLAG = 25


@dataclass(frozen=True)
class VllmTrial(Trial[VllmCase]):
    """One stored model on one deployment of vLLM."""

    profile: Profile

    @property
    def server(self) -> VllmServer:
        return VllmServer(self.model, self.deployment, self.profile.loader)

    def make_cases(self) -> list[VllmCase]:
        cases = [VllmCase(self.server, modules) for modules in module_classes(self.model)]
        return [replace(case, kernel=choose_kernel(case)) if case.experts else case for case in cases]

    def rule_book(self) -> Sequence[VllmRule]:
        return self.profile.rules

    def quantizes_inputs(self, experts: VllmCase) -> bool:
        return quantizes_activations(experts)

    @cached_property
    def _budget(self) -> Budget:
        weights = weight_bytes(self.server, self.cases, held_bytes)
        return Budget(self.server, weights, self.deployment.card.memory or 0)

    def estimate_memory(self) -> Memory:
        budget = self._budget
        return budget.summary() if budget.card_bytes else on_unknown_card(self.server, budget.weight_bytes)

    def weights_do_not_fit(self, fix: Remedy | None) -> Finding:
        return fitting.WEIGHTS.of_weights(self._budget.weight_bytes, self._budget.granted_bytes, self.deployment, fix)

    def shortages(self, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
        return fitting.corrections(self._budget, self._budget.economy() or Workaround(), ignored)

    def overruled_codes(self) -> Iterator[str]:
        if self.server.asked_dtype:
            yield "dtype-float16"
        if self.cases[0].release >= _FIRST_TO_HEED_CACHE_FLAG:
            yield from self.server.overruled_cache_faults()
