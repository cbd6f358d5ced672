"""Decode what vLLM loaded on one rank, and compare it with that rank's share of the whole model.

The decoders and the slicing here share no code with ckptfix, so a mistake made alike in its writer and reader shows.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from ckptfix.storage.documents import section
from tests.engines.cpu_loader import LoadedRank, load_rank

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
TWO_BF16_ROUNDINGS = 2**-7
# vLLM registers these for every checkpoint, and has defaults for them or never reads them.
OPTIONAL = re.compile(r"attn\.(q|k|v|prob)_(scale|zero_point)$|weight_shape$|g_idx")
WEIGHT_ONLY = re.compile("W4A16_NVFP4|W8A16_FP8|'input_activations': None")
ROW_SPLIT = ("o_proj", "out_proj", "down_proj")

Comparison = tuple[str, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Place:
    rank: int
    tp: int
    dp: int = 1
    ep: bool = False


def misplacements(checkpoint: Path, dense: Path, place: Place, sm: int) -> list[str]:
    """What is wrong on this rank, given `dense`: the same model as bf16, at its original sizes."""
    config = json.loads((checkpoint / "config.json").read_text())
    whole = {name: value.float() for file in dense.glob("*.safetensors") for name, value in load_file(file).items()}
    loaded = load_rank(checkpoint, tp=place.tp, dp=place.dp, ep=place.ep, rank=place.rank, sm=sm)
    parameters = {name.replace(".routed_experts", ""): value for name, value in loaded.parameters.items()}
    method = config.get("quantization_config", {})
    comparisons = [*_experts(parameters, whole, config, method, place), *_linears(parameters, whole, config, place)]
    return [
        *(f"wrong values: {name}" for name, held, share in comparisons if not _holds(held, share)),
        *(f"unfilled: {name}" for name in unfilled(loaded, method)),
        *(f"unused: {key}" for key in loaded.unused_keys if not _belongs_elsewhere(key, config, place)),
    ]


def outcome(checkpoint: Path, **deployment: object) -> tuple[str | None, str]:
    """Why vLLM fails to load this rank, or None if it fills every parameter; and the experts' kernel class."""
    method = json.loads((checkpoint / "config.json").read_text()).get("quantization_config", {})
    try:
        loaded = load_rank(checkpoint, **deployment)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300], ""
    return next(unfilled(loaded, method), None), next(iter(loaded.moe_kernels.values()), "")


def _holds(held: torch.Tensor, share: torch.Tensor) -> bool:
    """Whether `held` is `share`, followed by nothing but zeros along each axis."""
    if any(have < need for have, need in zip(held.shape, share.shape, strict=True)):
        return False
    expected = torch.zeros(held.shape)
    expected[tuple(slice(size) for size in share.shape)] = share
    return torch.allclose(held.float(), expected, rtol=TWO_BF16_ROUNDINGS, atol=0)


def unfilled(loaded: LoadedRank, method: dict) -> Iterator[str]:
    for name, mask in loaded.unfilled.items():
        # vLLM zeroes MXFP4's padding, and the biases that GPTQ's experts always have.
        is_padding = method.get("quant_method") == "mxfp4" or ("mxfp4" in str(method) and not mask.all())
        is_zeroed = is_padding or ("gptq" in str(method) and name.endswith("_bias"))
        label = section(method.get("quantization", method), "quantized_layers").get(name.rpartition(".")[0], method)
        unread = name.endswith(("input_scale", "input_global_scale")) and WEIGHT_ONLY.search(str(label))
        if not ((is_zeroed and not loaded.parameters[name][mask].any()) or unread or OPTIONAL.search(name)):
            yield name


def _local_experts(config: dict, place: Place) -> range:
    count = config.get("n_routed_experts") or config["num_local_experts"]
    each = count // (place.tp * place.dp)
    return range(place.rank * each, (place.rank + 1) * each) if place.ep else range(count)


