"""transformers' eager attention over a block of queries at a time. For a long prompt, all its scores are gigabytes."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

_EAGER = "eager_attention_forward"
_BLOCK = 256


def _attend(
    eager: Callable[..., Any],
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *rest: Any,
    **named: Any,
) -> Any:
    """The tensors are [variants, heads, tokens, ...], and the result has its tokens before its heads."""
    has_more_by_token = any(torch.is_tensor(value) and value.ndim > 2 for value in (*rest, *named.values()))
    if query.shape[2] <= _BLOCK or attention_mask is None or has_more_by_token:
        return eager(module, query, key, value, attention_mask, *rest, **named)
    blocks = []
    for start in range(0, query.shape[2], _BLOCK):
        rows = slice(start, start + _BLOCK)
        mask = attention_mask[:1, :, rows]
        seen = (mask > torch.finfo(mask.dtype).min / 2).flatten(0, 2).any(0).nonzero()
        columns = slice(int(seen[0]), int(seen[-1]) + 1)
        variants = zip(query[:, None, :, rows], key[:, None, :, columns], value[:, None, :, columns], strict=True)
        blocks.append(torch.cat([eager(module, *own, mask[..., columns], *rest, **named)[0] for own in variants]))
    return torch.cat(blocks, 1), None


def attend_in_blocks(module: Any) -> None:
    """Have an attention module work so, if it calls the function that transformers keeps beside its class."""
    code = sys.modules[type(module).__module__]
    if "Attention" not in type(module).__name__ or not hasattr(code, _EAGER):
        return
    forward = module.forward

    def in_blocks(*arguments: Any, **named: Any) -> Any:
        with mock.patch.object(code, _EAGER, partial(_attend, getattr(code, _EAGER))):
            return forward(*arguments, **named)

    module.forward = in_blocks
