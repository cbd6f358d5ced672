"""The shape of one piece of knowledge about an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Generic, Literal

from ckptfix.codes import CODES
from ckptfix.codes.entry import Severity
from ckptfix.engines.case import AnyCase, Case
from ckptfix.engines.interface import RuleDescription
from ckptfix.engines.workaround import Workaround
from ckptfix.findings import Finding, finding
from ckptfix.remedies import Remedy
from ckptfix.storage.documents import Document

Evidence = Literal["measured", "reported", "source"]
PADDABLE = {"experts": "intermediate", "shared experts": "shared", "mlp": "mlp"}
"""The kinds of module that have an intermediate size, and its axis."""


@dataclass(frozen=True, eq=False)
class Rule(ABC, Generic[AnyCase]):
    """A condition under which the engine fails or serves wrong numbers. Each engine adds its releases and evidence."""

    name: str
    """The id that findings carry. It never changes once released."""
    code: str
    when: Callable[[AnyCase], bool]
    says: str
    """Formatted with `c`, the case, and with `engine`, its name and release."""
    _: KW_ONLY
    summary: str | None = None
    """The rule in general, where `says` speaks of the case."""
    where: Callable[[AnyCase], Sequence[str]] = lambda case: case.module_class.keys("codes")
    severity: Severity | None = None
    fix: Remedy | str | None = None
    workaround: Workaround | Callable[[AnyCase], Workaround | None] | None = None
    config_repair: Callable[[AnyCase], Document] = lambda case: {}
    """The settings that `convert` should write in the config, which mean the same and avoid it."""
    avoided_in_bf16: bool = False
    """Whether `convert` should dequantize the linear layers that meet it."""

    @abstractmethod
    def evidence_for(self, case: AnyCase) -> Evidence:
        """Say how it is known that the rule holds for this case."""

    @abstractmethod
    def describe(self) -> RuleDescription:
        """Put the rule in words that hold for any checkpoint."""

    @property
    def is_error(self) -> bool:
        return (self.severity or CODES[self.code].severity) == "error"

    def applies(self, case: AnyCase) -> bool:
        """Whether the case meets this fault."""
        return self.when(case)

    def workaround_for(self, case: AnyCase) -> Workaround | None:
        """Return the change to the command that should avoid it."""
        return self.workaround(case) if callable(self.workaround) else self.workaround

    def _remedy(self, workaround: Workaround | None) -> Remedy:
        fix = self.fix or ("" if workaround else CODES[self.code].remedy)
        remedy = Remedy(fix) if isinstance(fix, str) else fix
        return remedy.after(f"Serve {workaround.describe()}.") if workaround else remedy

    def report(self, case: AnyCase, workaround: Workaround | None) -> Finding:
        """Make the finding for a case that the rule applies to."""
        return finding(
            self.code,
            self.where(case),
            self.says.format(c=case, engine=case.judged_as),
            severity=self.severity,
            fix=self._remedy(workaround),
            evidence=self.evidence_for(case),
            rule=self.name,
        )

    def _description(self, *, engine: str, releases: str, evidence: str) -> RuleDescription:
        return RuleDescription(
            name=self.name,
            code=self.code,
            severity=self.severity or CODES[self.code].severity,
            summary=self.summary or self.says.format(engine=engine),
            fix=self._remedy(None if callable(self.workaround) else self.workaround).text(),
            releases=f"{engine} {releases}",
            evidence=evidence,
        )


def config_key(*keys: str) -> Callable[[Case], Sequence[str]]:
    """Place a finding at these config keys or flags."""
    return lambda case: keys


def stored(*pieces: str) -> Callable[[Case], Sequence[str]]:
    """Place a finding at the tensors that hold these pieces of each matrix, such as `scales`."""
    return lambda case: case.module_class.keys(*pieces)


def size_key(case: Case) -> Sequence[str]:
    """Place a finding at the config key of the modules' intermediate size, and at their tensors."""
    keys = {str(axis): key for axis, key in case.family.size_keys.items()}
    key = keys.get(PADDABLE.get(case.traits.kind, ""))
    return [*filter(None, [key]), *case.module_class.keys("codes")]


AT_METHOD = config_key("quant_method")
