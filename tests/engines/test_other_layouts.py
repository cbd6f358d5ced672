"""Wrapped and uneven Nemotrons, and the less usual formats, through vLLM's own loader."""

from importlib import metadata

import pytest

import ckptfix
from tests import layouts
from tests.engines import pretend_gpu
from tests.engines.cpu_loader import load_rank
from tests.engines.rank_slices import outcome, unfilled
from tests.support import GPTQ, codes, config_of, editing_json

pytestmark = pytest.mark.vllm
pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
from tests.producers.modelopt import RECIPES  # noqa: E402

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
        vision["preferred_resolution"] = [vision["image_size"]] * 2
        set_by_vllm = ("scale_input", "attention_bias", "max_position_embeddings")
        config["sound_config"] = {key: sound[key] for key in sound if key not in set_by_vllm} | {"sampling_rate": 16000}
        config |= {key: vision[key] for key in ("patch_size", "norm_mean", "norm_std")}
        config |= {"template": None, "ps_version": "v2", "image_tag_type": "internvl"}
        config |= {"model_type": "NemotronH_Nano_Omni_Reasoning_V3", "architectures": ["NemotronH_Nano_VL_V2"]}
        config["auto_map"] = {"AutoConfig": "configuration_omni.OmniConfig"}
        config["llm_config"]["architectures"] = ["NemotronHForCausalLM"]
    return folder


def leftovers(folder, tp, **options):
    """The keys that no rank uses, and the parameters that some rank leaves unfilled."""
    pretend_gpu.install()
    from vllm.model_executor.models import radio

    hidden, layers, heads = (layouts.VISION[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    radio.VIT_TIMM_DIM_BY_NAME[_TINY_VIT] = (hidden, layers, heads, 4 * hidden)
    ranks = [load_rank(folder, tp=tp, rank=rank, trust_remote_code=True, **options) for rank in range(tp)]
    method = config_of(folder).get("quantization_config") or {}
    unused = set.intersection(*(set(rank.unused_keys) for rank in ranks))
    return sorted(unused), sorted({name for rank in ranks for name in unfilled(rank, method)})


def converted(source, out, **options):
    report = ckptfix.convert(source, out, **{"vllm": metadata.version("vllm"), "gpu": "h100"} | options)
    assert report.ok, report.findings
    return out


CONVERSIONS = [
    ("nvfp4", {"tp": 1}),
    ("nvfp4", {"tp": 2}),
    ("nvfp4", {"tp": 1, "pad_hidden": 384, "pad_intermediate": 192}),
    ("nvfp4", {"tp": 2, "to": "bf16"}),
    ("fp8-channel", {"tp": 2}),
]


@pytest.mark.parametrize(("recipe", "options"), CONVERSIONS)
def test_a_wrapped_output_is_loaded_whole(recipe, options, exported, in_vllm, tmp_path, out):
    source = with_a_config_for_vllm(layouts.wrapped(exported("nemotron", recipe), tmp_path / "source"))
    tokenizer = {"tokenizer": str(GPTQ), "skip_tokenizer_init": False}
    found = in_vllm(leftovers, converted(source, out, **options), options["tp"], **tokenizer)
    assert found == (["vision_model.radio_model.summary_idxs"], [])  # vLLM takes that buffer from the config.


@pytest.mark.parametrize(("recipe", "options"), CONVERSIONS)
@pytest.mark.parametrize("kind", layouts.UNEVEN_SIZES)
def test_an_uneven_output_is_loaded_whole(kind, recipe, options, exported, in_vllm, tmp_path, out):
    sources = [exported("nemotron", recipe, **sizes) for sizes in layouts.UNEVEN_SIZES[kind]]
    source = layouts.uneven(sources, tmp_path / "source", as_list=kind == "elastic")
    assert in_vllm(leftovers, converted(source, out, **options), options["tp"]) == ([], [])


@pytest.mark.parametrize("deployment", [{"sm": 80}, {"sm": 90}, {"sm": 90, "tp": 2}], ids=str)
@pytest.mark.parametrize("pattern", ["M*-", "ME*-"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_loads_as_the_verdict_says_and_its_output_always(recipe, pattern, deployment, exported, in_vllm, out):
    source = exported("nemotron", recipe, pattern=pattern)
    options = {"vllm": metadata.version("vllm"), "gpu": deployment["sm"], "tp": deployment.get("tp", 1)}
    failure, _ = in_vllm(outcome, source, **deployment)
    assert bool(codes(ckptfix.verify(source, quick=True, **options))) == bool(failure), failure
    assert in_vllm(leftovers, converted(source, out, **options), options["tp"], sm=deployment["sm"]) == ([], [])
