"""Full-size checkpoints that take no disk: true headers over sparse files."""

import json
import math
import struct

_BYTES = {"BF16": 2, "F32": 4, "U8": 1, "F8_E4M3": 1}


def write_sparse(folder, config, tensors, per_shard=50_000):
    """`tensors` maps each name to its dtype and shape."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    names, placed = list(tensors), {}
    for start in range(0, len(names), per_shard):
        file, header, end = f"model-{start // per_shard:05d}.safetensors", {}, 0
        for name in names[start : start + per_shard]:
            dtype, shape = tensors[name]
            header[name] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end := end + math.prod(shape) * _BYTES[dtype]],
            }
            placed[name] = file
        encoded = json.dumps(header).encode()
        with (folder / file).open("wb") as shard:
            shard.write(struct.pack("<Q", len(encoded)) + encoded)
            shard.truncate(8 + len(encoded) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    return folder


def gpt_oss_tensors(config):
    experts, layer = config["num_local_experts"], {"self_attn.sinks": [64]}
    layer |= {f"{norm}_layernorm.weight": [2880] for norm in ("input", "post_attention")}
    linears = {"q_proj": (4096, 2880), "k_proj": (512, 2880), "v_proj": (512, 2880), "o_proj": (2880, 4096)}
    for name, (rows, columns) in {
        **{f"self_attn.{n}": shape for n, shape in linears.items()},
        "mlp.router": (experts, 2880),
    }.items():
        layer |= {f"{name}.weight": [rows, columns], f"{name}.bias": [rows]}
    for name, rows in (("mlp.experts.gate_up_proj", 5760), ("mlp.experts.down_proj", 2880)):
        layer |= {
            f"{name}_blocks": [experts, rows, 90, 16],
            f"{name}_scales": [experts, rows, 90],
            f"{name}_bias": [experts, rows],
        }
    shapes = {
        f"model.layers.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in layer.items()
    }
    shapes |= {
        "model.embed_tokens.weight": [201088, 2880],
        "lm_head.weight": [201088, 2880],
        "model.norm.weight": [2880],
    }
    return {name: ("U8" if name.endswith(("_blocks", "_scales")) else "BF16", shape) for name, shape in shapes.items()}


def lightning_tensors(config, shapes):
    layers = [
        (f"backbone.layers.{n}", f"backbone.layers.{{L}} {kind}") for n, kind in enumerate(config["layers_block_type"])
    ]
    tensors = dict(shapes["top"])
    for prefix, key in [*layers, ("mtp.layers.0",) * 2, ("mtp.layers.1",) * 2]:
        for name, entry in shapes[key].items():
            tensors |= {f"{prefix}.{name.replace('{E}', str(expert))}": entry for expert in range(shapes["experts"])}
    return tensors


def nemotron_tensors(architecture, is_quantized, kv_scales):
    """W4A4 NVFP4 wherever `is_quantized` says. The shapes are ckptfix's own, which Lightning's real ones check."""
    tensors = {name: ("BF16", slot.shape) for name, slot in architecture.tensors.items()}
    for name, slot in architecture.matrices.items():
        rows, columns = slot.shape
        tensors[f"{name}.weight"] = ("BF16", slot.shape)
        if slot.kind not in ("router", "embedding") and is_quantized(name):
            tensors |= {
                f"{name}.weight": ("U8", (rows, columns // 2)),
                f"{name}.weight_scale": ("F8_E4M3", (rows, columns // 16)),
            }
            tensors |= {f"{name}.weight_scale_2": ("F32", ()), f"{name}.input_scale": ("F32", ())}
    return tensors | {name: ("F32", ()) for name in architecture.kv_scale_names() if kv_scales}