def _belongs_elsewhere(key: str, config: dict, place: Place) -> bool:
    """To the draft model, or to another rank."""
    expert = re.search(r"\.experts\.(\d+)\.", key)
    if key.startswith("mtp.") or (expert and int(expert[1]) not in _local_experts(config, place)):
        return True
    return key.endswith("w2_bias") and place.rank > 0 and not place.ep


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    data = packed.contiguous().view(torch.uint8).long()
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _decode(parts: dict[str, torch.Tensor], method: dict, width: int) -> torch.Tensor:
    """The [out, in] matrix that one module's parameters stand for; `width` is the size of `in`."""
    weight = parts["weight_packed"] if "weight_packed" in parts else parts["weight"]
    if weight.dtype == torch.bfloat16:
        return weight.float()
    scale = parts["weight_scale"]
    if method["quant_method"] == "mxfp4":
        values, scale = FP4[_unpack(weight, 4)], torch.exp2(scale.float() - 127)
    elif weight.dtype == torch.uint8:
        values, scale = FP4[_unpack(weight, 4)], scale.float() * parts["weight_scale_2"].max()
    elif method.get("dtype") == "float4e2m1":
        values = FP4[_unpack(weight, 4)]
    else:
        bits = 32 * weight.shape[1] // width
        values = _unpack(weight, bits) - 2 ** (bits - 1)
        if "weight_zero_point" in parts:
            zeros = _unpack(parts["weight_zero_point"].T, bits).T - 2 ** (bits - 1)
            values = values - zeros.repeat_interleave(width // zeros.shape[1], 1)
    return values * scale.float().repeat_interleave(values.shape[1] // scale.shape[1], 1)


def _under(parameters: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): value for name, value in parameters.items() if name.startswith(prefix)}


def _experts(parameters: dict, whole: dict, config: dict, method: dict, place: Place) -> Iterator[Comparison]:
    ranks, rank = (1, 0) if place.ep else (place.tp * place.dp, place.rank)
    gated = config["model_type"] == "gpt_oss"
    width = config["intermediate_size" if gated else "moe_intermediate_size"] // ranks
    if method.get("quant_method") == "mxfp4":
        width = -(-width // 32) * 32
    columns = slice(rank * width, (rank + 1) * width)
    rows = slice(2 * columns.start, 2 * columns.stop) if gated else columns
    hidden = config.get("moe_latent_size") or config["hidden_size"]
    blocks = {name.partition(".w13_")[0] for name in parameters if ".w13_" in name}
    assert blocks, "vLLM built no experts"
    for block in sorted(blocks):
        for local, expert in enumerate(_local_experts(config, place)):
            first, second = (
                {name: value[local] for name, value in _under(parameters, f"{block}.{matrix}_").items()}
                for matrix in ("w13", "w2")
            )
            if not gated and "weight_packed" in first and len(first["weight_scale"]) != width:
                # Older releases hold integer experts as [in, out].
                first, second = ({name: value.t() for name, value in parts.items()} for parts in (first, second))
            label = f"{block}.{expert}"
            if gated:
                up, down = whole[f"{block}.gate_up_proj"][expert].T, whole[f"{block}.down_proj"][expert].T
                yield f"{label}.w13_bias", first["bias"], whole[f"{block}.gate_up_proj_bias"][expert, rows]
                # The ranks' outputs are summed, so only one of them may add the bias.
                yield f"{label}.w2_bias", second["bias"], whole[f"{block}.down_proj_bias"][expert] * (rank == 0)
            else:
                stored = label.replace("model.", "backbone.", 1)
                up, down = whole[f"{stored}.up_proj.weight"], whole[f"{stored}.down_proj.weight"]
            yield f"{label}.w13", _decode(first, method, hidden), up[rows]
            yield f"{label}.w2", _decode(second, method, width), down[:, columns]


def _linears(parameters: dict, whole: dict, config: dict, place: Place) -> Iterator[Comparison]:
    rank, method = place.rank % place.tp, config.get("quantization_config", {})
    modules = {name.rpartition(".")[0] for name in parameters if re.search(r"_proj\.weight(_packed)?$", name)}
    assert modules, "vLLM built no linear layers"
    for module in sorted(modules):
        gated = config["model_type"] == "gpt_oss"
        stored = module.replace(".attn.", ".self_attn.") if gated else module.replace("model.", "backbone.", 1)
        width = config["hidden_size"]
        if module.endswith("qkv_proj"):
            kv_ranks = min(place.tp, config["num_key_value_heads"])
            q, k, v = (whole[stored.replace("qkv", letter) + ".weight"] for letter in "qkv")
            kv_shares = (matrix.chunk(kv_ranks)[rank * kv_ranks // place.tp] for matrix in (k, v))
            share = torch.cat([q.chunk(place.tp)[rank], *kv_shares])
        elif module.endswith("latent_proj"):
            share = whole[f"{stored}.weight"]
            width = config["moe_latent_size"] if "fc2" in module else width
        elif module.endswith("in_proj"):
            inner = config["mamba_num_heads"] * config["mamba_head_dim"]
            state = config["n_groups"] * config["ssm_state_size"]
            sections = whole[f"{stored}.weight"].split([inner, inner, state, state, config["mamba_num_heads"]])
            share = torch.cat([section.chunk(place.tp)[rank] for section in sections])
        else:
            axis = int(module.endswith(ROW_SPLIT))
            shared = ".shared_experts." in module
            size = config["moe_shared_expert_intermediate_size"] if shared else whole[f"{stored}.weight"].shape[axis]
            each = size // place.tp
            share = whole[f"{stored}.weight"].movedim(axis, 0)[rank * each : (rank + 1) * each].movedim(0, axis)
            width = each if axis else width
        yield module, _decode(_under(parameters, f"{module}."), method, width), share
