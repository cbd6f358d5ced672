"""A model's modules on one deployment: the rules that they meet there, and the workarounds that clear them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

from ckptfix.engines.case import AnyCase
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.gpus import GENERATIONS
from ckptfix.engines.interface import Memory
from ckptfix.engines.rule import Rule
from ckptfix.engines.server import Server
from ckptfix.engines.workaround import Workaround
from ckptfix.findings import Finding
from ckptfix.models.model import Model
from ckptfix.remedies import Remedy


@dataclass(frozen=True)
class Trial(ABC, Generic[AnyCase]):
    """One stored model on one deployment. Each engine supplies its cases, its rules and its use of memory."""

    model: Model
    deployment: Deployment

    @property
    @abstractmethod
    def server(self) -> Server: ...

    @abstractmethod
    def make_cases(self) -> list[AnyCase]:
        """Return a case for each class of modules, with the kernel that the engine would choose."""

    @abstractmethod
    def rule_book(self) -> Sequence[Rule[AnyCase]]:
        """Return every rule for this family, in the order in which the engine would meet them."""

    @abstractmethod
    def quantizes_inputs(self, experts: AnyCase) -> bool:
        """Whether these experts' kernel reads input scales."""

    @abstractmethod
    def estimate_memory(self) -> Memory:
        """Estimate what the fullest GPU holds."""

    @abstractmethod
    def weights_do_not_fit(self, fix: Remedy | None) -> Finding:
        """Make the error for weights that leave no room on the card."""

    @abstractmethod
    def shortages(self, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
        """Where the weights fit, yield what else does not, and the flags with which it does."""

    @abstractmethod
    def overruled_codes(self) -> Iterator[str]:
        """Name the faults of the files that do no harm here."""

    def on(self, deployment: Deployment) -> Trial[AnyCase]:
        """Return the same model on another deployment."""
        return replace(self, deployment=deployment)

    def changed_by(self, workaround: Workaround) -> Trial[AnyCase]:
        """Return this trial under other flags."""
        return self.on(workaround.applied_to(self.deployment))

    def on_each_generation(self) -> list[Trial[AnyCase]]:
        """Return this trial on each kind of NVIDIA GPU that the engines tell apart."""
        return [self.on(replace(self.deployment, gpu=f"sm{sm}")) for sm in GENERATIONS]

    @cached_property
    def cases(self) -> list[AnyCase]:
        return self.make_cases()

    @cached_property
    def memory(self) -> Memory:
        return self.estimate_memory()

    @cached_property
    def met(self) -> list[tuple[Rule[AnyCase], AnyCase]]:
        """On a GPU that ckptfix does not know, only the rules that hold on every other."""
        met = [(rule, case) for rule in self.rule_book() for case in self.cases if rule.applies(case)]
        if self.deployment.has_capability:
            return met
        elsewhere = [trial.rules for trial in self.on_each_generation()]
        return [(rule, case) for rule, case in met if all(rule in rules for rules in elsewhere)]

    @cached_property
    def rules(self) -> set[Rule[AnyCase]]:
        return {rule for rule, _ in self.met}

    def workaround(self, rule: Rule[AnyCase], case: AnyCase) -> Workaround | None:
        """Return what clears the rule for the case, with what clears any that it brings, if that leaves none."""
        if (workaround := rule.workaround_for(case)) is None:
            return None
        for brought, other in self.changed_by(workaround).met:
            if brought not in self.rules:
                workaround |= brought.workaround_for(other) or Workaround()
        changed = self.changed_by(workaround)
        is_cleared = not any(left is rule and other.traits == case.traits for left, other in changed.met)
        return workaround if is_cleared and changed.rules <= self.rules else None

    def report(self, rule: Rule[AnyCase], case: AnyCase) -> Finding:
        """Make the finding for a rule that is met here."""
        return rule.report(case, self.workaround(rule, case))
