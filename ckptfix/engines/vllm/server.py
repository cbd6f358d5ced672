"""The settings that vLLM arrives at, from its flags, the checkpoint and the GPU."""

from dataclasses import dataclass

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.gpus import GIB
from ckptfix.engines.server import Server
from ckptfix.engines.vllm.releases import nearest_release
from ckptfix.engines.vllm.requirements import Loader
from ckptfix.models.model import PLUGIN_DIALECTS, Model

_LOADS_KV_SCALES = ("modelopt", "compressed-tensors", "fp8", *PLUGIN_DIALECTS)
_FIRST_SM_WITH_FP8 = 89
_DEFAULT_UTILIZATION = 0.92
_FIRST_WITH_LARGEST_BATCH = 28
_FIRST_TO_MEASURE_CACHE = 34
_SHORTEST_DEFAULT_LENGTH = 4096


def takes_fp8_cache(loader: Loader, deployment: Deployment) -> bool:
    """Whether any attention kernel that runs this family on the GPU reads an FP8 cache."""
    return not loader.has_attention_sinks or deployment.sm >= _FIRST_SM_WITH_FP8


def declared_cache_flag(loader: Loader, model: Model, deployment: Deployment) -> str | None:
    """Return the --kv-cache-dtype for the cache that the checkpoint declares. vLLM would obey one that fails here."""
    if model.kv_cache is None or model.dialect not in _LOADS_KV_SCALES:
        return None
    return "fp8" if model.kv_cache == "fp8" and takes_fp8_cache(loader, deployment) else "bfloat16"


@dataclass(frozen=True)
class VllmServer(Server):
    """One model under one `vllm serve` command."""

    loader: Loader

    @property
    def kv_cache_dtype(self) -> str | None:
        return self.choice("--kv-cache-dtype") or declared_cache_flag(self.loader, self.model, self.deployment)

    @property
    def mamba_state_dtype(self) -> str:
        return self.choice("--mamba-ssm-cache-dtype") or str(self.model.config.get("mamba_ssm_cache_dtype", "float32"))

    @property
    def chooses_length(self) -> bool:
        """Whether vLLM is told to take the longest context that fits."""
        return self.count("--max-model-len") == -1

    @property
    def context_length(self) -> int:
        asked = None if self.chooses_length else self.count("--max-model-len")
        return max(1, asked or self.longest_context or _SHORTEST_DEFAULT_LENGTH)

    @property
    def caches_prefixes(self) -> bool:
        return flags.value_of(self.deployment.engine_flags, "--enable-prefix-caching") != "false"

    @property
    def measures_cache(self) -> bool:
        """Whether the cache is sized after warm-up, from what is then free. vLLM calls that the extensible cache."""
        is_off = flags.value_of(self.deployment.engine_flags, "--enable-extensible-kv-cache") == "false"
        is_new = nearest_release(self.deployment) >= _FIRST_TO_MEASURE_CACHE
        return is_new and not (is_off or self.has("--kv-cache-memory-bytes"))

    @property
    def utilization(self) -> float:
        asked = self.fraction("--gpu-memory-utilization")
        return asked or (1.0 if self.measures_cache else _DEFAULT_UTILIZATION)

    def _default_batch(self) -> tuple[int, int]:
        """The tokens and the requests of one step, which vLLM chooses by the card."""
        card = self.deployment.card
        if (card.memory or 0) >= 160 * GIB and nearest_release(self.deployment) >= _FIRST_WITH_LARGEST_BATCH:
            return 16384, 1024
        is_large = (card.memory or 0) >= 70 * GIB and not card.name.startswith("a100") and card.gpu != "sm121"
        return (8192, 1024) if is_large else (2048, 256)

    @property
    def batch_tokens(self) -> int:
        return max(1, self.count("--max-num-batched-tokens") or self._default_batch()[0])

    @property
    def batch_requests(self) -> int:
        return max(1, min(self.count("--max-num-seqs") or self._default_batch()[1], self.batch_tokens))
