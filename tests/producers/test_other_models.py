"""A pretrained Llama and a small Qwen3-MoE, as the real ModelOpt and llm-compressor quantize them.

With CKPTFIX_GRANITE=1, a pretrained MoE too, which takes half an hour more.
"""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

import ckptfix
from tests.producers.answers import TOKENS, answers
from tests.support import (
    ROOT,
    alarms,
    codes,
    editing_tensors,
    median_cosine,
    named,
    run_cli,
    tensors_of,
    transformers_logits,
)

pytestmark = pytest.mark.hub
pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
from tests.producers import modelopt  # noqa: E402

SMOLLM, QWEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "qwen3-moe"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MATRIX = {SMOLLM: "model.layers.11.mlp.down_proj", QWEN: "model.layers.1.mlp.experts.2.down_proj"}
# llm-compressor's presets are in capitals.
RECIPES = {
    SMOLLM: ["nvfp4", "fp8-channel", "FP8_DYNAMIC", "NVFP4", "gptq"],
    QWEN: ["nvfp4", "fp8-block", "FP8_BLOCK", "FP8_DYNAMIC", "NVFP4", "W8A8", "gptq", "awq"],
}
for_each = pytest.mark.parametrize(("model", "recipe"), [(model, name) for model in RECIPES for name in RECIPES[model]])
PRETRAINED = [SMOLLM]
if os.environ.get("CKPTFIX_GRANITE"):
    PRETRAINED.append(GRANITE)
    RECIPES[GRANITE] = ["nvfp4", "NVFP4"]


@pytest.fixture(scope="module")
def quantized(exported, tmp_path_factory):
    """The quantized checkpoint, and the model that it was made from."""

    @cache
    def make(model):
        base = exported(QWEN) if model == QWEN else Path(snapshot_download(model, ignore_patterns=["*/*", "*.bin"]))
        folder = tmp_path_factory.mktemp("quantized")
        others = [name for name in RECIPES[model] if name not in modelopt.RECIPES]
        command = [os.environ["LLMCOMPRESSOR_PYTHON"], "-m", "tests.producers.llm_compressor", base, folder, *others]
        subprocess.run(command, cwd=ROOT, check=True)
        for name in set(RECIPES[model]) - set(others):
            modelopt.export(base, folder / f"modelopt-{name}", name)
        return folder, base

    def find(model, recipe):
        folder, base = make(model)
        return folder / (f"modelopt-{recipe}" if recipe in modelopt.RECIPES else recipe), base

    return find


def dequantized_by_modelopt(folder, dense):
    """Put the export's own values into a copy of the model that it was made from."""
    stored = tensors_of(folder)
    with editing_tensors(dense) as tensors:
        for name in (name.removesuffix("_scale") for name in stored if name.endswith(".weight_scale")):
            tensors[name] = modelopt.dequantize(stored[name], stored[f"{name}_scale"], stored[f"{name}_scale_2"])
    return dense


@for_each
def test_it_raises_no_alarm_and_its_bf16_gives_the_producers_logits(model, recipe, quantized, copy, out):
    folder, base = quantized(model, recipe)
    assert alarms(ckptfix.verify(folder, reference=base)) == set()
    assert ckptfix.convert(folder, out, to="bf16", reference=base).ok
    expected = answers(folder)
    if recipe == "nvfp4":  # ModelOpt rounds anew on export, once it has given fused matrices one scale.
        expected = transformers_logits(dequantized_by_modelopt(folder, copy(base)), TOKENS)
    assert median_cosine(transformers_logits(out, TOKENS), expected) > 0.9999


def scales_doubled(tensors, module):
    name = next(
        name for part in ("_scale_2", "_global_scale", "_scale") if (name := f"{module}.weight{part}") in tensors
    )
    tensors[name] *= 2


def scale_not_a_number(tensors, module):
    scales = tensors[f"{module}.weight_scale"]
    scales.view(-1)[1:2] = torch.tensor(torch.nan).to(scales.dtype)


def bytes_overwritten(tensors, module):
    stored = tensors.get(f"{module}.weight_packed", tensors.get(f"{module}.weight")).view(torch.uint8).view(-1)
    stored[4096:6144] = torch.randint(0x7F, (2048,), generator=torch.Generator().manual_seed(0))


def matrix_lost(tensors, module):
    for name in [name for name in tensors if name.startswith(f"{module}.")]:
        del tensors[name]


FAULTS = {
    scales_doubled: {"scale-factor"},
    scale_not_a_number: {"scale-not-finite"},
    bytes_overwritten: {"rows-damaged", "weights-differ"},
    matrix_lost: {"tensor-missing"},
}


@for_each
@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_named(model, recipe, plant, quantized, copy):
    healthy, base = quantized(model, recipe)
    with editing_tensors(folder := copy(healthy)) as tensors:
        plant(tensors, MATRIX[model])
    report = ckptfix.verify(folder, reference=base, forward=False)
    assert codes(report) & FAULTS[plant], report.findings
    blamed = [name for code in codes(report) for name in named(report, code)]
    assert any(name.startswith(MATRIX[model]) for name in blamed)
    # AWQ moves factors between up and down, so a fault in one may be either's.
    suspects = (MATRIX[model], MATRIX[model].replace("down", "up")) if recipe == "awq" else MATRIX[model]
    assert all(name.startswith(suspects) for name in blamed)


def nibbles_swapped(tensors):
    tensors |= {name: words >> 4 | words << 4 for name, words in tensors.items() if words.dtype == torch.uint8}


def gate_and_up_swapped(tensors):
    for name in list(tensors):
        if "gate_proj" in name:
            up = name.replace("gate_proj", "up_proj")
            tensors[name], tensors[up] = tensors[up], tensors[name]
        elif name.endswith("input_linear.weight"):
            tensors[name] = tensors[name].roll(tensors[name].shape[1] // 2, 1)


@pytest.mark.parametrize("model", PRETRAINED)
@pytest.mark.parametrize(
    ("recipe", "plant", "code"),
    [
        ("bf16", gate_and_up_swapped, "gate-up-swapped"),
        ("nvfp4", gate_and_up_swapped, "gate-up-swapped"),
        ("NVFP4", nibbles_swapped, "nibbles-swapped"),
    ],
)
def test_with_no_reference_it_passes_or_its_garbage_is_named_and_undone(
    model, recipe, plant, code, quantized, copy, out
):
    healthy = quantized(model, "nvfp4")[1] if recipe == "bf16" else quantized(model, recipe)[0]
    sound = ckptfix.verify(healthy)
    assert alarms(sound) == set() and sound.forward.perplexity < 4
    with editing_tensors(folder := copy(healthy)) as tensors:
        plant(tensors)
    (fault,) = (item for item in ckptfix.verify(folder).findings if item.severity == "error")
    assert fault.code == code
    assert run_cli(*(out if word == "DST" else word for word in fault.command[1:])).returncode == 0
    assert ckptfix.verify(out).forward.perplexity == pytest.approx(sound.forward.perplexity, rel=1e-3)
