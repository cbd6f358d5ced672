"""A model's modules on one deployment: the rules that they meet there, and the workarounds that clear them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.modules import module_classes
from ckptfix.engines.vllm.case import Case
from ckptfix.engines.vllm.kernels import choose_kernel
from ckptfix.engines.vllm.memory import Budget
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.releases import GENERATIONS
from ckptfix.engines.vllm.rule import Rule
from ckptfix.engines.vllm.server import Server
from ckptfix.engines.vllm.weights import weight_bytes
from ckptfix.engines.vllm.workaround import Workaround
from ckptfix.findings import Finding
from ckptfix.models.model import Model


@dataclass(frozen=True)
class Trial:
    """One stored model on one deployment."""

    profile: Profile
    model: Model
    deployment: Deployment

    def on(self, deployment: Deployment) -> Trial:
        """Return the same model on another deployment."""
        return replace(self, deployment=deployment)

    def changed_by(self, workaround: Workaround) -> Trial:
        """Return this trial under other flags."""
        return self.on(workaround.applied_to(self.deployment))

    def on_each_generation(self) -> list[Trial]:
        """Return this trial on each kind of NVIDIA GPU that vLLM tells apart."""
        return [self.on(replace(self.deployment, gpu=f"sm{sm}")) for sm in GENERATIONS]

    @property
    def server(self) -> Server:
        return Server(self.profile.loader, self.model, self.deployment)

    @cached_property
    def cases(self) -> list[Case]:
        cases = [Case(self.server, modules) for modules in module_classes(self.model)]
        return [replace(case, kernel=choose_kernel(case)) if case.experts else case for case in cases]

    @cached_property
    def met(self) -> list[tuple[Rule, Case]]:
        """On a GPU that ckptfix does not know, only the rules that hold on every other."""
        met = [(rule, case) for rule in self.profile.rules for case in self.cases if rule.applies(case)]
        if self.deployment.has_capability:
            return met
        elsewhere = [trial.rules for trial in self.on_each_generation()]
        return [(rule, case) for rule, case in met if all(rule in rules for rules in elsewhere)]

    @cached_property
    def rules(self) -> set[Rule]:
        return {rule for rule, _ in self.met}

    @cached_property
    def weight_bytes(self) -> int:
        return weight_bytes(self.server, self.cases)

    @property
    def budget(self) -> Budget | None:
        """None where the card's size is not known."""
        size = self.deployment.card.memory
        return Budget(self.server, self.weight_bytes, size) if size else None

    def workaround(self, rule: Rule, case: Case) -> Workaround | None:
        """Return what clears the rule for the case, with what clears any that it brings, if that leaves none."""
        if (workaround := rule.workaround_for(case)) is None:
            return None
        for brought, other in self.changed_by(workaround).met:
            if brought not in self.rules:
                workaround |= brought.workaround_for(other) or Workaround()
        changed = self.changed_by(workaround)
        is_cleared = not any(left is rule and other.traits == case.traits for left, other in changed.met)
        return workaround if is_cleared and changed.rules <= self.rules else None

    def report(self, rule: Rule, case: Case) -> Finding:
        """Make the finding for a rule that is met here."""
        return rule.report(case, self.workaround(rule, case))
