"""Nemotron-H as engines run it, which is not quite as transformers does."""

import math
from functools import cache, partial
from typing import Any

import torch
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h

from ckptfix.findings import EnvironmentFailure, finding
from ckptfix.models.architecture import Architecture, Sublayer
from ckptfix.models.modules import from_config, shared_sizes, sliding_window
from ckptfix.storage.documents import whole_number

# In one chunk, the releases with the Mamba fault hold length² x heads x state floats: 2 GB for Nemotron 3 Nano here.
_LONGEST_SINGLE_CHUNK = 256
# Older releases have no letter for an MLP. It is called as experts are, and every mixer is replaced.
_PATTERN = {"mamba": "M", "attention": "*", "moe": "E", "mlp": "E"}


def _mamba(config: Any) -> Any:
    module = nemotron_h.NemotronHMamba2Mixer(config, layer_idx=0)
    # transformers keeps the time step above time_step_min. vLLM does not, and it is the served model that matters.
    module.time_step_limit = (0.0, math.inf)
    module.time_step_min = 0.0
    return module


def _scan(module: Any, hidden: torch.Tensor, chunk: int) -> torch.Tensor:
    module.chunk_size = chunk
    output: torch.Tensor = getattr(type(module), "torch_forward", type(module).forward)(module, hidden)
    return output


@cache
def mamba_chunks_agree() -> bool:
    """Whether a small Mamba layer gives in several chunks what it gives in one. In transformers 5.9 it does not."""
    sizes = {"hidden_size": 16, "mamba_num_heads": 4, "mamba_head_dim": 4, "ssm_state_size": 4, "n_groups": 2}
    config = nemotron_h.NemotronHConfig(hybrid_override_pattern="M", use_mamba_kernels=False, **sizes)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        module = _mamba(config).eval()
        generator = torch.Generator().manual_seed(0)
        for parameter in module.parameters():
            parameter.normal_(0, 0.5, generator=generator)
        module.A_log -= 3  # A slow decay, so that each chunk depends on those before it.
        hidden = torch.randn(1, 16, 16, generator=generator)
        return torch.allclose(_scan(module, hidden, 16), _scan(module, hidden, 4), atol=1e-3)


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


def _run_mamba(module: Any, hidden: torch.Tensor, **unused: Any) -> torch.Tensor:
    return _scan(module, hidden, _chunk_size(hidden.shape[1]))


def _mask_the_window(window: int, module: Any, arguments: Any, named: dict[str, Any]) -> None:
    """vLLM applies the window; transformers' Nemotron does not."""
    mask = named["attention_mask"]
    named["attention_mask"] = mask.masked_fill(torch.ones_like(mask).tril(-window).bool(), torch.finfo(mask.dtype).min)


def _config(architecture: Architecture, pattern: str) -> Any:
    """transformers' config, from the architecture or from one layer's view of it."""
    settings = {key: value for key, value in architecture.settings.items() if "." not in key}
    settings |= {key: float(settings[key]) for key in ("layer_norm_epsilon", "routed_scaling_factor")}
    defaults = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 128, "conv_kernel": 4}
    sizes = {key: whole_number(architecture.config.get(key)) or size for key, size in architecture.sizes_by_key.items()}
    return nemotron_h.NemotronHConfig(
        **settings | shared_sizes(architecture) | sizes,
        **{key: architecture.number(key, default) for key, default in (defaults | {"n_routed_experts": 8}).items()},
        hybrid_override_pattern=pattern,
        moe_latent_size=architecture.number("moe_latent_size", 0, least=0) or None,
        use_conv_bias=architecture.flag("use_conv_bias", True),
        use_mamba_kernels=False,
    )


def _mixer(architecture: Architecture, sublayer: Sublayer, config: Any) -> Any:
    if sublayer.kind == "mamba":
        mamba = _mamba(config)
        mamba.forward = partial(_run_mamba, mamba)
        return mamba
    if sublayer.kind == "attention":
        attention = nemotron_h.NemotronHAttention(config, 0)
        if window := sliding_window(config.sliding_window):
            attention.register_forward_pre_hook(partial(_mask_the_window, window), with_kwargs=True)
        return attention
    if sublayer.kind == "mlp":
        return nemotron_h.NemotronHMLP(config)
    moe = nemotron_h.NemotronHMoE(config)
    if f"{sublayer.name}.shared_experts.up_proj" not in architecture.matrices:
        del moe.shared_experts
        moe.shared_experts = torch.zeros_like
    return moe


def build(architecture: Architecture) -> Any:
    """Return the empty model. Each mixer is built anew, since a layer may have sizes of its own."""
    pattern = "".join(_PATTERN[sublayer.kind] for sublayer in architecture.sublayers)
    model = from_config(_config(architecture, pattern))
    for layer, sublayer in zip(model.model.layers, architecture.sublayers, strict=True):
        own = architecture.for_layer(sublayer.name.removesuffix(".mixer"))
        with torch.device("meta"):
            layer.mixer = _mixer(own, sublayer, model.config if own is architecture else _config(own, pattern))
    return model.eval()
