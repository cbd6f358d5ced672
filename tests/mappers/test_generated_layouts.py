"""The producers' layouts that are not committed, made as the tests run: by the real ModelOpt, or by plain writers."""

from functools import partial

import pytest
import torch

import ckptfix
from tests.plain_writers import repack_compressed_tensors, repack_gptq
from tests.support import codes, decoded, tensors_of, verify_files

BY_MODELOPT = [
    *(("gpt-oss", recipe) for recipe in ("fp8", "mixed", "mxfp4-mlp", "nvfp4-experts", "nvfp4-fp8kv", "w4a16")),
    ("gpt-oss", "nvfp4-mlp-weightonly"),
    ("nemotron", "nvfp4-fp8kv"),
    ("nemotron", "mamba-conservative-fp8kv"),
]
WRITTEN = {
    "gpt-oss gptq-g128": partial(repack_gptq, group_size=128),
    "gpt-oss gptq-asym": partial(repack_gptq, symmetric=False),
    "gpt-oss gptq-asym-v2": partial(repack_gptq, symmetric=False, v2=True),
    "gpt-oss gptq-actorder": partial(repack_gptq, act_order="down_proj"),
    "gpt-oss gptq-denseexperts": partial(repack_gptq, only="self_attn"),
    "gpt-oss compressed-mxfp4a16": partial(repack_compressed_tensors, scheme="mxfp4", group_size=32),
    "gpt-oss compressed-w4a16-g64": partial(repack_compressed_tensors, scheme="int4", group_size=64),
    "nemotron compressed-nvfp4a16": partial(repack_compressed_tensors, scheme="nvfp4", group_size=16),
    "nemotron compressed-w4a16-g16": partial(repack_compressed_tensors, scheme="int4", group_size=16),
}


def assert_sound_and_convertible(folder, reference, out):
    assert codes(verify_files(folder, reference=reference, vllm="none")) == set()
    report = ckptfix.convert(folder, out, reference=reference)
    assert report.ok and report.fidelity != "lossy" and verify_files(out).ok, report.findings


@pytest.mark.parametrize(("family", "recipe"), BY_MODELOPT)
def test_an_export_has_modelopts_values_and_converts(family, recipe, exported, out):
    from tests.producers.modelopt import dequantize

    folder = exported(family, recipe)
    stored = tensors_of(folder)
    if family == "nemotron":
        matrix = "backbone.layers.1.mixer.experts.1.down_proj"
        parts = [stored[f"{matrix}.{part}"] for part in ("weight", "weight_scale", "weight_scale_2")]
    else:  # Stacked experts are stored transposed.
        matrix, stack = "model.layers.1.mlp.experts.1.down_proj", "model.layers.1.mlp.experts.down_proj"
        scale = stored[f"{stack}_weight_scale"]
        parts = [stored[stack][1].T, scale[1].T if scale.ndim == 3 else scale, stored.get(f"{stack}_weight_scale_2")]
    runs_along_outputs = recipe == "mxfp4-mlp"
    wanted = dequantize(stored[stack][1], scale[1]).T if runs_along_outputs else dequantize(*parts)
    torch.testing.assert_close(decoded(folder)[matrix], wanted, rtol=1e-6, atol=0)
    assert_sound_and_convertible(folder, exported(family), out)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_written_layout_has_its_values_and_converts(name, exported, tmp_path, out):
    reference = exported(name.split()[0])
    truth = WRITTEN[name](reference, tmp_path / "written")
    ours = decoded(tmp_path / "written")
    assert [matrix for matrix in truth if not torch.equal(ours[matrix], truth[matrix])] == []
    assert_sound_and_convertible(tmp_path / "written", reference, out)
