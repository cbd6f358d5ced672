"""One model under one command of an engine: the settings that every engine arrives at, each in its own way."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import ceil

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.gpus import GIB
from ckptfix.formats.schemes import ceil_div
from ckptfix.models.architecture import Architecture
from ckptfix.models.model import Model
from ckptfix.storage import limits
from ckptfix.storage.documents import Document, whole_number

_DTYPE_NAMES = {"half": "float16", "float": "float32"}
_CACHE_FAULTS = ("kv-cache-unsupported", "kv-scales-uncalibrated", "kv-scale-too-small", "kv-scales-missing")


@dataclass(frozen=True)
class Server(ABC):
    """What the rules and the estimate of memory ask about the command as a whole."""

    model: Model
    deployment: Deployment

    @property
    @abstractmethod
    def kv_cache_dtype(self) -> str | None:
        """None where the cache has the model's dtype."""

    @property
    @abstractmethod
    def mamba_state_dtype(self) -> str: ...

    @property
    def config(self) -> Document:
        """The model's, as the engine has it."""
        return self.model.config

    @property
    def attention_ranks(self) -> int:
        """How many ranks share the heads of attention and of Mamba."""
        return self.deployment.tp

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

    def overruled_cache_faults(self) -> tuple[str, ...]:
        """Name the faults in the files' KV scales that do not matter, where the command asks for a plain cache."""
        return _CACHE_FAULTS if self.choice("--kv-cache-dtype") and self.has_plain_cache else ()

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
        state_size = 4 if self.mamba_state_dtype == "float32" else 2
        return ceil_div(convolved * (taps - 1) * self.value_bytes + states * state_size, self.attention_ranks)
