"""How the layers of Nemotron-H run, through transformers' own modules."""

import copy
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h

from ckptfix.findings import EnvironmentFailure, finding
from ckptfix.models.architecture import Architecture
from ckptfix.models.layers import Call, attention_sizes, causal_mask, sliding_window
from ckptfix.storage.documents import Document, whole_number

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
        whole = _mamba(config, 16).eval()
        chunked = _mamba(config, 4).eval()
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


def _attend(window: int | None, module: Any, hidden: torch.Tensor, cache: Any) -> torch.Tensor:
    output: torch.Tensor = module(hidden, causal_mask(hidden, window), cache)[0]
    return output


def _config(architecture: Architecture, settings: Document) -> Any:
    """transformers' config for a layer, from the view of the architecture in which that layer's sizes hold."""
    defaults = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 128, "conv_kernel": 4}
    floats = {key: float(settings[key]) for key in ("layer_norm_epsilon", "routed_scaling_factor")}
    sizes = {key: whole_number(architecture.config.get(key)) or size for key, size in architecture.sizes_by_key.items()}
    return nemotron_h.NemotronHConfig(
        **settings | floats | attention_sizes(architecture) | sizes,
        **{key: architecture.number(key, default) for key, default in (defaults | {"n_routed_experts": 8}).items()},
        hybrid_override_pattern="M",  # The mixers are built one by one, and none depends on its place.
        moe_latent_size=architecture.number("moe_latent_size", 0, least=0) or None,
        use_conv_bias=architecture.flag("use_conv_bias", True),
        use_mamba_kernels=False,
    )


class NemotronHLayers:
    """One mixer a layer: Mamba, attention, an MLP or experts."""

    has_bf16_router = False

    def __init__(self, architecture: Architecture, settings: Document) -> None:
        self.architecture, self.settings = architecture, settings
        self.config = _config(architecture, self._settings_of(None))

    def _settings_of(self, index: int | None) -> Document:
        shared = {key: value for key, value in self.settings.items() if "." not in key}
        return {key: self.settings.get(f"block_configs.{index}.{key}", value) for key, value in shared.items()}

    def norm(self) -> Any:
        return nemotron_h.NemotronHRMSNorm(self.config.hidden_size, eps=self.config.layer_norm_epsilon)

    def module(self, index: int, longest: int) -> tuple[Any, Call]:
        sublayer = self.architecture.sublayers[index]
        settings = self._settings_of(index)
        layer = self.architecture.for_layer(sublayer.name.removesuffix(".mixer"))
        config = self.config if layer is self.architecture else _config(layer, settings)
        if sublayer.kind == "mamba":
            return _mamba(config, _chunk_size(longest)), lambda module, hidden, cache: _scan(module, hidden)
        if sublayer.kind == "attention":
            # vLLM applies the window; transformers' Nemotron does not.
            return nemotron_h.NemotronHAttention(config, 0), partial(
                _attend, sliding_window(settings["sliding_window"])
            )
        module = nemotron_h.NemotronHMLP(config) if sublayer.kind == "mlp" else nemotron_h.NemotronHMoE(config)
        if sublayer.kind == "moe" and f"{sublayer.name}.shared_experts.up_proj" not in layer.matrices:
            del module.shared_experts
            module.shared_experts = torch.zeros_like
        return module, lambda module, hidden, cache: module(hidden)

    def activation(self, experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        activation: Callable[[torch.Tensor], torch.Tensor] = experts.act_fn
        return activation


build = NemotronHLayers
