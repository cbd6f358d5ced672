"""Quantized linear layers keep their values through padding and repacking, and refuse what they cannot place."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfix.plugin.description import ModuleFormat
from ckptfix.plugin.guard import KnownCase, decode
from ckptfix.plugin.linear_share import LinearShare
from ckptfix.plugin.refusal import CannotServe
from ckptfix.plugin.repack import linear_to_marlin
from tests.plugin.model_of_marlin import NVFP4, to_plain

FP8 = ModuleFormat("fp8")
FORMATS = [NVFP4, FP8, ModuleFormat("int4", 32), ModuleFormat("int4", 128), ModuleFormat("int8", 64)]
QKV = {"q": ("q_proj", 128), "k": ("k_proj", 64), "v": ("v_proj", 64)}


def fused(module_format):
    return LinearShare(module_format, QKV, 128, (128, 64, 64), 128)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sampled_from(FORMATS), st.integers(1, 300), st.integers(1, 7), st.integers(0, 99))
def test_a_layer_of_any_size_keeps_its_values_and_is_padded_with_zeros(module_format, outputs, groups, seed):
    inputs = groups * (module_format.group_size or 24)
    plain = KnownCase(module_format, seed).matrices(outputs, inputs)
    served = decode(to_plain(linear_to_marlin(plain, module_format), module_format), module_format)
    assert torch.equal(served[:outputs, :inputs], decode(plain, module_format))
    assert not served[outputs:].any()
    assert not served[:, inputs:].any()
    rows, columns = served.shape
    assert rows % 64 == columns % 64 == 0
    assert rows % 128 == 0 or columns % 128 == 0


def test_fused_fp8_layers_keep_a_scale_each():
    share = fused(FP8)
    tensors = share.allocate()
    tensors["weight"].fill_(1)
    for shard, scale in (("v", [0.125]), ("q", 0.5), ("k", 0.25)):
        share.place_scalar(tensors["weight_scale"], torch.tensor(scale), shard)
    served = decode(to_plain(share.for_marlin(tensors), FP8), FP8)
    assert served[:, 0].tolist() == [0.5] * 128 + [0.25] * 64 + [0.125] * 64


def test_fused_nvfp4_layers_must_share_their_global_scale():
    share = fused(NVFP4)
    with pytest.raises(CannotServe, match="differ in weight_scale_2"):
        share.for_marlin(share.allocate() | {"weight_scale_2": torch.tensor([0.1, 0.1, 0.2])})


def test_one_missing_shard_is_named():
    share = fused(FP8)
    for shard, (_, outputs) in QKV.items():
        share.accept("weight", torch.zeros(outputs, 128, dtype=torch.float8_e4m3fn), shard)
        if shard != "k":
            share.accept("weight_scale", torch.ones(1, dtype=torch.float16), shard)
    with pytest.raises(CannotServe, match=r"Nothing was loaded for k_proj\.weight_scale\. "):
        share.check_filled()


@pytest.mark.parametrize(
    ("module_format", "key", "stored"),
    [
        (NVFP4, "weight", torch.zeros(128, 64, dtype=torch.uint8)),
        (NVFP4, "weight_scale", torch.zeros(64, 4, dtype=torch.float8_e4m3fn)),
        (FP8, "weight", torch.zeros(64, 128, dtype=torch.bfloat16)),
        (FP8, "weight_scale", torch.zeros(64)),
        (ModuleFormat("int4", 32), "weight_shape", torch.tensor([64, 96])),
    ],
)
def test_a_tensor_of_another_shape_or_dtype_is_named(module_format, key, stored):
    with pytest.raises(CannotServe, match=f"k_proj.{key} is "):
        fused(module_format).accept(key, stored, "k")


def test_a_split_through_a_group_is_refused():
    with pytest.raises(CannotServe, match=r"o_proj.*splits a group of 128"):
        LinearShare(ModuleFormat("int4", 128), {None: ("o_proj", 192)}, 256, (192,), 64)
