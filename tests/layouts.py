"""Rearrange a producer's checkpoint into other layouts that people have. Nothing here goes through ckptfix."""

import json
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support import config_of, editing_json, editing_tensors, tensors_of, writable_copy

VISION = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "max_img_size": 32, "image_size": 32}
_SOUND = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_SOUND |= {"subsampling_conv_channels": 8, "num_mel_bins": 16, "projection_hidden_size": 48, "projection_bias": False}
_PREFIX = "language_model."

_SIX_LAYERS = {"pattern": "ME-*E-"}
_OTHER_MOE = {"moe_intermediate_size": 80, "n_routed_experts": 6, "num_experts_per_tok": 3}
UNEVEN_SIZES = {
    "elastic": (_SIX_LAYERS, _SIX_LAYERS | {"intermediate_size": 208}),
    "puzzle": (
        _SIX_LAYERS,
        _SIX_LAYERS | _OTHER_MOE | {"intermediate_size": 208, "moe_shared_expert_intermediate_size": 144},
    ),
}
"""The two models that each kind of uneven model is put together from."""
# A config class of the kind that Puzzle and Elastic models bring, as transformers has none.
_UNEVEN_CONFIG = """
import copy

from transformers import NemotronHConfig


class UnevenConfig(NemotronHConfig):
    model_type = {model_type!r}

    def __init__(self, **settings):
        sizes = settings.pop("intermediate_size", 1)
        super().__init__(**settings)
        self.__dict__["intermediate_size"] = sizes

    def get_nemotron_h_config_for_layer(self, index):
        layer = copy.copy(self)
        layer.__dict__.update((getattr(self, "block_configs", None) or [{{}}] * (index + 1))[index])
        return layer
"""


@cache
def _omni_shell(text_config):
    """The config and towers of transformers' own Omni model, as it saves them."""
    from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3_Config

    config = NemotronH_Omni_Reasoning_V3_Config(
        text_config={key: value for key, value in json.loads(text_config).items() if key != "time_step_limit"},
        vision_config=VISION | {"video_temporal_patch_size": 2},
        audio_config=_SOUND,
        vision_hidden_size=32,
        projector_hidden_size=48,
        force_image_size=32,
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        NemotronH_Omni_Reasoning_V3(config).bfloat16().save_pretrained(scratch)
        towers = {name: tensor.clone() for name, tensor in tensors_of(Path(scratch)).items() if _PREFIX not in name}
        return config_of(Path(scratch)), towers


def _prefixed(value):
    """A quantization config with the language model's modules under their names in the wrapper."""
    if isinstance(value, dict):
        return {_prefixed(key): _prefixed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_prefixed, value))
    return re.sub(r"^(?=backbone\.|lm_head)", _PREFIX, value) if isinstance(value, str) else value


def wrapped(source, folder, key="llm_config"):
    """A Nemotron inside the Omni model, with vision and sound towers."""
    writable_copy(source, folder)
    text = config_of(source)
    quantization = text.pop("quantization_config", None)
    shell, towers = _omni_shell(json.dumps(text))
    config = {name: value for name, value in shell.items() if name != "text_config"} | {key: text}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": _prefixed(quantization)}))
    if (folder / "hf_quant_config.json").exists():
        with editing_json(folder / "hf_quant_config.json") as side_file:
            side_file |= _prefixed(side_file)
    with editing_tensors(folder) as tensors:
        tensors |= {_PREFIX + name: tensors.pop(name) for name in list(tensors)} | towers
    return folder


