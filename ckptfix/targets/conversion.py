"""A conversion in the making: the model so far, and an account of what was done to it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ckptfix.codes.entry import Severity
from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.engine import Engine
from ckptfix.engines.registry import engine_for
from ckptfix.engines.requirements import Requirements
from ckptfix.findings import Finding, failures
from ckptfix.mappers.reading import Reading
from ckptfix.models.architecture import Family
from ckptfix.models.model import Model
from ckptfix.options import ConversionOptions
from ckptfix.reports import Fidelity, Step, worst_fidelity


class Unsuitable(Exception):
    """The target cannot hold this model. The message says why."""


def _in_the_source(faults: Iterable[Finding], severity: Severity, outcome: str) -> list[Finding]:
    return [
        replace(item, severity=severity, message=f"In the source: {item.message}").with_remedy(outcome)
        for item in faults
    ]


@dataclass
class Conversion:
    """A recipe changes the model step by step, and each step is recorded here."""

    source: Reading
    model: Model
    options: ConversionOptions
    deployment: Deployment
    context: Context
    target: str = ""
    steps: list[Step] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    guesses: list[Finding] = field(default_factory=list)
    """The faults whose repair needs --allow-lossy."""
    guessed_repairs: list[Finding] = field(default_factory=list)
    """The notes of values that were guessed, now or by an earlier conversion. The output shows no trace of them."""

    @property
    def family(self) -> Family:
        return self.model.architecture.family

    @property
    def engine(self) -> Engine:
        return engine_for(self.deployment)

    @property
    def requirements(self) -> Requirements:
        return self.engine.requirements(self.engine.profiles[self.family.name], self.deployment)

    @property
    def fidelity(self) -> Fidelity:
        return worst_fidelity(self.steps)

    def branch(self, target: str) -> Conversion:
        """Return a copy for one target, whose steps do not reach this one."""
        return replace(
            self,
            target=target,
            steps=[*self.steps],
            notes=[*self.notes],
            guesses=[*self.guesses],
            guessed_repairs=[*self.guessed_repairs],
        )

    def apply(self, model: Model, name: str, description: str, fidelity: Fidelity = "exact") -> bool:
        """Take the model on and record the step. Returns False, and records nothing, if it is the same model."""
        if model is self.model:
            return False
        self.model = model
        if (step := Step(name, description, fidelity)) not in self.steps:
            self.steps.append(step)
        return True

    def not_ignored(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings that --ignore does not name."""
        return [item for item in findings if not item.named_in(self.options.ignore)]

    def blocking(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings that stop the conversion: the errors that --ignore does not name."""
        return failures(findings, self.options.ignore)

    def note_source_faults(self, faults: Iterable[Finding], severity: Severity, outcome: str) -> None:
        """Report faults that the source has and the output will not."""
        self.notes += _in_the_source(faults, severity, outcome)

    def repaired(self, faults: list[Finding], guessed: bool = False) -> None:
        """Record that these faults were repaired, exactly or by a guess."""
        if guessed:
            self.guesses += faults
            self.guessed_repairs += _in_the_source(faults, "warning", "convert repaired it by a guess.")
        else:
            self.note_source_faults(faults, "info", "convert repaired it.")
