"""Every known fault, as an edit that fits any producer's checkpoint. Each gives the code and a name to expect."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from ckptfix.formats.definitions import cutlass_swizzle
from tests.support import editing_json, editing_tensors, reshard, tensors_of
from tests.validators.victim import octets

FAULTS = {}
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Fault:
    plant: object
    kinds: tuple[str, ...]
    """Words that the checkpoint's name must have one of; empty for any."""
    needs_reference: bool


def fault(*kinds, needs_reference=False):
    def register(plant):
        FAULTS[plant.__name__] = Fault(plant, kinds, needs_reference)
        return plant

    return register


# Files


@fault()
def lfs_pointer(victim):
    (victim.folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    return "lfs-pointer", "model.safetensors"


@fault()
def short_shard(victim):
    shard = victim.folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    return "shard-truncated", shard.name


@fault()
def index_entry_deleted(victim):
    with editing_json(reshard(victim.folder) / INDEX) as index:
        del index["weight_map"][victim.down.codes.origin]
    return "index-mismatch", victim.down.codes.origin


@fault()
def name_twice(victim):
    name, tensors = victim.down.codes.origin, tensors_of(victim.folder)
    save_file({name: torch.zeros_like(tensors[name])}, victim.folder / "model-extra.safetensors")
    return "tensor-duplicate", name


@fault()
def tensor_absent(victim):
    with victim.tensors() as tensors:
        del tensors[victim.down.codes.origin]
    return "tensor-missing", victim.down.codes.origin


@fault()
def tokenizer_absent(victim):
    (victim.folder / "tokenizer.json").unlink()
    return "side-file-missing", "tokenizer.json"


@fault("gptoss")
def tool_call_token_absent(victim):
    (victim.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [200002]}))
    return "stop-token-missing", "eos_token_id"


# Names and shapes


@fault()
def other_spelling(victim):
    name = victim.down.codes.origin
    with victim.tensors() as tensors:
        tensors[f"_orig_mod.{name}"] = tensors.pop(name)
    return "tensor-misnamed", f"_orig_mod.{name}"


@fault()
def leftover(victim):
    name = f"{victim.attention}.q_proj.weight_quantizer._amax"
    with victim.tensors() as tensors:
        tensors[name] = torch.ones(1)
    return "tensor-leftover", name


@fault()
def unknown_tensor(victim):
    with victim.tensors() as tensors:
        tensors["adapter.weight"] = torch.ones(4)
    return "tensor-unexpected", "adapter.weight"


@fault()
def scale_of_the_wrong_shape(victim):
    name = victim.query.scales.origin
    with victim.tensors() as tensors:
        tensors[name] = tensors[name][:-1, :-1]
    return "tensor-shape", name


@fault("nvfp4")
def scale_of_the_wrong_dtype(victim):
    name = victim.query.scales.origin
    with victim.tensors() as tensors:
        tensors[name] = tensors[name].float()
    return "scale-encoding", name


# Values


@fault("nvfp4")
def nan_block_scale(victim):
    with victim.stored(victim.down.scales) as scales:
        octets(scales)[1, 1] = 0x7F
    return "scale-not-finite", victim.down.scales.origin


@fault("nvfp4")
def negative_block_scale(victim):
    with victim.stored(victim.down.scales) as scales:
        octets(scales)[1, 1] |= 0x80
    return "scale-negative", victim.down.scales.origin


@fault("nvfp4")
def nan_global_scale(victim):
    with victim.stored(victim.down.global_scale) as scale:
        scale.fill_(float("nan"))
    return "scale-not-finite", victim.down.global_scale.origin


@fault("modelopt")
def tiny_input_scale(victim):
    with victim.stored(victim.down.input_scale) as scale:
        scale.fill_(1e-42)
    return "scale-degenerate", victim.down.input_scale.origin


@fault("kvcast", "gptq-nvfp4")
def input_scale_absent(victim):
    with victim.tensors() as tensors:
        del tensors[victim.down.input_scale.origin]
    return "input-scale-missing", victim.down.input_scale.origin


@fault("nvfp4")
def input_scale_copied(victim):
    ups, downs = (map(victim.matrix, victim.block.matrices(role)) for role in ("up_proj", "down_proj"))
    with victim.tensors() as tensors:
        tensors |= {
            down.input_scale.origin: tensors[up.input_scale.origin] for up, down in zip(ups, downs, strict=True)
        }
    return "input-scale-copied", victim.down.input_scale.origin


@fault("nvfp4")
def fused_global_scales_differ(victim):
    with victim.stored(victim.query.global_scale) as scale:
        scale *= 2
    return "scale-not-shared", victim.query.global_scale.origin


@fault("nvfp4")
def global_scale_inverted(victim):
    with victim.stored(victim.down.global_scale) as scale:
        scale.reciprocal_()
    return "scale-inverted", victim.down.global_scale.origin


