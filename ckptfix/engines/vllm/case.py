"""One kind of module in vLLM: its release, and how its ranks share it."""

from dataclasses import dataclass
from functools import cached_property

from ckptfix.engines.case import Case
from ckptfix.engines.vllm.releases import nearest_release
from ckptfix.engines.vllm.requirements import TRTLLM_WIDTH, Loader
from ckptfix.engines.vllm.server import VllmServer
from ckptfix.models.model import PLUGIN_DIALECTS


@dataclass(frozen=True)
class VllmCase(Case):
    """One class of modules, in one model, under one `vllm serve` command."""

    server: VllmServer

    @property
    def judged_as(self) -> str:
        return f"vLLM 0.{self.release}"

    @property
    def loader(self) -> Loader:
        return self.server.loader

    @cached_property
    def release(self) -> int:
        return nearest_release(self.deployment)

    @property
    def by_plugin(self) -> bool:
        return self.quantized and self.dialect in PLUGIN_DIALECTS

    @property
    def gpus(self) -> int:
        return self.deployment.gpus

    @property
    def exchanges_tokens(self) -> bool:
        """DP with EP sends tokens between ranks, for which vLLM has other kernels and buffers."""
        return self.deployment.ep and self.deployment.dp > 1

    @property
    def ranks(self) -> int:
        kind = self.traits.kind
        if kind == "experts":
            return self.deployment.expert_ranks
        replicated = kind in ("latent", "router", "tower") or (kind == "shared experts" and self.exchanges_tokens)
        return 1 if replicated else self.deployment.tp

    @property
    def is_padded_by_trtllm(self) -> bool:
        return self.kernel == "flashinfer_trtllm" and self.traits.columns % TRTLLM_WIDTH != 0
