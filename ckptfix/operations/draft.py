"""A conversion in the making: the model so far, and an account of what was done to it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Finding, errors
from ckptfix.models.model import Model
from ckptfix.operations.context import Context
from ckptfix.operations.options import Options
from ckptfix.reports import Fidelity, Step, worst_fidelity


class Unsuitable(Exception):
    """The target cannot hold this model. The message says why."""


@dataclass
class Draft:
    model: Model
    options: Options
    deployment: Deployment
    context: Context
    target: str = ""
    steps: list[Step] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    guesses: list[Finding] = field(default_factory=list)
    """The faults whose repair needs --allow-lossy."""

    def branch(self, target: str) -> Draft:
        return replace(self, target=target, steps=[*self.steps], notes=[*self.notes], guesses=[*self.guesses])

    def apply(self, model: Model, name: str, description: str, fidelity: Fidelity = "exact") -> bool:
        """Take the model on and record the step, unless it is the same model."""
        if model is self.model:
            return False
        self.model = model
        if (step := Step(name, description, fidelity)) not in self.steps:
            self.steps.append(step)
        return True

    def heeded(self, findings: Iterable[Finding]) -> list[Finding]:
        """The errors that --ignore does not name."""
        return [item for item in errors(findings) if item.code not in (self.options.ignore or ())]

    def repaired(self, faults: list[Finding], guessed: bool = False) -> None:
        self.guesses += faults if guessed else []
        severity, fix = ("warning", "convert repaired it by a guess.") if guessed else ("info", "convert repaired it.")
        self.notes += [
            replace(item, severity=severity, message=f"In the source: {item.message}", fix=fix)  # type: ignore[arg-type]
            for item in faults
        ]

    @property
    def fidelity(self) -> Fidelity:
        return worst_fidelity(self.steps)
