"""The torch layout definitions equal what vLLM's own repacks wrote on a GPU, and each one inverts."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from ckptfix.formats import definitions as layouts
from tests.support import DATA

RECORDED = load_file(DATA / "kernel-layouts.safetensors")
seeded = settings(derandomize=True, deadline=None, max_examples=25)
leading_axes = st.sampled_from([(), (1,), (3,)])
seeds = st.integers(0, 2**31)


def assert_same_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(tensor.flatten().contiguous().view(torch.uint8) for tensor in (actual, expected)))


def random_bytes(seed, shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("case", ["nvfp4_a", "nvfp4_b"])
def test_nvfp4_layouts_equal_the_recorded_ones(case):
    recorded = {name.split(".")[1]: tensor for name, tensor in RECORDED.items() if name.startswith(case)}
    scales = recorded["block_scale"]
    rescale = layouts.marlin_rescale(scales)
    assert_same_bytes(layouts.marlin_tile(recorded["codes"]), recorded["marlin_weight"])
    assert_same_bytes(layouts.marlin_block_scales(scales, rescale), recorded["marlin_block_scale"])
    assert_same_bytes(layouts.marlin_global_scale(recorded["global_scale"], rescale), recorded["marlin_global_scale"])
    assert_same_bytes(layouts.marlin_permute_bias(recorded["bias"]), recorded["marlin_bias"])
    assert_same_bytes(layouts.cutlass_swizzle(scales), recorded["cutlass_block_scale"])


def test_int4_layout_equals_the_recorded_one():
    packed = RECORDED["int4.qweight"].T.contiguous().view(torch.uint8)
    assert_same_bytes(layouts.marlin_tile(packed), RECORDED["int4.marlin_weight"])
    assert_same_bytes(layouts.marlin_permute_scales(RECORDED["int4.scales"].T), RECORDED["int4.marlin_scales"])


@seeded
@given(seeds, leading_axes, st.integers(1, 3), st.integers(1, 9))
def test_tiles_invert(seed, leading, tiles_out, tiles_in):
    packed = random_bytes(seed, (*leading, 64 * tiles_out, 8 * tiles_in))
    assert_same_bytes(layouts.marlin_untile(layouts.marlin_tile(packed)), packed)
    codes = random_bytes(seed, (*leading, 64 * tiles_out, 16 * tiles_in))
    assert_same_bytes(layouts.marlin_untile_8bit(layouts.marlin_tile_8bit(codes)), codes)


@seeded
@given(seeds, leading_axes, st.integers(1, 3), st.integers(1, 5))
def test_scale_and_bias_orders_invert(seed, leading, tiles_out, groups):
    scales = random_bytes(seed, (*leading, 64 * tiles_out, groups)).bfloat16()
    assert_same_bytes(layouts.marlin_unpermute_scales(layouts.marlin_permute_scales(scales)), scales)
    assert_same_bytes(layouts.marlin_unpermute_bias(layouts.marlin_permute_bias(scales[..., 0])), scales[..., 0])


@seeded
@given(seeds, leading_axes, st.integers(2, 127))
def test_processed_scales_keep_every_value_that_marlin_can_hold(seed, leading, below):
    scales = random_bytes(seed, (*leading, 64, 4), below).view(torch.float8_e4m3fn)
    global_scale, rescale = torch.tensor(0.003), layouts.marlin_rescale(scales)
    restored = layouts.marlin_restore_block_scales(layouts.marlin_block_scales(scales, rescale)).float()
    restored *= layouts.marlin_restore_global_scale(layouts.marlin_global_scale(global_scale, rescale))
    held = scales.float() * rescale >= layouts.MARLIN_SMALLEST_SCALE
    assert torch.equal(restored, torch.where(held, scales.float() * global_scale, 0.0))


@seeded
@given(seeds, leading_axes, st.integers(1, 300), st.integers(1, 13))
def test_swizzle_inverts(seed, leading, outputs, groups):
    scales = random_bytes(seed, (*leading, outputs, groups)).view(torch.float8_e4m3fn)
    assert_same_bytes(layouts.cutlass_unswizzle(layouts.cutlass_swizzle(scales), outputs, groups), scales)
