"""A target, and a conversion to it in the making: the model so far, and an account of what was done to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ckptfix.codes.entry import Severity
from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.engine import Engine
from ckptfix.engines.registry import engine_for
from ckptfix.engines.requirements import Requirements
from ckptfix.findings import Finding, failures
from ckptfix.formats.schemes import Format
from ckptfix.mappers.reading import Reading
from ckptfix.models import known_families
from ckptfix.models.architecture import Family
from ckptfix.models.model import GateUp, Matrix, Model
from ckptfix.options import ConversionOptions
from ckptfix.reports import Fidelity, Step, worst_fidelity
from ckptfix.storage.checkpoint import Checkpoint

Formats = set[type[Format]]
"""The kinds of format that a source's experts have, or its other matrices where no expert is quantized."""


class Unsuitable(Exception):
    """The target cannot hold this model. The message says why."""


def _in_the_source(faults: Iterable[Finding], severity: Severity, outcome: str) -> list[Finding]:
    noted = (replace(item, severity=severity, message=f"In the source: {item.message}") for item in faults)
    return [item.with_remedy(outcome) for item in noted]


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
    restored: list[str] = field(default_factory=list)
    """The matrices that were taken from the reference."""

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

    def record(self, name: str, description: str, fidelity: Fidelity = "exact") -> None:
        """Record a step that leaves the model as it is, such as a new layout."""
        self.steps.append(Step(name, description, fidelity))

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


@dataclass(frozen=True, kw_only=True)
class Target:
    """One value of --to."""

    name: str
    recipe: Callable[[Conversion], Checkpoint]
    """Plans the output, and writes nothing. Raises Unsuitable for a source that the target cannot hold."""
    suits: Callable[[Formats, Model], bool] = lambda formats, model: False
    """Whether `auto` tries it for such a source."""
    is_layout_of: Callable[[Model], bool] = lambda model: False
    """Whether a model is in this layout already. For a family with no profile, the target is then `same`."""
    rank: int = 1
    """Among the targets that suit a source, `auto` tries the lowest rank first."""
    gate_up: tuple[GateUp, ...] = ("interleaved",)
    """The orders that it can be written in."""
    keeps_codes: bool = True
    """False where it can give the experts a new format, whatever they had."""
    keeps_input_factors: bool = False
    """Whether it has a place for AWQ's pre_quant_scale. For the others, such matrices are dequantized first."""
    can_requantize: bool = False
    """Whether it quantizes experts of any format anew. `auto` offers such a target, and takes it only with consent."""
    needs_profile: bool = True
    """Whether its layout is an engine's own, and so only for the families that the engine has a profile for."""


def describe_experts(conversion: Conversion) -> str:
    """Name the formats that the routed experts are stored in."""
    formats = dict.fromkeys(matrix.stored_format.describe() for matrix in conversion.model.served_experts())
    return ", ".join(formats) or "absent"


def require_stacked_experts(conversion: Conversion) -> None:
    """Raise Unsuitable for a family that stores each expert by itself."""
    if not conversion.family.stacks_experts:
        titles = " and ".join(family.title for family in known_families() if family.stacks_experts)
        raise Unsuitable(f"it is a layout for {titles}")


def require_plain_model(conversion: Conversion) -> None:
    """Raise Unsuitable for a model that the plugin does not load: a wrapped one, or one whose layers differ in size."""
    architecture = conversion.model.architecture
    if architecture.wrapper or architecture.layer_settings:
        raise Unsuitable("the plugin loads neither multimodal models nor layers with sizes of their own")


def quantized_matrices(model: Model) -> list[Matrix]:
    """Return the matrices that are not dense."""
    return [matrix for matrix in model.matrices.values() if not matrix.is_dense]


def is_stored_as(model: Model, dialects: tuple[str, ...], *formats: str) -> bool:
    """Whether the model is in one of these dialects, and some of its matrices have one of these formats."""
    return model.dialect in dialects and any(matrix.format.name in formats for matrix in model.matrices.values())
