"""Write GPTQ in forms that the corpus lacks, straight from the format's description."""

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


def repack_gptq(dense, folder, bits=4, group_size=64, symmetric=True, v2=False, act_order=None):
    """Returns the values that each matrix should decode to."""
    values, truth = decoded(dense), {}
    writable_copy(dense, folder)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if "_proj" in name]:
            del tensors[name]
        for name in (name for name in values if name.endswith("_proj")):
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
