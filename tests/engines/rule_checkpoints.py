"""The small checkpoints that meet the engines' rules, by name. None needs a producer, so the GPU suite has them too."""

from dataclasses import replace
from functools import partial

import torch
from safetensors.torch import save_file

import ckptfix
from benchmarks.checkpoints import GPT_OSS
from ckptfix.formats.schemes import Fp8, Mxfp4
from ckptfix.mappers.dialects import compressed_tensors, modelopt
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import constant
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.storage.documents import encode_document
from ckptfix.transforms.recoding import regrouped
from ckptfix.transforms.requantizing import requantized
from tests import layouts, stand_ins
from tests.engines.sources import make_source
from tests.support import (
    NEMOTRON,
    editing_json,
    editing_tensors,
    model_of,
    tensors_of,
    torch_tensor,
    writable_copy,
)


def write(planned, folder):
    """Save what one of ckptfix's writers has planned, with none of the padding or regrouping of `convert`."""
    folder.mkdir()
    save_file({name: torch_tensor(array) for name, array in planned.tensors.items()}, folder / "model.safetensors")
    for file, document in planned.documents.items():
        (folder / file).write_bytes(encode_document(document))
    return folder


def source(family, scheme, **settings):
    sglang = {"mamba_n_groups": settings.get("n_groups", 8)} if family == "nemotron" else {}
    return lambda made, folder: make_source(family, scheme, folder, **sglang | settings)


def converted(name, **options):
    def make(made, folder):
        assert ckptfix.convert(made(name), folder, vllm="none", allow_lossy=True, **options).ok
        return folder

    return make


def rewritten(name, dialect=compressed_tensors, change=lambda matrix: matrix, *kinds):
    """In another dialect, with the quantized matrices of these kinds changed."""

    def make(made, folder):
        model = model_of(made(name))
        names = model.names(*kinds) if kinds else list(model.matrices)
        changed = model.mapped(lambda matrix: matrix if matrix.is_dense else change(matrix), names)
        return write(dialect.write(changed), folder)

    return make


def edited(name, edit=lambda tensors, config: None, **settings):
    """A setting of None is taken out."""

    def make(made, folder):
        writable_copy(made(name), folder)
        (folder / "ckptfix.json").unlink(missing_ok=True)
        with editing_tensors(folder) as tensors, editing_json(folder / CONFIG) as config:
            config |= settings
            for key in (key for key, value in settings.items() if value is None):
                del config[key]
            edit(tensors, config)
        return folder

    return make


def in_groups_of(size):
    return partial(regrouped, size=size)


def _dequantized(matrix):
    return Matrix.dense(matrix.decoded("BF16"), matrix.bias)


def _as_fp8(matrix):
    values = torch_tensor(matrix.decoded())
    scale = values.abs().max() / 448
    codes = constant((values / scale).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), "F8_E4M3")
    scales = {"global_scale": constant(scale.numpy(), "F32"), "input_scale": matrix.input_scale}
    return Matrix(Fp8(), codes, **scales)


def weight_only_fp8(matrix):
    """For Mamba's in_proj. Any other matrix is made dense."""
    return replace(_as_fp8(matrix), input_scale=None) if ".in_proj." in matrix.codes.origin else _dequantized(matrix)


