"""transformers' layers for each family, built empty, and how each part of a layer is called.

Only the settings named here reach transformers. A config can also name code to fetch and run, as a kernel or a class.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

import torch

from ckptfix.models.architecture import Architecture, invalid_setting
from ckptfix.storage.documents import Document, whole_number

Call = Callable[[Any, torch.Tensor, Any], torch.Tensor]
"""Runs a module on [batch, length, hidden]. Attention hands its keys and values to the third argument, a cache."""


class Layers(Protocol):
    """Builds a family's modules with no weights in them."""

    has_bf16_router: bool
    """Whether engines choose the experts from router logits in bf16."""

    def norm(self) -> Any:
        """Return a norm over the hidden size."""

    def module(self, index: int, longest: int) -> tuple[Any, Call]:
        """Return the module of this sublayer, for prompts up to this long, and how to call it."""

    def activation(self, experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return the activation of transformers' experts module. It takes gate and up interleaved."""


def causal_mask(hidden: torch.Tensor, window: int | None = None) -> torch.Tensor:
    """Return the additive mask that hides later tokens, and those outside the window."""
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    back = positions[:, None] - positions
    visible = (back >= 0) & (back < (window or len(positions)))
    mask = torch.zeros(back.shape, device=hidden.device).masked_fill(~visible, torch.finfo(torch.float32).min)
    return mask[None, None]


def sliding_window(value: Any) -> int | None:
    """Return the setting as a number of tokens, or refuse it."""
    window = whole_number(value)
    if value is not None and (window is None or window < 1):
        raise invalid_setting("sliding_window", value, "a whole number, at least 1")
    return window


def attention_sizes(architecture: Architecture) -> Document:
    """Return the keywords for attention that transformers' configs share."""
    heads = architecture.number("num_attention_heads")
    return {
        "hidden_size": architecture.sizes["hidden"],
        "num_attention_heads": heads,
        "num_key_value_heads": architecture.number("num_key_value_heads", heads),
        "head_dim": architecture.number(
            "head_dim", architecture.number("attention_head_dim", architecture.sizes["hidden"] // heads or 1)
        ),
        "attn_implementation": "eager",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def build_layers(architecture: Architecture, settings: Document) -> Layers:
    """Build the layers of a family that has them. `settings` are as `Family.settings` gives them."""
    assert architecture.family.layers_module is not None
    layers: Layers = import_module(architecture.family.layers_module).build(architecture, settings)
    return layers
