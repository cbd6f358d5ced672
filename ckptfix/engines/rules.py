"""The shape of one piece of knowledge about an engine."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import groupby

from ckptfix.codes import CODES
from ckptfix.codes.entry import Severity
from ckptfix.engines.case import Case
from ckptfix.engines.deployment import spell_release
from ckptfix.engines.workaround import Workaround
from ckptfix.findings import Finding, finding
from ckptfix.remedies import Remedy, as_remedy
from ckptfix.storage.documents import Document

PADDABLE = {"experts": "intermediate", "shared experts": "shared", "mlp": "mlp"}
"""The kinds of module that have an intermediate size, and its axis."""
_EVERY_RELEASE = range(100_000)


@dataclass(frozen=True, kw_only=True)
class RuleDescription:
    """One piece of knowledge about an engine, as `explain` and the manual show it."""

    name: str
    code: str
    severity: Severity
    summary: str
    fix: str
    releases: str
    evidence: str


def describe_releases(releases: Container[int], known: Iterable[int]) -> str:
    """Spell some of the known releases as ranges, such as `0.20 to 0.25, 0.28`."""
    runs = [list(map(spell_release, run)) for is_in, run in groupby(known, releases.__contains__) if is_in]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else run[0] for run in runs)


@dataclass(frozen=True, eq=False)
class Rule:
    """A condition under which the engine fails or serves wrong numbers."""

    name: str
    """The id that findings carry."""
    code: str
    when: Callable[[Case], bool]
    says: str
    """Formatted with `c`, the case, and with `engine`, its name and release."""
    releases: Container[int] = _EVERY_RELEASE
    _: KW_ONLY
    measured: Container[int] = ()
    """The releases on which this was seen on a GPU."""
    reported: Container[int] = ()
    """The releases for which a report in the engine's tracker is the evidence. For the rest it is their source."""
    run_on_cpu: bool = False
    """Whether the engine's own loader has shown it on a CPU."""
    summary: str | None = None
    """The rule in general, where `says` speaks of the case."""
    where: Callable[[Case], Sequence[str]] = lambda case: case.module_class.keys("codes")
    severity: Severity | None = None
    fix: Remedy | str | None = None
    workaround: Workaround | Callable[[Case], Workaround | None] | None = None
    config_repair: Callable[[Case], Document] = lambda case: {}
    """The settings that `convert` should write in the config, which mean the same and avoid it."""
    avoided_in_bf16: bool = False
    """Whether `convert` should dequantize the linear layers that meet it."""

    @property
    def is_error(self) -> bool:
        return (self.severity or CODES[self.code].severity) == "error"

    def workaround_for(self, case: Case) -> Workaround | None:
        """Return the change to the command that should avoid it."""
        return self.workaround(case) if callable(self.workaround) else self.workaround

    def _remedy(self, workaround: Workaround | None) -> Remedy:
        if workaround is None:
            return as_remedy(self.fix or CODES[self.code].remedy)
        return as_remedy(self.fix or "").after(f"Serve {workaround.describe()}.")

    def _evidence(self, case: Case) -> str:
        if case.release in self.measured and case.deployment.release >= case.release:
            return "measured"
        return "reported" if case.release in self.reported else "source"

    def report(self, case: Case, workaround: Workaround | None) -> Finding:
        """Make the finding for a case that the rule applies to."""
        engine = f"{case.deployment.engine_title} {spell_release(case.release)}"
        return finding(
            self.code,
            self.where(case),
            self.says.format(c=case, engine=engine),
            severity=self.severity,
            fix=self._remedy(workaround),
            evidence=self._evidence(case),
            rule=self.name,
        )

    def describe(self, engine: str, known: range) -> RuleDescription:
        """Put the rule in words that hold for any checkpoint."""
        releases = describe_releases(self.releases, known)
        reported = describe_releases(self.reported, known)
        evidence = "reported by others" if reported == releases else "read in the source"
        if measured := describe_releases(self.measured, known):
            evidence += f"; measured on {measured}"
        elif reported not in ("", releases):
            evidence += f"; reported for {reported}"
        elif self.run_on_cpu:
            evidence += "; its loader was run on a CPU"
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
