"""The settings that SGLang arrives at, from its flags and the checkpoint."""

import json
from contextlib import suppress
from dataclasses import dataclass

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.server import Server
from ckptfix.engines.sglang.flags import EP_SIZE, OVERRIDES
from ckptfix.storage.documents import Document, section

_OBEYS_CACHE_LABEL = ("modelopt", "compressed-tensors")
_DEFAULT_LENGTH = 2048


def expert_parallel_size(deployment: Deployment) -> int:
    """Return among how many ranks the experts are dealt out. SGLang's DP makes replicas, which share nothing."""
    if flags.choice(deployment.engine_flags, "--moe-a2a-backend"):
        return deployment.tp
    return max(1, flags.count(deployment.engine_flags, EP_SIZE) or (deployment.tp if deployment.ep else 1))


def expert_ranks(deployment: Deployment) -> int:
    """Return how many ranks share each expert's intermediate axis."""
    return max(1, deployment.tp // expert_parallel_size(deployment))


@dataclass(frozen=True)
class SglangServer(Server):
    """One model under one `sglang serve` command."""

    @property
    def config(self) -> Document:
        """The model's, with the settings that the command overrides."""
        with suppress(ValueError, RecursionError):  # A rule reports that.
            return self.model.config | section(
                json.loads(flags.value_of(self.deployment.engine_flags, OVERRIDES) or "{}")
            )
        return self.model.config

    @property
    def config_dtype(self) -> str | None:
        dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        return str(dtype)[:20] if dtype else None

    @property
    def expert_parallel_size(self) -> int:
        return expert_parallel_size(self.deployment)

    @property
    def attention_replicas(self) -> int:
        return max(1, self.count("--attn-dp-size") or 1)

    @property
    def attention_ranks(self) -> int:
        return max(1, self.deployment.tp // self.attention_replicas)

    @property
    def kv_cache_dtype(self) -> str | None:
        is_declared = self.model.kv_cache == "fp8" and self.model.dialect in _OBEYS_CACHE_LABEL
        return self.choice("--kv-cache-dtype") or ("fp8_e4m3" if is_declared else None)

    @property
    def mamba_state_dtype(self) -> str:
        return self.choice("--mamba-ssm-dtype") or str(self.config.get("mamba_ssm_dtype", "float32"))

    @property
    def context_length(self) -> int:
        return max(1, self.count("--context-length") or self.longest_context or _DEFAULT_LENGTH)

    def attention_backends(self) -> dict[str, str]:
        """Return those that the command names, for either phase, by their flags."""
        names = ("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend")
        return {name: backend for name in names if (backend := self.choice(name))}

    def captures_graphs(self, phase: str) -> bool:
        """Whether CUDA graphs are made for `prefill`, or for `decode`."""
        is_off = self.has(f"--disable-{phase}-cuda-graph") or self.choice(f"--cuda-graph-backend-{phase}") == "disabled"
        return not (is_off or "torch_native" in self.attention_backends().values())
