"""A small checkpoint of every layout that the table of evidence covers: python -m tests.evidence.samples FOLDER

The real producers make them, and `convert` makes its targets of those. Their sizes are multiples of what the
published models' are, and split evenly over two ranks, so that what an engine refuses is the layout.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import ckptfix
from benchmarks.checkpoints import make_checkpoint
from ckptfix.mappers.dialects import compressed_tensors
from ckptfix.targets import TARGETS
from examples.export_with_modelopt import random_model, small_gpt_oss
from tests import layouts
from tests.engines.patched_vllm import renamed
from tests.engines.rule_checkpoints import write
from tests.engines.sources import scatter_zero_points
from tests.evidence.survey import layouts_in
from tests.producers import modelopt, repacking
from tests.support import (
    COMMITTED,
    ROOT,
    editing_json,
    editing_tensors,
    model_of,
    tensors_of,
    writable_copy,
)

NEMOTRON = {"hidden_size": 384, "moe_intermediate_size": 256, "intermediate_size": 256, "mamba_num_heads": 16}
NEMOTRON |= {"mamba_head_dim": 16, "num_attention_heads": 4, "head_dim": 128}
# Each rank's part of every slice of in_proj is whole blocks of FP8.
IN_BLOCKS = NEMOTRON | {"mamba_num_heads": 256, "ssm_state_size": 128}
BASES = {
    "linears": lambda: modelopt.nemotron("M*-", **NEMOTRON),
    "blocks": lambda: modelopt.nemotron("M*-", **IN_BLOCKS),
    "twice": lambda: modelopt.nemotron("M*M*", **NEMOTRON),
    "experts": lambda: modelopt.nemotron("*E", **NEMOTRON),
    "narrow": lambda: modelopt.nemotron("*E", **NEMOTRON | {"hidden_size": 320}),
    "gptoss": lambda: small_gpt_oss(192, 256),
    "gptoss384": lambda: small_gpt_oss(384, 256),
}

_WHOLE = ["nvfp4", "w4a16", "fp8", "fp8-channel", "mxfp8", "int8", "int4-awq", "w4a8"]
_ATTENTION, _MLPS = "*.[qkvo]_proj", "*[pn]_proj"
_MIXED = {name: {_ATTENTION: "w4a16" if name == "fp8" else "fp8", _MLPS: name} for name in _WHOLE[:5]}
_BESIDE_NVFP4 = {name: {_ATTENTION: "nvfp4", _MLPS: name} for name in ("fp8", "fp8-channel", "mxfp8", "fp8-block")}
MODELOPT = {
    "linears": {
        **{name: name for name in (*_WHOLE, "smoothquant", "nvfp4-awq", "nvfp4-fp8kv", "fp8-kv")},
        **{f"mixed-{name}": recipe for name, recipe in _MIXED.items()},
        "mixed-kv": "mixed-kv",
        **{f"head-{name}": {"*_proj": name, "*lm_head": name} for name in ("nvfp4", "w4a16", "fp8")},
        **{f"mixed-head-{name}": _MIXED["w4a16"] | {"*lm_head": name} for name in ("nvfp4", "w4a16", "fp8")},
        "weight-only-head": {"*_proj": "w4a16", "*lm_head": "fp8 weights"},
        "embedding": {"*_proj": "w4a16", "*embeddings": "w4a16", _ATTENTION: "fp8"},
    },
    "blocks": {"fp8-block": "fp8-block", "mixed-fp8-block": _BESIDE_NVFP4["fp8-block"]},
    "experts": {
        **{name: name for name in (*_WHOLE, "fp8-block")},
        **{f"mixed-{name}": _MIXED[name] for name in ("nvfp4", "w4a16")},
        **{f"mixed-{name}": recipe for name, recipe in _BESIDE_NVFP4.items()},
        **{f"dense-{name}": {_ATTENTION: name} for name in ("nvfp4", "w4a16", "fp8")},
        "dense-mixed": {_ATTENTION: "fp8", "*shared_experts": "nvfp4"},
        "mixed-kv": "mixed-kv",
        **{f"head-{name}": {"*_proj": "nvfp4", "*lm_head": name} for name in ("nvfp4", "w4a16", "fp8")},
        "mxfp4": {"*experts": "mxfp4"},
    },
    "gptoss": {
        **{name: name for name in ("nvfp4", "w4a16", "fp8", "mixed", "nvfp4-fp8kv", "mixed-kv", "mxfp4-mlp")},
        **{f"dense-{name}": {_ATTENTION: name} for name in ("nvfp4", "w4a16", "fp8")},
        "dense-mixed": {"*.[qkv]_proj": "fp8", "*.o_proj": "nvfp4"},
        "dense-head": {_ATTENTION: "fp8", "*lm_head": "fp8"},
        "dense-layer": {"*.1.mlp.experts": "nvfp4"},
    },
    "gptoss384": {name: name for name in ("mxfp8", "w4a8", "fp8-block", "fp8-channel")},
}
_INTEGERS = ["W4A16,g16", "W4A16,g32", "W4A16", "W4A16,channel", "W4A16_ASYM,g32", "W4A16_ASYM"]
_INTEGERS += ["W8A16,g16", "W8A16,g32", "W8A16", "W8A16,channel"]
_PRESETS = [*_INTEGERS, "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8", "FP8", "FP8_DYNAMIC", "W8A8", "W4A8"]
LLM_COMPRESSOR = {
    "linears": [*_PRESETS, "FP8,kv", *(f"{name},head" for name in ("W4A16", "NVFP4", "FP8_DYNAMIC"))],
    "blocks": ["FP8_BLOCK"],
    "twice": ["NVFP4"],
    "experts": [*_PRESETS, "FP8_BLOCK", "W4A16,linears", "W4A16,head"],
    "narrow": ["W4A16", "W4A16,g32"],
    "gptoss": ["W4A16", "W4A16,g32", "W4A16_ASYM", "W4A16_ASYM,g32", "W8A16", "NVFP4", "NVFP4A16", "MXFP4A16"],
}
LLM_COMPRESSOR["gptoss"] += ["FP8_DYNAMIC", "W4A16,linears", "FP8,linears,kv", "FP8_DYNAMIC,linears", "W4A16,head"]
LLM_COMPRESSOR["gptoss"] += ["W4A16,kv", "W8A16,g32"]
_SPELLED_OUT = {"vocab_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SPELLED_OUT |= {"num_experts_per_tok": 2}


def _by_producers(folder, bases):
    for base, recipes in MODELOPT.items():
        for name, recipe in recipes.items():
            modelopt.export(bases[base], folder / f"{base}-modelopt-{name}", recipe)
    for name in ("nvfp4", "fp8"):
        modelopt.export_in_slices(bases["linears"], folder / f"linears-slices-{name}", name)
    apart = {"*[zx]_proj": "w4a16", "*[BC]_proj": "fp8", "*out_proj": "w4a16"}
    modelopt.export_in_slices(bases["linears"], folder / "linears-slices-mixed", apart, apart=True)
    for base, recipes in LLM_COMPRESSOR.items():
        with tempfile.TemporaryDirectory() as scratch:
            producer = [os.environ["LLMCOMPRESSOR_PYTHON"], "-m", "tests.producers.llm_compressor"]
            subprocess.run([*producer, bases[base], scratch, *recipes], check=True, cwd=ROOT)
            for name in recipes:
                shutil.move(Path(scratch, name), folder / f"{base}-{name}")
    for name in ("onecomp140-g64", "gptqmodel-g64", "autoround-g64", "mxfp4-openai"):
        writable_copy(COMMITTED[f"gptoss-square-{name}"], folder / f"gptoss-{name}")
    for base in ("linears", "experts", "gptoss"):
        writable_copy(bases[base], folder / f"{base}-bf16")


def _in_gptq(folder):
    """No GPTQ tool runs on Nemotron here, so its tensors are spelled out."""
    sizes = _SPELLED_OUT | NEMOTRON | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 256, "n_groups": 2}
    for base, pattern, hidden in (("linears", "M*", 384), ("experts", "*E", 384), ("narrow", "*E", 320)):
        settings = sizes | {"hybrid_override_pattern": pattern, "hidden_size": hidden}
        make_checkpoint("nemotron", "gptq", folder / f"{base}-gptq", **settings)
        scatter_zero_points(make_checkpoint("nemotron", "gptq", folder / f"{base}-gptq-asymmetric", **settings))


def _relabelled(source, folder, old, new):
    writable_copy(source, folder)
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text().replace(old, new))


def _with_kv_scales(source, scales, folder):
    writable_copy(source, folder)
    with editing_tensors(folder) as tensors:
        tensors |= {name: value for name, value in tensors_of(scales).items() if name.endswith(("k_scale", "v_scale"))}


def _with_dense_layer(source, dense, folder):
    writable_copy(source, folder)
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        for name in [name for name in tensors if ".0.mlp.experts." in name]:
            del tensors[name]
        tensors |= {name: value for name, value in tensors_of(dense).items() if ".0.mlp.experts." in name}
        config["quantization_config"]["ignore"].append(r"re:.*\.0\.mlp\.experts")


def _rearranged(folder, bases):
    for base in ("linears", "experts"):
        source = folder / f"{base}-NVFP4"
        repacking.listed(source, folder / f"{base}-listed")
        modelopt.export(bases[base], folder / f"{base}-modelopt-nvfp4-g32", "nvfp4", group_size=32)
        layouts.as_fp8_method(folder / f"{base}-FP8", folder / f"{base}-fp8-method")
        with tempfile.TemporaryDirectory() as scratch:
            weight_only = modelopt.export(bases[base], Path(scratch, "fp8"), {"*_proj": "fp8 weights"})
            _relabelled(weight_only, folder / f"{base}-W8A16_FP8", '"FP8"', '"W8A16_FP8"')
    for base in ("twice", "experts"):
        repacking.listed(folder / f"{base}-NVFP4", folder / f"{base}-patterns", as_patterns=True)
        repacking.listed(
            folder / f"{base}-NVFP4", folder / f"{base}-patterns-on-model", as_patterns=True, prefix="model."
        )
    for base in ("blocks", "experts"):
        layouts.as_fp8_method(folder / f"{base}-FP8_BLOCK", folder / f"{base}-fp8-method-block")
    for base in ("experts", "gptoss"):
        repacking.stacked(folder / f"{base}-NVFP4", folder / f"{base}-stacked-nvfp4")
        repacking.stacked(folder / f"{base}-W4A16", folder / f"{base}-stacked-int4")
    with tempfile.TemporaryDirectory() as scratch:
        weight_only = {"*_proj": "w4a16", _ATTENTION: "fp8 weights"}
        _relabelled(
            modelopt.export(bases["linears"], Path(scratch, "mixed"), weight_only),
            folder / "linears-W8A16_FP8-mixed",
            '"FP8"',
            '"W8A16_FP8"',
        )
    _relabelled(folder / "linears-modelopt-weight-only-head", folder / "linears-W8A16_FP8-head", '"FP8"', '"W8A16_FP8"')
    for name in ("nvfp4", "w4a16", "fp8", "mixed-nvfp4"):
        side_only = writable_copy(folder / f"linears-modelopt-{name}", folder / f"linears-side-file-{name}")
        with editing_json(side_only / "config.json") as config:
            config.pop("quantization_config", None)
    renamed(folder / "gptoss-modelopt-nvfp4", folder / "gptoss-renamed")
    layouts.as_lists(folder / "gptoss-bf16", folder / "gptoss-lists-bf16")
    layouts.as_lists(folder / "gptoss-onecomp140-g64", folder / "gptoss-lists-int4")
    _with_dense_layer(folder / "gptoss-W4A16", folder / "gptoss-W4A16,linears", folder / "gptoss-dense-layer")
    for name in ("gptoss-bf16", "gptoss-mxfp4-openai", "linears-bf16"):
        scales = folder / f"{name.partition('-')[0]}-modelopt-nvfp4-fp8kv"
        _with_kv_scales(folder / name, scales, folder / f"{name}-kv")


def _converted(folder):
    """Keep each output that has a new layout. It is made for no engine, so that it does not depend on the table."""
    seen = set()
    sources = sorted(path.parent for path in folder.glob("*/config.json"))
    for source, target in product(sources, [name for name in TARGETS if name != "same"]):
        output = folder / f"{source.name}-to-{target}"
        if ckptfix.convert(source, output, to=target, vllm="none", allow_lossy=True, workers=1).ok:
            family, names = layouts_in(output)
            if seen.issuperset(own := [(family, name) for name in names]):
                shutil.rmtree(output)
            seen.update(own)
    for name in ("W4A16", "W4A16,g32", "W8A16"):
        write(compressed_tensors.write(model_of(folder / f"gptoss-{name}")), folder / f"gptoss-{name}-unpadded")


def make_samples(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        bases = {name: Path(scratch, name) for name in BASES}
        for name, config in BASES.items():
            random_model(config()).save_pretrained(bases[name])
        _by_producers(folder, bases)
        _in_gptq(folder)
        _rearranged(folder, bases)
    _converted(folder)
    for sample in folder.glob("*/config.json"):
        with editing_json(sample) as config:
            if "n_groups" in config:  # SGLang reads it under this name.
                config["mamba_n_groups"] = config["n_groups"]


if __name__ == "__main__":
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    make_samples(Path(sys.argv[1]).resolve())
