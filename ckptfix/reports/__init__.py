"""The typed reports that the Python functions return and the command line prints."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, TypeVar

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Launch
from ckptfix.engines.memory import Memory
from ckptfix.engines.registry import is_retired
from ckptfix.findings import Finding, finding, fold
from ckptfix.remedies import Invocation
from ckptfix.reports.behaviour import ForwardSummary, Recalibration, Restoration, ServerAgreement
from ckptfix.reports.trial import TrialKernel, TrialModule

SCHEMA = 1
NOT_MEASURABLE = 1e9
Fidelity = Literal["exact", "rounding", "lossy"]
AnyReport = TypeVar("AnyReport", bound="Report")
_FIDELITIES: tuple[Fidelity, ...] = ("exact", "rounding", "lossy")


def plain(value: Any) -> Any:
    """Strict JSON's types: no NaN, no tuples and no dataclasses."""
    if is_dataclass(value):
        shown = (item.name for item in fields(value) if item.metadata.get("json", True))
        return {name: plain(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, kw_only=True)
class Report:
    """What every command reports."""

    schema: int = SCHEMA
    ok: bool
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def extended(self: AnyReport, findings: Iterable[Finding] = (), not_checked: Iterable[str] = ()) -> AnyReport:
        """Return the report with more in it."""
        texts = tuple(dict.fromkeys((*self.not_checked, *not_checked)))
        return replace(self, findings=fold([*self.findings, *findings]), not_checked=texts)

    def for_invocation(self: AnyReport, invocation: Invocation) -> AnyReport:
        """Return the report with the run's paths and options in every remedy."""
        return replace(self, findings=tuple(item.for_invocation(invocation) for item in self.findings))

    def ignoring(self: AnyReport, names: Collection[str]) -> AnyReport:
        """Return the report with the findings of these codes and rules moved to `not_checked`."""
        found = sorted({name for item in self.findings if (name := item.named_in(names))})
        retired = [finding("rule-retired", name) for name in names if is_retired(name)]
        return replace(
            self,
            findings=fold(item for item in (*self.findings, *retired) if not item.named_in(names)),
            not_checked=(*self.not_checked, *(f"{name}: found, and ignored as asked" for name in found)),
        )

    def to_dict(self) -> dict[str, Any]:
        """The object that --json prints."""
        document: dict[str, Any] = plain(self)
        return document


@dataclass(frozen=True)
class MatrixComparison:
    """How far one matrix is from the reference's."""

    name: str
    layer: str
    expert: int | None
    cosine: float
    norm_ratio: float
    relative_error: float
    limit: float
    """The largest relative error that the formats on both sides explain."""
    ok: bool
    worst_rows: tuple[tuple[int, float], ...]
    """Pairs of a row and its relative error."""


@dataclass(frozen=True)
class LayerComparison:
    """One layer's matrices against the reference's, with the worst of them."""

    layer: str
    matrices: int
    failed: int
    worst: MatrixComparison


@dataclass(frozen=True)
class Comparison:
    """All the weights against the reference's."""

    matrices: int
    other_tensors: int
    min_cosine: float
    max_relative_error: float
    worst: str
    layers: tuple[LayerComparison, ...]
    """The worst first."""
    details: tuple[MatrixComparison, ...] = field(default=(), repr=False, metadata={"json": False})


@dataclass(frozen=True)
class Step:
    """One change that `convert` made."""

    name: str
    description: str
    fidelity: Fidelity = "exact"


def worst_fidelity(steps: Iterable[Step]) -> Fidelity:
    """Return the fidelity of the least faithful step."""
    worst: Fidelity = max((step.fidelity for step in steps), key=_FIDELITIES.index, default=_FIDELITIES[0])
    return worst


@dataclass(frozen=True)
class OutputFile:
    """A file that `convert` wrote, or would write."""

    name: str
    size: int


@dataclass(frozen=True, kw_only=True)
class DeploymentReport(Report):
    """What the commands that judge a deployment report. Of a fleet, the single fields are the first GPU's."""

    deployment: Deployment
    serve: list[str] = field(default_factory=list)
    serve_env: dict[str, str] = field(default_factory=dict)
    needs_tokenizer: bool = False
    """The command starts a server only once it is given a tokenizer, which the checkpoint lacks."""
    needs_plugin: bool = False
    suggested_flags: list[str] = field(default_factory=list)
    memory: Memory | None = None
    fleet: tuple[Launch, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ConvertReport(DeploymentReport):
    """What `convert` did, and how to serve its output."""

    source: str
    destination: str
    target: str | None = None
    fidelity: Fidelity | None = None
    added_error: float | None = None
    """The largest relative error that a lossy step added to any matrix, measured on the written files."""
    changed: bool = False
    current: bool = False
    """DST already held this conversion, and nothing was written."""
    dry_run: bool = False
    steps: tuple[Step, ...] = ()
    files: tuple[OutputFile, ...] = ()
    source_bytes: int = 0
    output_bytes: int = 0
    linked_bytes: int = 0
    """The part of the output that this run linked to the source, in place of copying it."""
    comparison: Comparison | None = None
    forward: ForwardSummary | None = None
    recalibration: Recalibration | None = None
    restoration: Restoration | None = None
    verify: list[str] = field(default_factory=list)
    """The command that runs tokens through the output."""


@dataclass(frozen=True, kw_only=True)
class SuggestedFix:
    """The one command that fixes all that can be fixed."""

    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    target: str | None = None
    """What it converts to. None where a flag is enough, and the command is the engine's."""
    fidelity: Fidelity | None = None
    output_bytes: int | None = None
    unmended: tuple[str, ...] = ()
    """The codes of the failures that it leaves."""


@dataclass(frozen=True, kw_only=True)
class VerifyReport(DeploymentReport):
    """Whether a checkpoint serves on a deployment, and why not."""

    checkpoint: str
    reference: str | None = None
    kernel: str | None = None
    remedy: SuggestedFix | None = None
    comparison: Comparison | None = None
    forward: ForwardSummary | None = None


@dataclass(frozen=True)
class ModuleSummary:
    """All the modules of one kind and format."""

    kind: str
    format: str
    matrices: int
    parameters: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class InspectReport(Report):
    """What a checkpoint holds."""

    checkpoint: str
    family: str | None = None
    dialect: str | None = None
    producer: str | None = None
    layers: int = 0
    experts: int = 0
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Where layers differ, the largest."""
    layer_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Each length of the sizes that differ by layer."""
    wrapper: str | None = None
    """The class of the multimodal model around the language model."""
    inferred: bool = False
    """True where ckptfix does not know the family, and worked the model out from its tensors."""
    original_sizes: Mapping[str, int] = field(default_factory=dict)
    gate_up: str | None = None
    kv_scales: bool = False
    kv_cache: str | None = None
    """The format declared for the KV cache, such as `fp8`."""
    tensors: int = 0
    parameters: int = 0
    bytes: int = 0
    modules: tuple[ModuleSummary, ...] = ()
    tp: tuple[int, ...] = ()
    """The TP degrees that the stored sizes allow."""
    tp_with_ep: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProbeReport(Report):
    """Whether a running server gives the checkpoint's numbers."""

    checkpoint: str
    url: str | None = None
    model: str | None = None
    engine: str | None = None
    """`vllm` or `sglang`. A server that is not recognized is asked as vLLM is."""
    server_version: str | None = None
    saved: str | None = None
    positions: int = 0
    perplexity: float | None = None
    """Of the checkpoint's own weights, where they were run on real text."""
    agreement: ServerAgreement | None = None


@dataclass(frozen=True, kw_only=True)
class TrialReport(Report):
    """Whether the installed engine computes each kind of module of a checkpoint correctly on this GPU."""

    checkpoint: str
    deployment: Deployment = field(default_factory=Deployment)
    layers: int = 0
    """How many of the first layers the engine loaded."""
    all_layers: int = 0
    tokens: int = 0
    """The long prompt's."""
    modules: tuple[TrialModule, ...] = ()
    kernels: tuple[TrialKernel, ...] = ()
    """Each start of a search. The first is with the flags as they were given."""
    chosen: TrialKernel | None = None
    """The fastest of those that were right."""
    serve: list[str] = field(default_factory=list)
    """The command that the trial found right for this checkpoint, if any."""
    serve_env: dict[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the engine and its kernel libraries."""
    log: str | None = None
    """The engine's, where the trial did not pass."""
    reproducer: str | None = None
    start_seconds: float | None = None
    """How long the engine took to start."""
    cached: bool = False
    """Whether `serve` kept this result from an earlier start."""

    @property
    def right_backend(self) -> TrialKernel | None:
        """What the search chose, if flags alone give it and no other target is needed."""
        return self.chosen if self.chosen and not self.chosen.target else None


@dataclass(frozen=True, kw_only=True)
class ServeReport(DeploymentReport):
    """What `serve` started, or why it did not."""

    source: str
    checkpoint: str | None = None
    """What the engine loads: the source, or its conversion in the cache."""
    target: str | None = None
    """None where the source serves as it is."""
    converted: bool = False
    """Whether this run wrote the conversion, or in a dry run would."""
    dry_run: bool = False
    comparison: Comparison | None = None
    forward: ForwardSummary | None = None
    trial: TrialReport | None = None
    probe: ProbeReport | None = None
    awaits_probe: bool = field(default=False, metadata={"json": False})
    """Whether another report will follow, with the probe's outcome."""
    exit_code: int | None = None
    """The engine's, once it has ended by itself or on a signal."""
