"""Write GPTQ and compressed-tensors in forms that the corpus lacks, straight from the formats' descriptions."""

import torch

from tests.support import decoded, editing_json, editing_tensors, writable_copy


def _pack(codes, bits):
    """Along the first axis."""
    shifts = torch.arange(0, 32, bits)[None, :, None]
    return (codes.long().reshape(-1, 32 // bits, codes.shape[1]) << shifts).sum(1).to(torch.int32)


def _quantize(weights, bits, size, symmetric, shuffled):
    columns, top = weights.shape[1], 2**bits - 1
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(int(weights.abs().sum() * 1000)))
    groups = (order if shuffled else torch.arange(columns)) // (size if size > 0 else columns)
    members = [weights[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([bound(member, 1) for member in members], 1) for bound in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) // 2) if symmetric else (-low / scales).round().clamp(1, top)
    codes = ((weights / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups


def repack_gptq(dense, folder, bits=4, group_size=64, symmetric=True, v2=False, act_order=None, only="_proj"):
    """Returns the values that each matrix should decode to."""
    values, truth = decoded(dense), {}
    writable_copy(dense, folder)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if "_proj" in name and only in name]:
            del tensors[name]
        for name in (name for name in values if name.endswith("_proj") and only in name):
            codes, scales, zeros, groups = _quantize(
                values[name], bits, group_size, symmetric, name.endswith(act_order or "?")
            )
            truth[name] = (codes - zeros[:, groups]) * scales[:, groups]
            tensors[f"{name}.qweight"], tensors[f"{name}.qzeros"] = (
                _pack(codes.T, bits),
                _pack(zeros - int(not v2), bits).T,
            )
            tensors[f"{name}.scales"], tensors[f"{name}.g_idx"] = scales.T.half(), groups.int()
            if f"{name}.bias" in values:
                tensors[f"{name}.bias"] = values[f"{name}.bias"].bfloat16()
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": group_size,
            "sym": symmetric,
            "desc_act": bool(act_order),
            "checkpoint_format": "gptq_v2" if v2 else "gptq",
        }
    return truth


def _fp4(weights, scales):
    """The packed codes nearest to the weights under these scales, and their values."""
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    steps = scales.repeat_interleave(weights.shape[1] // scales.shape[1], 1)
    codes = ((weights / steps).abs()[..., None] - grid).abs().argmin(-1)
    nibbles = (codes + 8 * (weights < 0)).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, grid[codes] * weights.sign() * steps


def _compressed(weights, scheme, group_size):
    """One matrix's tensors by their suffixes, and the values that they stand for."""
    largest = weights.unflatten(1, (-1, group_size)).abs().amax(2)
    if scheme == "mxfp4":
        exponents = (largest / 6).log2().ceil()
        packed, values = _fp4(weights, exponents.exp2())
        return {"weight_packed": packed, "weight_scale": (exponents + 127).to(torch.uint8)}, values
    if scheme == "nvfp4":
        inverse = torch.tensor([2.0**13])  # Fused matrices share it.
        scales = (largest / 6 * inverse).to(torch.float8_e4m3fn)
        packed, values = _fp4(weights, scales.float() / inverse)
        return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": inverse}, values
    scales = (largest / 7.5).bfloat16()
    steps = scales.float().repeat_interleave(group_size, 1)
    codes = (weights / steps).round().clamp(-8, 7)
    parts = {
        "weight_packed": _pack(codes.T + 8, 4).T,
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }
    return parts, codes * steps


def repack_compressed_tensors(dense, folder, scheme, group_size):
    """Weight-only int4, mxfp4 or nvfp4, as llm-compressor lays it out. Returns the values of each matrix."""
    values, truth = decoded(dense), {}
    writable_copy(dense, folder)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if "_proj" in name]:
            del tensors[name]
        for name in (name for name in values if name.endswith("_proj")):
            parts, truth[name] = _compressed(values[name], scheme, group_size)
            tensors |= {f"{name}.{suffix}": part for suffix, part in parts.items()}
            if f"{name}.bias" in values:
                tensors[f"{name}.bias"] = values[f"{name}.bias"].bfloat16()
    weights = {
        "num_bits": 4,
        "type": "int" if scheme == "int4" else "float",
        "symmetric": True,
        "group_size": group_size,
    }
    weights["strategy"] = "tensor_group" if scheme == "nvfp4" else "group"
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized" if scheme == "int4" else f"{scheme}-pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head", *(name for name in values if name.endswith((".router", ".gate")))],
        }
    return truth
