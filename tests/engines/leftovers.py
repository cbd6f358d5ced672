"""What vLLM's loader leaves over, wrapped models included. ModelOpt would import vLLM too early here."""

from importlib import import_module

from tests import layouts
from tests.engines import pretend_gpu
from tests.engines.cpu_loader import load_rank
from tests.engines.rank_slices import unfilled
from tests.support import config_of, editing_json

# vLLM reads the config classes that NVIDIA's repositories bring, and not transformers' own.
_OMNI_CONFIG = """
from transformers import NemotronHConfig, PreTrainedConfig


class OmniConfig(PreTrainedConfig):
    model_type = "NemotronH_Nano_Omni_Reasoning_V3"

    def __init__(self, llm_config=None, vision_config=None, sound_config=None, **settings):
        self.text_config = NemotronHConfig(**llm_config or {})
        self.vision_config = PreTrainedConfig(**vision_config or {})
        self.sound_config = PreTrainedConfig(**sound_config or {})
        super().__init__(**settings)
"""
_TINY_VIT = "tiny"


def with_a_config_for_vllm(folder):
    (folder / "configuration_omni.py").write_text(_OMNI_CONFIG)
    with editing_json(folder / "config.json") as config:
        vision, sound = config["vision_config"], config.pop("audio_config")
        teachers = [{"name": name, "use_summary": name != "sam"} for name in ("clip", "dino", "sam")]
        vision["args"] = {"model": _TINY_VIT, "teachers": teachers, "cls_token_per_teacher": True}
        vision["args"] |= {"cpe_max_size": vision["max_img_size"], "cpe_num_registers": vision["num_registers"]}
        vision["args"]["register_multiple"] = len(teachers) + vision["num_registers"]  # What older releases read.
        vision["preferred_resolution"] = [vision["image_size"]] * 2
        set_by_vllm = ("scale_input", "attention_bias", "max_position_embeddings")
        config["sound_config"] = {key: sound[key] for key in sound if key not in set_by_vllm} | {"sampling_rate": 16000}
        config |= {key: vision[key] for key in ("patch_size", "norm_mean", "norm_std")}
        config |= {"template": None, "ps_version": "v2", "image_tag_type": "internvl"}
        config["vit_hidden_size"] = vision["hidden_size"]
        config |= {"model_type": "NemotronH_Nano_Omni_Reasoning_V3", "architectures": ["NemotronH_Nano_VL_V2"]}
        config["auto_map"] = {"AutoConfig": "configuration_omni.OmniConfig"}
        config["llm_config"]["architectures"] = ["NemotronHForCausalLM"]
    return folder


def leftovers(folder, tp, **options):
    """The keys that no rank uses, and the parameters that some rank leaves unfilled."""
    pretend_gpu.install()
    from vllm.model_executor.models import radio

    hidden, layers, heads = (layouts.VISION[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    # Older releases keep the table of vision models with their config class.
    home = radio if hasattr(radio, "VIT_TIMM_DIM_BY_NAME") else import_module("vllm.transformers_utils.configs.radio")
    home.VIT_TIMM_DIM_BY_NAME[_TINY_VIT] = (hidden, layers, heads, 4 * hidden)
    ranks = [load_rank(folder, tp=tp, rank=rank, trust_remote_code=True, **options) for rank in range(tp)]
    method = config_of(folder).get("quantization_config") or {}
    unused = set.intersection(*(set(rank.unused_keys) for rank in ranks))
    return sorted(unused), sorted({name for rank in ranks for name in unfilled(rank, method)})
