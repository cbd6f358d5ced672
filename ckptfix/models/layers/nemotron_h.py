"""How the layers of Nemotron-H run, through transformers' own modules."""

import copy
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h

from ckptfix.findings import EnvironmentFailure, finding
from ckptfix.models.architecture import Architecture
from ckptfix.models.layers import Call, attention_sizes, causal_mask, sliding_window
from ckptfix.storage.documents import Document

# In one chunk, the releases with the Mamba fault hold length² x heads x state floats: 2 GB for Nemotron 3 Nano here.
_LONGEST_SINGLE_CHUNK = 256


def _mamba(config: Any, chunk: int) -> Any:
    config = copy.copy(config)
    config.chunk_size = chunk
    module = nemotron_h.NemotronHMamba2Mixer(config, layer_idx=0)
    # transformers keeps the time step above time_step_min. vLLM does not, and it is the served model that matters.
    module.time_step_limit = (0.0, math.inf)
    module.time_step_min = 0.0
    return module


def _scan(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = getattr(module, "torch_forward", module)(hidden)
    return output


@cache
def mamba_chunks_agree() -> bool:
    """Whether a small Mamba layer gives in several chunks what it gives in one. In transformers 5.9 it does not."""
    sizes = {"hidden_size": 16, "mamba_num_heads": 4, "mamba_head_dim": 4, "ssm_state_size": 4, "n_groups": 2}
    config = nemotron_h.NemotronHConfig(hybrid_override_pattern="M", use_mamba_kernels=False, **sizes)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        whole, chunked = _mamba(config, 16).eval(), _mamba(config, 4).eval()
        generator = torch.Generator().manual_seed(0)
        for parameter in whole.parameters():
            parameter.normal_(0, 0.5, generator=generator)
        whole.A_log -= 3  # A slow decay, so that each chunk depends on those before it.
        chunked.load_state_dict(whole.state_dict())
        hidden = torch.randn(1, 16, 16, generator=generator)
        return torch.allclose(_scan(whole, hidden), _scan(chunked, hidden), atol=1e-3)


def _chunk_size(longest: int) -> int:
    if mamba_chunks_agree():
        return 64  # The result is the same for any size, and this one is light on memory.
    if longest <= _LONGEST_SINGLE_CHUNK:
        return longest
    detail = (
        "This release of transformers computes Mamba wrongly after its first chunk, "
        f"so it can take prompts of {_LONGEST_SINGLE_CHUNK} tokens at most."
    )
    fix = "Shorten the prompts, or run: pip install 'transformers>=5.23'"
    raise EnvironmentFailure(finding("forward-failed", "transformers", detail, fix=fix))


class NemotronHLayers:
    """One mixer a layer: Mamba, attention, an MLP or experts."""

    has_bf16_router = False

    def __init__(self, architecture: Architecture, settings: Document) -> None:
        defaults = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 128, "conv_kernel": 4}
        floats = {key: float(settings[key]) for key in ("layer_norm_epsilon", "routed_scaling_factor")}
        sizes = attention_sizes(architecture) | architecture.sizes_by_key
        self.config = nemotron_h.NemotronHConfig(
            **settings | floats | sizes,
            **{key: architecture.number(key, default) for key, default in (defaults | {"n_routed_experts": 8}).items()},
            hybrid_override_pattern="M",  # The mixers are built one by one, and none depends on its place.
            moe_latent_size=architecture.number("moe_latent_size", 0, least=0) or None,
            use_conv_bias=architecture.flag("use_conv_bias", True),
            use_mamba_kernels=False,
        )
        self.window = sliding_window(settings["sliding_window"])  # vLLM applies it; transformers' Nemotron does not.
        self.has_shared_experts = "shared" in architecture.sizes
        self.sublayers = architecture.sublayers

    def norm(self) -> Any:
        return nemotron_h.NemotronHRMSNorm(self.config.hidden_size, eps=self.config.layer_norm_epsilon)

    def _attend(self, module: Any, hidden: torch.Tensor, cache: Any) -> torch.Tensor:
        output: torch.Tensor = module(hidden, attention_mask=causal_mask(hidden, self.window), past_key_values=cache)[0]
        return output

    def module(self, index: int, longest: int) -> tuple[Any, Call]:
        kind = self.sublayers[index].kind
        if kind == "mamba":
            return _mamba(self.config, _chunk_size(longest)), lambda module, hidden, cache: _scan(module, hidden)
        if kind == "attention":
            return nemotron_h.NemotronHAttention(self.config, 0), self._attend
        module = nemotron_h.NemotronHMLP(self.config) if kind == "mlp" else nemotron_h.NemotronHMoE(self.config)
        if kind == "moe" and not self.has_shared_experts:
            del module.shared_experts
            module.shared_experts = torch.zeros_like
        return module, lambda module, hidden, cache: module(hidden)

    def activation(self, experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        activation: Callable[[torch.Tensor], torch.Tensor] = experts.act_fn
        return activation


build = NemotronHLayers