def _with_kv_scales(tensors, config):
    tensors |= {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.05) for x in "kv"}
    if config["quantization_config"]["quant_method"] != "mxfp4":
        config["quantization_config"]["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}


def _without_attention_biases(tensors, config):
    for name in [name for name in tensors if ".self_attn." in name and name.endswith(".bias")]:
        del tensors[name]


def _in_act_order(tensors, config):
    name = "backbone.layers.2.mixer.o_proj.g_idx"
    tensors[name] = tensors[name].flip(0)
    config["quantization_config"]["desc_act"] = True


def _one_expert_in_halves(tensors, config):
    """Its scales are repeated, for groups of 32."""
    module = "backbone.layers.1.mixer.experts.1.up_proj"
    tensors |= {
        f"{module}.{part}": tensors[f"{module}.{part}"].repeat_interleave(2, 0) for part in ("scales", "qzeros")
    }
    tensors[f"{module}.g_idx"] = torch.arange(len(tensors[f"{module}.g_idx"]), dtype=torch.int32) // 32


def _in_groups_of_32(tensors, config):
    tensors |= {name: scales[:, ::2] for name, scales in tensors.items() if name.endswith(".weight_scale")}
    config["quantization_config"]["group_size"] = 32


def _by_channel(tensors, config):
    tensors |= {name: scales[:, :1] for name, scales in tensors.items() if name.endswith(".weight_scale")}
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"] |= {"strategy": "channel", "group_size": None}


def in_slices(factor):
    """Cut an NVFP4 in_proj into five. The last slice's global scale is multiplied, and its block scales divided."""

    def edit(tensors, config):
        mixer = "backbone.layers.0.mixer"
        inner, state = (
            config["mamba_num_heads"] * config["mamba_head_dim"],
            config["n_groups"] * config["ssm_state_size"],
        )
        rows = {"z": inner, "x": inner, "B": state, "C": state, "dt": config["mamba_num_heads"]}
        for part in ("weight", "weight_scale", "weight_scale_2", "input_scale"):
            whole = tensors.pop(f"{mixer}.in_proj.{part}")
            pieces = whole.split(list(rows.values())) if whole.ndim else [whole] * len(rows)
            tensors |= {f"{mixer}.{name}_proj.{part}": piece.clone() for name, piece in zip(rows, pieces, strict=True)}
        blocks = tensors[f"{mixer}.dt_proj.weight_scale"]
        tensors[f"{mixer}.dt_proj.weight_scale"] = (blocks.float() / factor).to(blocks.dtype)
        tensors[f"{mixer}.dt_proj.weight_scale_2"] *= factor

    return edit


def _experts_not_excluded(made, folder, mixed):
    model = model_of(made("nemotron"))
    model = model.mapped(_dequantized, model.names("experts"))
    planned = modelopt.write(model.mapped(_as_fp8, model.names("attention")) if mixed else model)
    own = planned.config["quantization_config"]
    one_by_one = [name for name in model.names("experts") if not mixed]
    own["ignore"] = [name for name in own["ignore"] if not name.endswith(".experts")] + one_by_one
    del planned.documents[modelopt.SIDE_FILE]
    return write(planned, folder)


def _wrapped(made, folder, **changes):
    layouts.wrapped(NEMOTRON, folder)
    with editing_json(folder / CONFIG) as config:
        config |= changes
    return folder


def _with_quantized_tower(made, folder):
    _wrapped(made, folder)
    with editing_tensors(folder) as tensors:
        name = next(name for name in tensors if name.startswith("vision_model") and name.endswith("fc1.weight"))
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1.0)}
    return folder


def _puzzle(made, folder, has_code=True, **second_layer):
    """Its second Mamba layer has sizes of its own."""
    settings = {"hybrid_override_pattern": "MM*"}
    other = make_source("nemotron", "bf16", folder.with_name(f"{folder.name}-other"), **settings | second_layer)
    make_source("nemotron", "bf16", folder, **settings, mamba_n_groups=8)
    with editing_tensors(folder) as tensors, editing_json(folder / CONFIG) as config:
        tensors |= {name: value for name, value in tensors_of(other).items() if ".layers.1." in name}
        blocks = [{"block_type": "mamba"}, {"block_type": "mamba", **second_layer}, {"block_type": "attention"}]
        config |= {"model_type": "nemotron_h_puzzle", "architectures": ["NemotronHPuzzleForCausalLM"]}
        config |= {"block_configs": blocks, "auto_map": {"AutoConfig": "own.Config"} if has_code else None}
    return folder


def _with_newer_layer_names(made, folder):
    writable_copy(NEMOTRON, folder)
    with editing_json(folder / CONFIG) as config:
        config["layers_block_type"] = [
            name.replace("mamba", "linear_attention") for name in config["layers_block_type"]
        ]
    return folder


def _as_mxfp4(matrix):
    return requantized(Mxfp4(), matrix)


