"""What the rest of ckptfix asks of a serving engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ckptfix.codes import Severity
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.kernel_sizes import KernelSizes
from ckptfix.findings import Finding
from ckptfix.models.architecture import Family
from ckptfix.models.model import Model
from ckptfix.remedies import Remedy


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What an engine would do with one stored model on one deployment."""

    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    is_supported: bool = True
    """False where the engine has no profile for the family, so that nothing was judged and no command is given."""
    kernel: str | None = None
    """The MoE kernel that the engine would choose, by the name of its backend."""
    quantizes_expert_inputs: bool = False
    quantized_linear_inputs: tuple[str, ...] = ()
    """The formats in which the other linear layers' kernels read their input scales."""
    quantizes_kv_cache: bool = False
    unfit_matrices: tuple[str, ...] = ()
    """The quantized linear layers that have an error here, and would have none in bf16."""
    workaround: Deployment | None = None
    """The deployment with the flags that avoid the engine faults found, where some do."""


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What an engine needs of one family on one deployment. The targets' recipes pad and regroup to these.

    The experts' `width` is the size of their input, and a `share` is one rank's part of an intermediate size.
    """

    marlin: KernelSizes
    humming: KernelSizes
    intermediate_ranks: int
    """The intermediate size must divide by this, even where expert parallelism leaves each expert whole."""
    loads_quantized_lm_head: bool
    loads_modelopt_experts: bool
    splits_zero_points: bool
    """Whether the experts' zero points reach each rank that shares them."""
    nvfp4_group: int
    nvfp4_width: int
    modelopt_share: int
    integer_width: int
    integer_shares: Mapping[int, int]
    """For each group size that integer weights may have, the largest first: the multiple that a share must be."""
    integer_row: int
    """The inputs of any integer matrix on a rank are a multiple of this."""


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


@dataclass(frozen=True)
class CheckpointTraits:
    """What the probe knows of a served checkpoint. The file of expected values stores these fields."""

    family: str
    dialect: str
    expert_format: str
    hidden_size: int
    fp8_inputs: bool
    fp4_linears: bool
    """Whether anything but the routed experts may have its inputs rounded to FP4."""
    fp8_cache: bool
    worst_input_scale: str
    """The name of an input scale that clips its inputs, or empty."""


class Suspect(NamedTuple):
    """A known fault that would explain a wrong server."""

    cause: str
    remedy: Remedy
    evidence: str | None = None
    rule: str | None = None


class Engine(Protocol):
    """A serving engine. No method reads a tensor's values."""

    def is_named_in(self, deployment: Deployment) -> bool:
        """Whether the deployment runs this engine."""

    def supports(self, family: Family) -> bool:
        """Whether ckptfix knows how the engine loads this family."""

    def judge(self, model: Model, deployment: Deployment) -> Verdict:
        """Say whether the model, as stored and with its padding, serves on the deployment."""

    def requirements(self, family: Family, deployment: Deployment) -> Requirements:
        """Return the sizes and formats that an output must have. The family must be a supported one."""

    def working_tp_degrees(self, model: Model, deployment: Deployment) -> list[int]:
        """Return the TP degrees at which the stored sizes can be split."""

    def serve_flags(self, model: Model, deployment: Deployment) -> list[str]:
        """Return the flags with which the engine serves this model on the deployment."""

    def serve_command(self, path: str, flags: Sequence[str]) -> list[str]:
        """Return the command that starts a server."""

    def describe_rules(self) -> list[RuleDescription]:
        """Describe every rule that `judge` applies."""

    def likely_fault(self, traits: CheckpointTraits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
        """Name the likeliest cause of a wrong server, where its numbers point to none."""

    def why_biases_are_dropped(self, traits: CheckpointTraits) -> Suspect:
        """Name the cause, for a server whose numbers are those of the model without its expert biases."""