@fault("onecomp")
def zero_points_under_the_other_label(victim):
    with victim.tensors() as tensors:
        tensors |= {name: words + 0x11111111 for name, words in tensors.items() if name.endswith("qzeros")}
    return "zero-point-convention", "checkpoint_format"


@fault("onecomp")
def act_order(victim):
    name = victim.down.codes.origin.replace("qweight", "g_idx")
    with victim.tensors() as tensors:
        tensors[name] = tensors[name].flip(0)
    return "act-order", name


@fault()
def nan_in_a_dense_tensor(victim):
    with victim.tensors() as tensors:
        tensors["lm_head.weight"][5, 5] = float("nan")
    return "value-not-finite", "lm_head.weight"


@fault()
def all_zero_expert(victim):
    with victim.stored(victim.down.codes) as codes:
        codes.zero_()
    return "matrix-blank", victim.down.codes.origin


@fault()
def kv_scale_zero(victim):
    name = victim.add_kv_scales()
    with victim.tensors() as tensors:
        tensors[name].zero_()
    return "scale-degenerate", name


@fault()
def kv_scale_far_too_small(victim):
    name = victim.add_kv_scales()
    with victim.tensors() as tensors:
        tensors[name] /= 1000
    return "kv-scale-too-small", name


@fault()
def kv_scale_absent_in_one_layer(victim):
    name = victim.add_kv_scales()
    with victim.tensors() as tensors:
        del tensors[name]
    return "kv-scales-missing", name


@fault()
def experts_are_copies(victim):
    victim.place_experts([0, 1, 2, 3] * 2)
    return "experts-duplicated", victim.block.matrix(5, "down_proj")


# Seen only against a reference


@fault(needs_reference=True)
def kilobyte_overwritten(victim):
    with victim.stored(victim.up.codes) as codes:
        start = victim.random.randrange(octets(codes).numel() - 1024)
        octets(codes).view(-1)[start : start + 1024] = victim.noise(1024)
    return "rows-damaged", victim.up.codes.origin


@fault(needs_reference=True)
def kilobyte_zeroed(victim):
    with victim.stored(victim.query.codes) as codes:
        start = victim.random.randrange(octets(codes).numel() - 1024)
        octets(codes).view(-1)[start : start + 1024] = 0
    return "rows-damaged", victim.query.codes.origin


@fault(needs_reference=True)
def scale_times_1_1(victim):
    scale = victim.down.global_scale or victim.down.scales
    with victim.stored(scale) as stored:
        stored *= 1.1
    return "scale-factor", scale.origin


@fault(needs_reference=True)
def nibbles_swapped(victim):
    with victim.stored(victim.down.codes) as codes:
        octets(codes).copy_(octets(codes) << 4 | octets(codes) >> 4)
    return "nibbles-swapped", victim.down.codes.origin


def _reorder_gate_and_up(victim, order):
    with victim.tensors() as tensors:
        for suffix in ("", "_weight_scale", "_bias"):
            name = f"{victim.block.name}.gate_up_proj{suffix}"
            stored = tensors[name]
            tensors[name] = stored[..., order] if suffix == "_bias" else octets(stored)[..., order].view(stored.dtype)


@fault("gptoss", needs_reference=True)
def gate_and_up_swapped(victim):
    if victim.is_stacked:
        _reorder_gate_and_up(victim, torch.arange(2 * victim.up.shape[0]) ^ 1)
    else:
        with victim.tensors() as tensors:
            for gate in [name for name in tensors if name.startswith(victim.block.name) and "gate_proj" in name]:
                up = gate.replace("gate_proj", "up_proj")
                tensors[gate], tensors[up] = tensors[up], tensors[gate]
    return "gate-up-swapped", victim.up.codes.origin


@fault("gptoss-trained-modelopt", needs_reference=True)
def halves_taken_for_interleaved(victim):
    _reorder_gate_and_up(victim, torch.arange(2 * victim.up.shape[0]).view(-1, 2).T.flatten())
    return "gate-up-misordered", victim.up.codes.origin


@fault("nemotron", needs_reference=True)
def square_matrix_transposed(victim):
    """Transposing the reference's is the same, and leaves the producer's own codes in place."""
    with editing_tensors(victim.reference) as tensors:
        name = f"{victim.attention}.o_proj.weight"
        tensors[name] = tensors[name].T
    return "matrix-transposed", victim.matrix(f"{victim.attention}.o_proj").codes.origin


@fault(needs_reference=True)
def experts_in_another_order(victim):
    victim.place_experts([*range(1, victim.block.count), 0])
    return "experts-reordered", victim.down.codes.origin


