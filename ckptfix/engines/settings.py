"""One model under one command of an engine: the settings that every engine arrives at, each in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment, Workaround
from ckptfix.engines.gpus import GIB
from ckptfix.formats.schemes import ceil_div
from ckptfix.models.architecture import Architecture
from ckptfix.models.model import Model
from ckptfix.storage import limits
from ckptfix.storage.documents import Document, whole_number

_DTYPE_NAMES = {"half": "float16", "float": "float32"}


@dataclass(frozen=True, kw_only=True)
class Loader:
    """How an engine's model class for one family takes its weights."""

    takes_quantized_lm_head: bool = False
    takes_modelopt_experts: bool = False
    splits_zero_points: bool = False
    repeats_kv_heads: bool = False
    """Whether ranks can share a key and value head, where there are fewer heads than ranks."""
    divides_intermediate_under_ep: bool = False
    """Whether it asserts that the intermediate size divides among all GPUs, even where no expert is split."""
    has_attention_sinks: bool = False
    slides_every_other_layer: bool = False
    needs_marlin_for_integers: bool = False
    """Whether the other integer kernels that vLLM would fall back on serve this family wrongly."""


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """What the rules and the estimate of memory ask about the command as a whole."""

    model: Model
    deployment: Deployment
    loader: Loader
    release: int
    """The known release that the deployment's is judged as."""
    config: Document
    """The model's, as the engine has it."""
    ranks: Mapping[str, int]
    """How many ranks share each matrix of a kind of module, where that is not the TP degree."""
    expert_parallel_size: int
    """Among how many ranks the experts are dealt out."""
    kv_cache_dtype: str | None
    """None where the cache has the model's dtype."""
    mamba_state_dtype: str
    asked_length: int | None
    default_length: int
    """The context where neither the flags nor the config give one."""

    @property
    def attention_ranks(self) -> int:
        """How many ranks share the heads of attention and of Mamba."""
        return self.ranks.get("attention", self.deployment.tp)

    @property
    def context_length(self) -> int:
        return max(1, self.asked_length or self.longest_context or self.default_length)

    def changed_by(self, workaround: Workaround) -> "EngineSettings":
        """Return the settings under other flags for the batch or the memory, on which no field here depends."""
        return replace(self, deployment=workaround.applied_to(self.deployment))

    def has(self, name: str) -> bool:
        """Whether the command has this flag."""
        return flags.has(self.deployment.engine_flags, name)

    def choice(self, name: str) -> str | None:
        """Return a flag's value, unless it is left to the engine."""
        return flags.choice(self.deployment.engine_flags, name)

    def count(self, name: str) -> int | None:
        """Return the value of a flag that takes a whole number."""
        return flags.count(self.deployment.engine_flags, name)

    def fraction(self, name: str) -> float | None:
        """Return the value of a flag that takes any number."""
        return flags.fraction(self.deployment.engine_flags, name)

    def is_on(self, variable: str) -> bool:
        """Whether one of the engine's variables is switched on."""
        return self.deployment.engine_env.get(variable, "").strip().lower() in ("1", "true")

    @property
    def asked_dtype(self) -> str | None:
        asked = self.choice("--dtype")
        return asked and _DTYPE_NAMES.get(asked, asked)

    @property
    def value_bytes(self) -> int:
        """The size of one activation, and of one dense weight."""
        return 4 if self.asked_dtype == "float32" else 2

    @property
    def has_fp8_cache(self) -> bool:
        return (self.kv_cache_dtype or "").startswith("fp8")

    @property
    def has_plain_cache(self) -> bool:
        return self.kv_cache_dtype in (None, "bf16", "bfloat16", "float16")

    @property
    def has_quantized_state(self) -> bool:
        return self.mamba_state_dtype in ("int8", "fp8")

    @property
    def stages(self) -> int:
        return max(1, self.count("--pipeline-parallel-size") or 1)

    @property
    def longest_context(self) -> int | None:
        """What the model allows, where its config says."""
        longest = whole_number(self.config.get("max_position_embeddings"))
        return longest and min(longest, limits.POSITIONS)  # An override on the command line may say anything.

    @property
    def offloaded_bytes(self) -> int:
        return ceil((self.fraction("--cpu-offload-gb") or 0) * GIB)

    def sublayers(self, kind: str) -> list[str]:
        """Name the model's sublayers of one kind, such as `attention` or `mamba`."""
        return [sublayer.name for sublayer in self.model.architecture.sublayers if sublayer.kind == kind]

    def _view(self, sublayer: str) -> Architecture:
        return self.model.architecture.for_layer(sublayer.rpartition(".")[0])

    def token_bytes(self, attention: str) -> int:
        """Return what one token's key and value take in one layer, on one rank."""
        architecture = self._view(attention)
        heads = architecture.number("num_key_value_heads", architecture.number("num_attention_heads"))
        width = architecture.matrices[f"{attention}.k_proj"].shape[0] // heads
        return 2 * max(1, heads // self.attention_ranks) * width * (self.value_bytes if self.has_plain_cache else 1)

    def state_bytes(self, mixer: str) -> int:
        """Return what one request's state takes in one Mamba layer, on one rank."""
        architecture = self._view(mixer)
        convolved, _, taps = architecture.tensors[f"{mixer}.conv1d.weight"].shape
        states = architecture.matrices[f"{mixer}.out_proj"].shape[1] * architecture.number("ssm_state_size", 128)
        state_size: float = 4 if self.mamba_state_dtype == "float32" else 2
        if self.has_quantized_state:  # A byte for each value, and a float32 scale for each row.
            state_size = 1 + 4 / architecture.number("ssm_state_size", 128)
        return ceil_div(convolved * (taps - 1) * self.value_bytes + round(states * state_size), self.attention_ranks)
