"""Full-size checkpoints that take no disk: true headers over sparse files."""

import math
import re
from unittest import mock

import ckptfix
from benchmarks.checkpoints import GPT_OSS, NANO_PATTERN, NEMOTRON, QUANTIZATION_CONFIGS
from benchmarks.many_tensors import nemotron_tensors, write_sparse
from ckptfix.models import family_of
from ckptfix.operations import convert, planning
from ckptfix.operations.loading import load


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


def with_other_experts(tensors, layout):
    """OpenAI's gpt-oss with its experts as `e5m2`, as `lists` of bf16 linears, or as lists of `gptq` ones."""
    changed = {name: entry for name, entry in tensors.items() if not name.endswith(("_blocks", "_scales"))}
    for name, (_, shape) in tensors.items():
        if not name.endswith("_blocks"):
            continue
        module, (experts, rows, *_) = name.removesuffix("_blocks"), shape
        if layout == "e5m2":
            changed[module] = ("F8_E5M2", [experts, 2880, rows])
            continue
        del changed[f"{module}_bias"]
        parts = {"weight": ("BF16", [rows, 2880])}
        if layout == "gptq":
            parts = {"qweight": ("I32", [360, rows]), "qzeros": ("I32", [45, rows // 8]), "scales": ("F16", [45, rows])}
        parts["bias"] = ("BF16", [rows])
        changed |= {f"{module}s.{expert}.{part}": entry for expert in range(experts) for part, entry in parts.items()}
    router = ".router." if layout == "e5m2" else ".router.linear."
    return {name.replace(".router.", router): entry for name, entry in changed.items()}


def original_tensors(layers, experts):
    """OpenAI's `original/` folder."""
    block = {"attn.norm.scale": [2880], "mlp.norm.scale": [2880], "attn.sinks": [64]}
    for name, shape in {"attn.qkv": [5120, 2880], "attn.out": [2880, 4096], "mlp.gate": [experts, 2880]}.items():
        block |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, rows in (("mlp.mlp1", 5760), ("mlp.mlp2", 2880)):
        block |= {f"{name}_weight.blocks": [experts, rows, 90, 16], f"{name}_weight.scales": [experts, rows, 90]}
        block[f"{name}_bias"] = [experts, rows]
    shapes = {f"block.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    shapes |= {"embedding.weight": [201088, 2880], "unembedding.weight": [201088, 2880], "norm.scale": [2880]}
    return {name: ("U8" if name.endswith((".blocks", ".scales")) else "BF16", shape) for name, shape in shapes.items()}


def deci_tensors(config):
    """Llama-Nemotron, whose layers each have their own width, and may have no attention."""
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes = {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}
    for index, block in enumerate(config["block_configs"]):
        inner = math.ceil(int(2 * block["ffn"]["ffn_mult"] * hidden / 3) / 256) * 256
        layer = {"post_attention_layernorm": [hidden], "mlp.down_proj": [hidden, inner]}
        layer |= {f"mlp.{role}_proj": [inner, hidden] for role in ("gate", "up")}
        if not block["attention"]["no_op"]:
            keys = hidden // block["attention"]["n_heads_in_group"]
            layer |= {f"self_attn.{role}_proj": [keys if role in "kv" else hidden, hidden] for role in "qkvo"}
            layer["input_layernorm"] = [hidden]
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


def in_fp8(tensors, scaling):
    """Every projection by `channel`, as compressed-tensors has it, or by `block`, as the fp8 method does."""
    changed = dict(tensors)
    for name in filter(re.compile(r".*_proj\.weight").fullmatch, tensors):
        shape = tensors[name][1]
        changed[name] = ("F8_E4M3", shape)
        if scaling == "block":
            changed[f"{name}_scale_inv"] = ("F32", [math.ceil(size / 128) for size in shape])
        else:
            changed[f"{name}_scale"] = ("BF16", [shape[0], 1])
    return changed


def beside_a_vision_tower(tensors, hidden):
    """As Nemotron VL has them, with the blocks of a ViT-H."""
    block = {"attn.qkv": [3840, 1280], "attn.proj": [1280, 1280], "mlp.fc1": [5120, 1280], "mlp.fc2": [1280, 5120]}
    block |= {"norm1": [1280], "norm2": [1280]}
    shapes = {"mlp1.0.weight": [5120], "mlp1.1.weight": [20480, 5120], "mlp1.3.weight": [hidden, 20480]}
    for index in range(32):
        for name, shape in block.items():
            module = f"vision_model.radio_model.model.blocks.{index}.{name}"
            shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    towers = {name: ("BF16", shape) for name, shape in shapes.items()}
    return {f"language_model.{name}": entry for name, entry in tensors.items()} | towers


def lightning_tensors(config, shapes):
    layers = [
        (f"backbone.layers.{n}", f"backbone.layers.{{L}} {kind}") for n, kind in enumerate(config["layers_block_type"])
    ]
    tensors = dict(shapes["top"])
    for prefix, key in [*layers, ("mtp.layers.0",) * 2, ("mtp.layers.1",) * 2]:
        for name, entry in shapes[key].items():
            tensors |= {f"{prefix}.{name.replace('{E}', str(expert))}": entry for expert in range(shapes["experts"])}
    return tensors


def _with_modelopt_experts(tensors):
    changed = {name: entry for name, entry in tensors.items() if not name.endswith(("_blocks", "_scales"))}
    for name in (name for name in tensors if name.endswith("_blocks")):
        module, (experts, rows, *_) = name.removesuffix("_blocks"), tensors[name][1]
        changed |= {module: ("U8", [experts, 1440, rows]), f"{module}_weight_scale": ("F8_E4M3", [experts, 180, rows])}
        changed |= {f"{module}_{scale}": ("F32", []) for scale in ("weight_scale_2", "input_scale")}
    return changed


def _with_onecomp_experts(tensors):
    changed = {name: entry for name, entry in tensors.items() if ".experts." not in name}
    parts = {"qweight": ("I32", [360, 2880]), "qzeros": ("I32", [45, 360]), "scales": ("F16", [45, 2880])}
    parts["bias"] = ("BF16", [2880])
    for name in (name for name in tensors if name.endswith("down_proj_blocks")):
        for expert in range(tensors[name][1][0]):
            module = f"{name.removesuffix('down_proj_blocks')}{expert}"
            changed |= {
                f"{module}.{role}_proj.{part}": parts[part] for role in ("gate", "up", "down") for part in parts
            }
    return changed


def _gpt_oss_like(size, layout, layers):
    layers = layers or {"20b": 24, "120b": 36}[size]
    config = GPT_OSS | {"num_hidden_layers": layers, "num_local_experts": {"20b": 32, "120b": 128}[size]}
    config["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
    label, tensors = QUANTIZATION_CONFIGS[layout], gpt_oss_tensors(config)
    if layout == "nvfp4":
        label, tensors = label | {"ignore": ["lm_head", "*self_attn*", "*router*"]}, _with_modelopt_experts(tensors)
    if layout == "gptq":
        label, tensors = label | {"dynamic": {"-:.*self_attn.*": {}}}, _with_onecomp_experts(tensors)
    return config | {"quantization_config": label}, tensors


def _nano_like(layers):
    config = NEMOTRON | {"hybrid_override_pattern": NANO_PATTERN[:layers], "num_hidden_layers": layers or 52}
    tensors = nemotron_tensors(family_of(config).architecture(config), lambda name: name != "lm_head", kv_scales=False)
    return config | {"quantization_config": QUANTIZATION_CONFIGS["nvfp4"]}, tensors


def published_like(name, folder, layers=None):
    """`20b` or `120b` as `mxfp4`, ModelOpt's `nvfp4` or `gptq`, such as `20b-nvfp4`; or `nano-nvfp4`."""
    size, _, layout = name.partition("-")
    config, tensors = _nano_like(layers) if size == "nano" else _gpt_oss_like(size, layout, layers)
    return write_sparse(folder, config | {"dtype": "bfloat16", "tie_word_embeddings": False}, tensors)


def planned(source, destination, **options):
    """A dry run from the headers, as for a Hub repository: the values here are all zero."""
    with mock.patch.object(planning, "load", lambda source, order, **_: load(source, order, headers_only=True)):
        return ckptfix.convert(source, destination, dry_run=True, **options)


def converted(source, destination, **options):
    """The stand-in for what `convert` would write."""
    plans = []

    def keeping(*arguments):
        plans.append(planning.plan_conversion(*arguments))
        return plans[-1]

    with mock.patch.object(convert, "plan_conversion", keeping):
        report = planned(source, destination, **options)
    assert report.ok, report.findings
    checkpoint = plans[0].candidate.checkpoint
    tensors = {name: (array.dtype, array.shape) for name, array in checkpoint.tensors.items()}
    return write_sparse(destination, checkpoint.config, tensors)
