"""Nemotron-H as engines run it, which is not quite as transformers does."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h

from ckptfix.models.architecture import Architecture, Sublayer
from ckptfix.models.modules import from_config, shared_sizes, sliding_window
from ckptfix.storage.documents import whole_number

_CHUNK = 64
# Older releases have no letter for an MLP. It is called as experts are, and every mixer is replaced.
_PATTERN = {"mamba": "M", "attention": "*", "moe": "E", "mlp": "E"}


def _scan(added: torch.Tensor, decays: torch.Tensor, writes: torch.Tensor, reads: torch.Tensor) -> torch.Tensor:
    """Mamba-2's recurrence, a chunk at a time. Each tensor is [batch, groups, heads of a group or 1, tokens, ...]."""
    state = added.new_zeros(*added.shape[:3], writes.shape[-1], added.shape[-1])
    outputs = []
    for start in range(0, added.shape[3], _CHUNK):
        values, decay, write, read = (part[:, :, :, start : start + _CHUNK] for part in (added, decays, writes, reads))
        # From each column's token to each row's. A difference of two running sums would lose its digits.
        kept = decay.expand(*decay.shape[:-1], decay.shape[-2]).tril(-1).cumsum(-2).exp().tril()
        kept_of_state = decay.cumsum(-2).exp()
        outputs.append((kept * (read @ write.mT)) @ values + kept_of_state * (read @ state))
        state = kept_of_state[..., -1:, :] * state + write.mT @ (kept[..., -1, :, None] * values)
    return torch.cat(outputs, 3)


def _run_mamba(module: Any, hidden: torch.Tensor, **unused: Any) -> torch.Tensor:
    """transformers clamps the time step, as engines do not. Its older scans are wrong, or take gigabytes."""
    groups, width = module.n_groups, module.intermediate_size
    gate, mixed, steps = module.in_proj(hidden).split([width, module.conv_dim, module.num_heads], -1)
    kernel = module.conv1d.weight
    padded = functional.pad(mixed.mT, (kernel.shape[-1] - 1, 0))
    mixed = ACT2FN[module.activation](functional.conv1d(padded, kernel, module.conv1d.bias, groups=len(kernel))).mT
    values, writes, reads = mixed.split([width, groups * module.ssm_state_size, groups * module.ssm_state_size], -1)

    def by_head(part: torch.Tensor, heads: int = module.num_heads) -> torch.Tensor:
        return torch.unflatten(part, -1, (groups, heads // groups, -1)).movedim(1, 3)

    steps = functional.softplus(steps + module.dt_bias)
    decays = -module.A_log.exp() * steps
    scanned = _scan(by_head(values) * by_head(steps), by_head(decays), by_head(writes, groups), by_head(reads, groups))
    skipped = values * module.D.repeat_interleave(module.head_dim)
    output: torch.Tensor = module.out_proj(module.norm(scanned.movedim(3, 1).flatten(2) + skipped, gate))
    return output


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
        mamba = nemotron_h.NemotronHMamba2Mixer(config, layer_idx=0)
        mamba.forward = partial(_run_mamba, mamba)
        return mamba
    if sublayer.kind == "attention":
        attention = nemotron_h.NemotronHAttention(config, 0)
        for role, linear in attention.named_children():
            if architecture.matrices[f"{sublayer.name}.{role}"].has_bias:  # NVIDIA's own code has them.
                linear.bias = torch.nn.Parameter(torch.empty(linear.out_features))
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