def uneven(sources, folder, as_list=False):
    """A Nemotron that takes its layers from these models in turn, each kind of layer apart.

    It is a Puzzle model, or with `as_list` an Elastic one, of which only the MLP layers may differ.
    """
    configs, tensors = list(map(config_of, sources)), list(map(tensors_of, sources))
    config, kinds = dict(configs[0]), configs[0]["layers_block_type"]
    owners = [kinds[:index].count(kind) % len(sources) for index, kind in enumerate(kinds)]
    moe_keys = (
        "n_routed_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "moe_shared_expert_intermediate_size",
    )
    own_keys = {"moe": moe_keys, "mlp": ("intermediate_size",)}
    if as_list:
        config["intermediate_size"] = [
            configs[owner]["intermediate_size"] for owner, kind in zip(owners, kinds, strict=True) if kind == "mlp"
        ]
    else:
        types = {"linear_attention": "mamba", "full_attention": "attention"}
        config = {key: value for key, value in config.items() if key not in (*moe_keys, "intermediate_size")}
        config |= {"model_type": "nemotron_h_puzzle", "architectures": ["NemotronHPuzzleForCausalLM"]}
        config["block_configs"] = [
            {"block_type": types.get(kind, kind), **{key: configs[owner][key] for key in own_keys.get(kind, ())}}
            for owner, kind in zip(owners, kinds, strict=True)
        ]
    config["auto_map"] = {"AutoConfig": "configuration_uneven.UnevenConfig"}
    folder.mkdir()
    for file in sources[0].glob("hf_quant_config.json"):
        shutil.copyfile(file, folder / file.name)
    (folder / "configuration_uneven.py").write_text(_UNEVEN_CONFIG.format(model_type=config["model_type"]))
    (folder / "config.json").write_text(json.dumps(config))
    merged = {name: tensor for name, tensor in tensors[0].items() if ".layers." not in name}
    for index, owner in enumerate(owners):
        merged |= {name: tensor for name, tensor in tensors[owner].items() if f".layers.{index}." in name}
    save_file({name: tensor.clone() for name, tensor in merged.items()}, folder / "model.safetensors")
    return folder


def _interleaved(gate, up, axis):
    return torch.stack([gate, up], axis + 1).flatten(axis, axis + 1)


def _interleaved_zeros(gate, up):
    shifts = torch.arange(0, 32, 4)
    codes = _interleaved(*(((words[..., None] >> shifts) & 15).flatten(1) for words in (gate, up)), axis=1)
    return (codes.unflatten(1, (-1, 8)).long() << shifts).sum(2).to(torch.int32)


def as_lists(source, folder, router="linear"):
    """A gpt-oss whose experts are lists of linear layers, and whose router is wrapped. From bf16, or OneComp's GPTQ."""
    writable_copy(source, folder)
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            if stacked := re.fullmatch(r"(.+\.experts\.\w+_proj)(_bias)?", name):
                for expert, part in enumerate(tensors.pop(name)):
                    tensors[f"{stacked[1]}s.{expert}.{'bias' if stacked[2] else 'weight'}"] = part.t()
            elif split := re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|down)_proj\.(\w+)", name):
                experts, expert, role, part = split.groups()
                tensor = tensors.pop(name)
                if role == "gate":
                    up = tensors.pop(name.replace("gate_proj", "up_proj"))
                    if part != "g_idx":
                        tensor = (
                            _interleaved_zeros(tensor, up)
                            if part == "qzeros"
                            else _interleaved(tensor, up, up.ndim - 1)
                        )
                tensors[f"{experts}.{'gate_up' if role == 'gate' else 'down'}_projs.{expert}.{part}"] = tensor
            elif ".router." in name:
                tensors[name.replace(".router.", f".router.{router}.")] = tensors.pop(name)
    with editing_json(folder / "config.json") as config:
        if own := config.get("quantization_config"):
            config["quantization_config"] = {
                "quant_method": "auto-round",
                "packing_format": "auto_round:auto_gptq",
                "autoround_version": "0.6.1",
                "data_type": "int",
                **{key: own[key] for key in ("bits", "group_size", "sym")},
                "extra_config": {f"model.layers.0.mlp.router.{router}": {"bits": 16}},
            }
    for file in folder.glob("quant*config.json"):
        file.unlink()
    return folder


def as_fp8_method(source, folder):
    """compressed-tensors' FP8, by block or by tensor, as `quant_method: fp8` has it."""
    writable_copy(source, folder)
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        (group,) = config["quantization_config"]["config_groups"].values()
        block = group["weights"].get("block_structure")
        config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic" if group["input_activations"]["dynamic"] else "static",
            "weight_block_size": block,
            "modules_to_not_convert": ["lm_head"],
        }
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv" if block else name] = tensors.pop(name).float()
    return folder