@fault("gptoss", needs_reference=True)
def bias_zeroed(victim):
    with victim.stored(victim.down.bias) as bias:
        bias.zero_()
    return "bias-zeroed", victim.down.bias.origin


@fault("gptoss", needs_reference=True)
def bias_not_reordered(victim):
    with victim.stored(victim.up.bias) as bias:
        bias.copy_(bias.flip(0))
    return "bias-misordered", victim.up.bias.origin


@fault("onecomp", needs_reference=True)
def zero_points_off_by_one(victim):
    with victim.tensors() as tensors:
        tensors[victim.down.codes.origin.replace("qweight", "qzeros")] += 0x11111111
    return "zero-point-off-by-one", victim.down.codes.origin


@fault("nvfp4", needs_reference=True)
def block_scales_swizzled(victim):
    with victim.stored(victim.query.scales) as scales:
        octets(scales).copy_(octets(cutlass_swizzle(scales)).view(scales.shape))
    return "scales-swizzled", victim.query.scales.origin


@fault("awq", needs_reference=True)
def norm_not_smoothed(victim):
    name = f"{victim.attention.removesuffix('.mixer')}.norm.weight"
    with victim.tensors() as tensors:
        tensors[name] = tensors_of(victim.reference)[name]
    return "smoothing-unmatched", name


@fault("nemotron", needs_reference=True)
def router_bias_rounded(victim):
    """Only their differences count, and those of the published models lie far from zero."""
    name = victim.block.name.replace("experts", "gate.e_score_correction_bias")
    with editing_tensors(victim.reference) as original, victim.tensors() as tensors:
        original[name] = original[name].float() + 50 + torch.linspace(0, 0.1, len(original[name]))
        tensors[name] = original[name].bfloat16()
    return "router-bias-rounded", name


@fault(needs_reference=True)
def reference_is_another_model(victim):
    with editing_tensors(victim.reference) as tensors:
        tensors |= {name: tensor.flatten().flip(0).view(tensor.shape) for name, tensor in tensors.items()}
    return "reference-mismatch", victim.down.codes.origin


# Config


@fault("modelopt")
def configs_disagree(victim):
    with editing_json(victim.folder / "hf_quant_config.json") as side_file:
        side_file["quantization"]["quant_algo"] = "FP8"
    return "label-conflict", "hf_quant_config.json"


@fault("nvfp4")
def weight_only_labelled_w4a4(victim):
    with victim.tensors() as tensors:
        for name in [name for name in tensors if "input_" in name and name.endswith("scale")]:
            del tensors[name]
    return "weight-only-mislabelled", victim.block.name


@fault("modelopt", "llmcompressor")
def exclude_list_misses_a_dense_module(victim):
    with victim.config() as config:
        config["quantization_config"]["ignore"].remove("lm_head")
    return "exclude-list-wrong", "lm_head"


@fault()
def expert_count_differs(victim):
    with victim.config() as config:
        key = "num_local_experts" if "num_local_experts" in config else "n_routed_experts"
        config[key] = 4
    return "count-mismatch", key


@fault("nemotron")
def mtp_count_differs(victim):
    with victim.config() as config:
        config["num_nextn_predict_layers"] = 1
    return "mtp-count-mismatch", "num_nextn_predict_layers"


@fault(needs_reference=True)
def setting_differs(victim):
    with victim.config() as config:
        key, value = ("swiglu_limit", 5.0) if "num_local_experts" in config else ("mamba_ssm_cache_dtype", "float16")
        config[key] = value
    return "setting-differs", key


@fault(needs_reference=True)
def stop_tokens_gone(victim):
    (victim.reference / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 11]}))
    (victim.folder / "generation_config.json").write_text("{}")
    return "stop-token-missing", "eos_token_id"


@fault()
def impossible_setting(victim):
    with victim.config() as config:
        gpt_oss = [("swiglu_limit", 0), ("swiglu_limit", None), ("swiglu_limit", float("nan")), ("sliding_window", -1)]
        key, value = victim.random.choice(gpt_oss if "num_local_experts" in config else [("mlp_hidden_act", "x")])
        config[key] = value
    return "config-invalid", key


@fault("gptoss")
def float16(victim):
    with victim.config() as config:
        config["dtype"] = "float16"
    return "dtype-float16", "dtype"


@fault("kvcast")
def nvfp4_kv_cache(victim):
    with victim.config() as config, editing_json(victim.folder / "hf_quant_config.json") as side_file:
        config["quantization_config"]["kv_cache_scheme"] = side_file["quantization"]["kv_cache_quant_algo"] = "NVFP4"
    return "kv-cache-unsupported", "kv_cache_quant_algo"


@fault()
def unknown_rotation(victim):
    with victim.config() as config:
        config["quantization_config"]["rotation_config"] = {"algorithm": "hadamard"}
    return "format-unsupported", "rotation_config"