_ROPE = GPT_OSS["rope_scaling"]
_WHOLE_SHARES = {"moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 256}
RECIPES = {
    "export": source("gpt-oss", "nvfp4"),
    "gptq": source("gpt-oss", "gptq"),
    "gptq-256": source("gpt-oss", "gptq", hidden_size=256),
    "mxfp4": source("gpt-oss", "mxfp4"),
    "dense": source("gpt-oss", "bf16"),
    "dense-5-experts": source("gpt-oss", "bf16", num_local_experts=5),
    "dense-odd": source("gpt-oss", "bf16", intermediate_size=321),
    "dense-1-kv-head": source("gpt-oss", "bf16", num_key_value_heads=1),
    "dense-3-heads": source("gpt-oss", "bf16", num_attention_heads=3, num_key_value_heads=3),
    "plugin": converted("export", to="nvfp4"),
    "plugin-kv": converted("export-kv", to="nvfp4"),
    "export-kv": edited("export", _with_kv_scales),
    "mxfp4-kv": edited("mxfp4", _with_kv_scales),
    "int4": converted("gptq", to="int4"),
    "int4-unpadded": rewritten("gptq"),
    "int4-g32": rewritten("gptq-256", compressed_tensors, in_groups_of(32)),
    "asymmetric": source("gpt-oss", "asymmetric", intermediate_size=256),
    "int4-asymmetric": converted("asymmetric", to="int4"),
    "onecomp": edited("gptq", quantization_config={"quant_method": "mixed_gptq", "bits": 4, "group_size": 64}),
    "no-betas": edited("dense", rope_scaling={key: _ROPE[key] for key in _ROPE if not key.startswith("beta")}),
    "attention-factor": edited("dense", rope_scaling=_ROPE | {"attention_factor": 1.0}),
    "no-attention-biases": edited("dense", _without_attention_biases, attention_bias=False),
    "swiglu": edited("dense", swiglu_limit=0.5, swiglu_alpha=1.0),
    "no-architectures": edited("dense", architectures=None),
    "float32-config": edited("dense", dtype="float32"),
    "nemotron": source("nemotron", "nvfp4"),
    "nemotron-whole-shares": source("nemotron", "nvfp4", **_WHOLE_SHARES),
    "nemotron-208": source("nemotron", "nvfp4", **_WHOLE_SHARES | {"moe_intermediate_size": 208}),
    "nemotron-shared-208": source("nemotron", "nvfp4", **_WHOLE_SHARES | {"moe_shared_expert_intermediate_size": 208}),
    "nemotron-narrow": source("nemotron", "nvfp4", hidden_size=352),
    "nemotron-8-heads": source("nemotron", "nvfp4", mamba_num_heads=8, n_groups=2, **_WHOLE_SHARES),
    "nemotron-dense": source("nemotron", "bf16"),
    "nemotron-odd-heads": source("nemotron", "bf16", mamba_num_heads=9, n_groups=3),
    "nemotron-3-groups": source("nemotron", "bf16", mamba_num_heads=12, n_groups=3),
    "nemotron-3-kv-heads": source("nemotron", "bf16", num_attention_heads=12, num_key_value_heads=3),
    "nemotron-attention-biases": source("nemotron", "bf16", attention_bias=True),
    "nemotron-half-state": source("nemotron", "bf16", mamba_ssm_cache_dtype="float16"),
    "nemotron-silu": source("nemotron", "bf16", mlp_hidden_act="silu"),
    "nemotron-2-groups": edited("nemotron-8-heads", mamba_n_groups=None),
    "nemotron-blocks": source("nemotron", "fp8-block", **_WHOLE_SHARES, n_groups=2),
    "nemotron-whole-blocks": source("nemotron", "fp8-block", **_WHOLE_SHARES, head_dim=64),
    "nemotron-gptq": source("nemotron", "gptq", mamba_num_heads=8, n_groups=2, **_WHOLE_SHARES),
    "nemotron-gptq-192": source("nemotron", "gptq"),
    "nemotron-asymmetric": source("nemotron", "asymmetric", mamba_num_heads=8, n_groups=2, **_WHOLE_SHARES),
    "nemotron-act-order": edited("nemotron-gptq", _in_act_order),
    "nemotron-two-groups-sizes": edited("nemotron-gptq", _one_expert_in_halves),
    "nemotron-int4": rewritten("nemotron-gptq"),
    "nemotron-int4-g16": rewritten("nemotron-gptq-192", compressed_tensors, in_groups_of(16)),
    "nemotron-int4-asymmetric": rewritten("nemotron-asymmetric"),
    "nemotron-by-channel": edited("nemotron-int4", _by_channel),
    "nemotron-g32": edited("nemotron", _in_groups_of_32),
    "nemotron-ct": rewritten("nemotron"),
    "nemotron-ct-narrow": rewritten("nemotron-320"),
    "nemotron-320": source("nemotron", "nvfp4", hidden_size=320),
    "nemotron-mxfp4": rewritten("nemotron-whole-shares", compressed_tensors, _as_mxfp4),
    "nemotron-weight-only": rewritten("nemotron", modelopt, lambda matrix: replace(matrix, input_scale=None)),
    "nemotron-fp8": rewritten("nemotron-8-heads", modelopt, _as_fp8),
    "nemotron-fp8-experts": rewritten("nemotron", modelopt, _as_fp8, "experts"),
    "nemotron-slices": edited("nemotron", in_slices(1)),
    "nemotron-uneven-slices": edited("nemotron", in_slices(2)),
    "nemotron-experts-unlisted": partial(_experts_not_excluded, mixed=True),
    "nemotron-experts-one-by-one": partial(_experts_not_excluded, mixed=False),
    "nemotron-newer-names": _with_newer_layer_names,
    "omni": _wrapped,
    "omni-quantized-tower": _with_quantized_tower,
    "puzzle": partial(_puzzle, ssm_state_size=32),
    "puzzle-without-code": partial(_puzzle, has_code=False, ssm_state_size=32),
    "120b": lambda made, folder: stand_ins.published_like("120b-mxfp4", folder),
    "20b": lambda made, folder: stand_ins.published_like("20b-mxfp4", folder),
    "nano": lambda made, folder: stand_ins.published_like("nano-nvfp4", folder),
}


def maker(root):
    """Return a function from a name to that checkpoint, which is made once."""

    def made(name):
        return root / name if (root / name).exists() else RECIPES[name](made, root / name)

    return made
