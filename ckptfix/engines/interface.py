"""What the rest of ckptfix asks of a serving engine."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ckptfix.codes.entry import Severity
from ckptfix.engines.deployment import Deployment, EngineFlag
from ckptfix.engines.kernel_sizes import KernelSizes
from ckptfix.findings import Finding
from ckptfix.models.architecture import Family
from ckptfix.models.model import Model
from ckptfix.remedies import Flags, Remedy
from ckptfix.storage.documents import Document
from ckptfix.storage.sources import Place


@dataclass(frozen=True, kw_only=True)
class Memory:
    """An estimate of what the fullest GPU holds. The figures that depend on its size are None where that is unknown."""

    fits: bool | None = None
    """Whether the weights leave room to serve at all."""
    weight_bytes: int
    gpu_bytes: int | None = None
    engine_bytes: int | None = None
    """What the engine needs for its own work."""
    cache_bytes: int | None = None
    """What is then left for keys, values and Mamba's state."""
    context_length: int | None = None
    """The longest request that the server is set to take."""
    request_bytes: int | None = None
    """The part of the cache that one such request takes."""
    context_tokens: int | None = None
    """The longest request that the cache would hold."""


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
    config_repairs: Document = field(default_factory=dict)
    """Settings that mean what the config's own do, in a form that the engine reads."""
    overruled_codes: tuple[str, ...] = ()
    """The faults of the files that the engine's flags make harmless."""
    memory: Memory | None = None
    workaround: Deployment | None = None
    """The deployment with the flags that avoid the engine faults found, where some do."""
    corrections: tuple[Finding, ...] = ()
    """What the workaround changes, and why."""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """How to ask a server that is about to start."""

    host: str
    port: int | None
    """None where it listens on no TCP port."""
    socket_path: str | None = None
    api_key: str | None = field(repr=False)
    has_fp8_cache: bool
    obstacle: str | None
    """Why the probe cannot ask it at all."""
    doubt: str | None
    """Why a right server may give other numbers than the checkpoint's."""

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


HOLD_MODULE = "ckptfix_hold"
"""The name under which a server's process finds `serving/hold.py`."""


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What an engine needs of one family on one deployment. The targets' recipes pad and regroup to these.

    The experts' `width` is the size of their input, and a `share` is one rank's part of an intermediate size.
    """

    targets: tuple[str, ...] | None = None
    """The only targets that `auto` tries, where the engine serves few."""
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
    mxfp4_width: int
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

    name: str
    """That of its package, and of the deployment's setting for its release."""
    variables: tuple[str, ...]
    """Those of its environment variables that bear on the verdict."""
    tokenizer_flag: str

    @property
    def program(self) -> str:
        """The executable that starts its server."""

    def supports(self, family: Family) -> bool:
        """Whether ckptfix knows how the engine loads this family."""

    def judge(self, model: Model, deployment: Deployment, ignored: Container[str] = ()) -> Verdict:
        """Say whether the model, as stored, serves on one card. No `ignored` code or rule changes a user's flag."""

    def requirements(self, family: Family, deployment: Deployment) -> Requirements:
        """Return the sizes and formats that an output must have. The family must be a supported one."""

    def expert_ranks(self, deployment: Deployment) -> int:
        """Return how many ranks share each expert's intermediate axis."""

    def working_tp_degrees(self, model: Model, deployment: Deployment) -> list[int]:
        """Return the TP degrees at which the stored sizes can be split."""

    def later_releases(self, deployment: Deployment) -> list[Deployment]:
        """Return the deployment on each newer release, the oldest first."""

    def without_backend(self, deployment: Deployment) -> Deployment:
        """Return the deployment with the experts' kernel left to the engine."""

    def with_tp(self, deployment: Deployment, tp: int) -> Deployment:
        """Return the deployment at another TP degree, in its flags too."""

    def is_started_by(self, words: Sequence[str]) -> bool:
        """Whether the words are a whole command line of this engine."""

    def read_flags(self, words: Sequence[str]) -> tuple[EngineFlag, ...]:
        """Read the user's flags for the engine, or its whole command line. Raises UsageError."""

    def settings_in(self, given: tuple[EngineFlag, ...]) -> dict[str, tuple[str, Any]]:
        """For each of the deployment's settings that the engine has a flag for: its name, and its value or None."""

    def flags_by_option(self, deployment: Deployment) -> Flags:
        """Return the user's flags less their secrets, each under the option of ckptfix that would take its place."""

    def revision(self, given: tuple[EngineFlag, ...]) -> str | None:
        """Return the Hub revision that the flags name."""

    def named_models(self, deployment: Deployment) -> list[str]:
        """Return the models that the flags name, or their config file."""

    def brings_tokenizer(self, deployment: Deployment) -> bool:
        """Whether the flags let the engine do without the checkpoint's tokenizer."""

    def brings_chat_template(self, deployment: Deployment) -> bool:
        """Whether they let it do without the checkpoint's chat template."""

    def runs_unasked_code(self, model: Model, deployment: Deployment) -> bool:
        """Whether the serve command runs the checkpoint's own code, which the user's flags do not allow."""

    def serve_command(self, model: Model, deployment: Deployment, place: Place) -> list[str]:
        """Return the command that serves the model: the deployment's flags, and those that the model needs."""

    def naming_flags(self, deployment: Deployment, name: str) -> list[str]:
        """Return the flags with which clients know the model by this name, unless the user has named it."""

    def suggested_flags(self, model: Model, deployment: Deployment) -> list[str]:
        """Return the flags with which the server would parse the model's reasoning and tool calls."""

    def endpoint(self, deployment: Deployment) -> Endpoint:
        """Return where the deployment's server will answer."""

    def holding(self, deployment: Deployment) -> tuple[list[str], dict[str, str]]:
        """Return the flags and variables with which the server runs HOLD_MODULE in front of its routes."""

    def describe_rules(self) -> list[RuleDescription]:
        """Describe every rule that `judge` applies."""

    def likely_fault(self, traits: CheckpointTraits, deployment: Deployment, gpu_is_known: bool) -> Suspect:
        """Name the likeliest cause of a wrong server, where its numbers point to none."""

    def why_biases_are_dropped(self, traits: CheckpointTraits) -> Suspect:
        """Name the cause, for a server whose numbers are those of the model without its expert biases."""
