"""The fast kernels against the plain torch definitions, float64, and vLLM's own bytes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from ckptfix.formats import definitions, layouts, memory, quantize
from ckptfix.formats.floats import E4M3_VALUES, from_float32, largest_magnitude, to_float32
from ckptfix.formats.packed import Packed, decode, sum_differences
from ckptfix.formats.schemes import Dense, Fp8, Integer, Mxfp4, Nvfp4, ceil_div
from ckptfix.models.architecture import Size, Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import constant
from ckptfix.validators.difference import measure
from tests.support import DATA

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
seeds = st.integers(0, 2**32 - 1)
orders = st.sampled_from("CF")
TORCH_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}


def raw(tensor):
    return tensor.view({1: torch.uint8, 2: torch.uint16, 4: torch.int32}[tensor.element_size()]).numpy()


def random_bytes(seed, *shape, high=256):
    return np.random.default_rng(seed).integers(0, high, shape, dtype=np.uint8)


@pytest.mark.parametrize("dtype", TORCH_TYPES)
def test_every_bit_pattern_decodes_as_in_torch(dtype):
    size = TORCH_TYPES[dtype].itemsize
    bits = np.arange(256**size).astype(f"u{size}").reshape(16, -1)
    wanted = torch.from_numpy(bits).view(TORCH_TYPES[dtype]).float().numpy()
    stored = bits.view(np.float16) if dtype == "F16" else bits
    np.testing.assert_array_equal(to_float32(stored, dtype), wanted)
    np.testing.assert_array_equal(decode(Packed(Dense(dtype), stored)), wanted)
    assert largest_magnitude(stored, dtype) == np.inf
    assert (
        largest_magnitude(stored[np.isfinite(wanted) & (wanted <= 0)], dtype)
        == np.abs(wanted[np.isfinite(wanted)]).max()
    )


@pytest.mark.parametrize("dtype", ["BF16", "F8_E4M3"])
def test_rounding_is_torchs(dtype):
    generator = np.random.default_rng(0)
    values = (generator.standard_normal(50_000) * 2.0 ** generator.integers(-14, 7, 50_000)).astype(np.float32)
    ties = (E4M3_VALUES[:126] + E4M3_VALUES[1:127]) / 2
    values = np.concatenate([values, ties, np.float32([1 + 2**-8, 1 + 3 * 2**-8])])
    np.testing.assert_array_equal(from_float32(values, dtype), raw(torch.from_numpy(values).to(TORCH_TYPES[dtype])))


@seeded
@given(seeds, st.integers(1, 70), st.integers(1, 9), orders)
def test_fp4_and_fp8_kernels_equal_the_definitions(seed, rows, groups, order):
    codes, scale_bytes = random_bytes(seed, rows, 16 * groups), random_bytes(seed + 1, rows, 2 * groups, high=127)
    exponents, factor = 110 + random_bytes(seed, rows, groups, high=30), np.float32(0.0123)
    tensor, e4m3 = torch.from_numpy(codes), torch.from_numpy(scale_bytes).view(torch.float8_e4m3fn)

    def lazy(values, dtype):
        return constant(np.asarray(values, order=order), dtype)

    scale = constant(np.array(factor), "F32")
    cases = {
        Matrix(Nvfp4(), lazy(codes, "U8"), lazy(scale_bytes, "F8_E4M3"), global_scale=scale): definitions.nvfp4(
            tensor, e4m3, factor
        ),
        Matrix(Mxfp4(), lazy(codes, "U8"), lazy(exponents, "F8_E8M0")): definitions.mxfp4(
            tensor, torch.from_numpy(exponents)
        ),
        Matrix(Fp8(), lazy(scale_bytes, "F8_E4M3"), global_scale=scale): definitions.fp8(e4m3, factor),
    }
    for matrix, wanted in cases.items():
        for by_column in (None, False, True):
            np.testing.assert_array_equal(matrix.decoded("F32", by_column).read(), wanted.numpy())
            rounded = to_float32(matrix.decoded("BF16", by_column).read(), "BF16")
            np.testing.assert_array_equal(rounded, wanted.bfloat16().float().numpy())


@seeded
@given(
    seeds, st.sampled_from([4, 8]), st.integers(1, 30), st.sampled_from([8, 12, 32, 128, 500]), orders, st.booleans()
)
def test_integer_kernel_equals_the_definition(seed, bits, words, size, order, act_order):
    generator, rows, columns = np.random.default_rng(seed), 19, words * 32 // bits
    codes = random_bytes(seed, rows, 4 * words).view(np.int32)
    scales = generator.standard_normal((rows, ceil_div(columns, size)), dtype=np.float32)
    zeros, groups = random_bytes(seed, *scales.shape, high=1 << bits), np.arange(columns) // size
    groups = generator.permutation(groups) if act_order else groups
    wanted = definitions.integer(
        torch.tensor(codes), bits, torch.tensor(scales), torch.tensor(zeros), torch.tensor(groups)
    )
    packed = Packed(
        Integer(bits, size, False), np.asarray(codes, order=order), scales, zeros, groups if act_order else None
    )
    np.testing.assert_array_equal(decode(packed), wanted.numpy())
    midpoints = torch.full(scales.shape, 1 << (bits - 1))
    wanted = definitions.integer(torch.tensor(codes), bits, torch.tensor(scales), midpoints, torch.tensor(groups))
    symmetric = replace(packed, format=Integer(bits, size, True), zeros=None)
    np.testing.assert_array_equal(decode(symmetric), wanted.numpy())


def test_a_kernel_is_never_handed_scales_that_do_not_fit():
    with pytest.raises(ValueError, match="do not fit"):
        decode(Packed(Nvfp4(), random_bytes(0, 4, 32), np.ones((4, 3), np.float32)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
def test_transposition_of_ragged_sizes(dtype):
    values = np.random.default_rng(0).integers(0, 200, (531, 403)).astype(dtype)[3:, :-1].T
    result = memory.contiguous(values)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, values)


@pytest.mark.parametrize("order", "CF")
def test_cosine_is_within_1e_5_of_float64_at_full_size(order):
    generator = np.random.default_rng(0)
    theirs = generator.standard_normal((5760, 2880), dtype=np.float32) * 0.02
    ours = theirs + generator.standard_normal(theirs.shape, dtype=np.float32) * 0.0019
    a, b = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
    slot = Slot("matrix", "experts", (Size(5760), Size(2880)), "")
    found = measure(slot, *(Matrix.dense(constant(np.asarray(side, order=order), "F32")) for side in (ours, theirs)))
    assert found.cosine == pytest.approx(a @ b / np.sqrt((a @ a) * (b @ b)), abs=1e-7)
    assert found.norm_ratio == pytest.approx(np.sqrt((a @ a) / (b @ b)), abs=1e-6)
    assert found.relative_error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), abs=1e-6)


@seeded
@given(seeds, orders, orders)
def test_sums_do_not_depend_on_memory_order(seed, first, second):
    ours, theirs = np.random.default_rng(seed).standard_normal((2, 37, 50), dtype=np.float32)
    sums = sum_differences(
        Packed(Dense("F32"), np.asarray(ours, order=first)), Packed(Dense("F32"), np.asarray(theirs, order=second))
    )
    terms = np.stack([theirs**2, (ours - theirs) ** 2, (ours - theirs) * theirs]).astype(np.float64)
    np.testing.assert_allclose(sums.by_row, terms.sum(2), rtol=1e-4)
    np.testing.assert_allclose(sums.by_column, terms.sum(1), rtol=1e-4)


def random_packed(scheme, seed, rows, columns, order):
    generator = np.random.default_rng(seed)
    if isinstance(scheme, Dense):
        values = from_float32(generator.standard_normal((rows, columns), dtype=np.float32), scheme.dtype)
        return Packed(scheme, np.asarray(values, order=order))
    scales = generator.standard_normal((rows, ceil_div(columns, scheme.group_size)), dtype=np.float32)
    if not isinstance(scheme, Integer):
        return Packed(scheme, np.asarray(random_bytes(seed, rows, columns // 2), order=order), scales)
    codes = random_bytes(seed, rows, columns * scheme.bits // 8).view(np.int32)
    zeros = None if scheme.symmetric else random_bytes(seed, *scales.shape, high=16)
    return Packed(scheme, np.asarray(codes, order=order), scales, zeros)


INTEGERS = [Integer(4, 64, True), Integer(4, 24, True), Integer(4, 64, False), Integer(8, 32, True)]


@pytest.mark.parametrize("scheme", [Dense("F32"), Dense("BF16"), Nvfp4(), Mxfp4(), *INTEGERS], ids=str)
@pytest.mark.parametrize("other", [Dense("F32"), Dense("BF16"), Mxfp4(), INTEGERS[0]], ids=str)
@seeded
@given(seeds, st.sampled_from([(37, 96), (8, 1184), (1048, 32), (1029, 64)]), orders, orders)
def test_sums_equal_float64_in_any_format_and_memory_order(scheme, other, seed, shape, first, second):
    packed = random_packed(scheme, seed, *shape, first), random_packed(other, seed + 1, *shape, second)
    sums, (ours, theirs) = sum_differences(*packed), (decode(side).astype(np.float64) for side in packed)
    terms = np.stack([theirs**2, (ours - theirs) ** 2, (ours - theirs) * theirs])
    for found, axis in ((sums.by_row, 2), (sums.by_column, 1)):
        assert (np.abs(found - terms.sum(axis)) <= 1e-4 * np.abs(terms).sum(axis)).all()


@pytest.mark.parametrize("case", ["nvfp4_a", "nvfp4_b"])
def test_nvfp4_layouts_equal_vllms_bytes(case):
    stored = {
        name.split(".")[1]: raw(t) for name, t in load_file(DATA / "kernel-layouts.safetensors").items() if case in name
    }
    factor = np.float32(layouts.marlin_rescale(float(E4M3_VALUES[stored["block_scale"]].max())))
    for expert in range(2):
        codes, scales = stored["codes"][expert], stored["block_scale"][expert]
        rescaled = from_float32(E4M3_VALUES[scales] * factor, "F8_E4M3")
        np.testing.assert_array_equal(layouts.to_marlin_tiles(codes), stored["marlin_weight"][expert])
        np.testing.assert_array_equal(layouts.to_marlin_scales(rescaled), stored["marlin_block_scale"][expert])
        np.testing.assert_array_equal(layouts.to_marlin_bias(stored["bias"][expert]), stored["marlin_bias"][expert])
        np.testing.assert_array_equal(layouts.swizzle(scales), stored["cutlass_block_scale"][expert])
    processed = stored["global_scale"].view(np.float32) / factor * layouts.MARLIN_GLOBAL_FACTOR
    np.testing.assert_array_equal(processed.view(np.int32), stored["marlin_global_scale"])


def test_int4_layout_equals_vllms_bytes():
    stored = {name: raw(tensor) for name, tensor in load_file(DATA / "kernel-layouts.safetensors").items()}
    tiles = layouts.to_marlin_tiles(memory.words_to_bytes(stored["int4.qweight"].T))
    np.testing.assert_array_equal(tiles, stored["int4.marlin_weight"])
    np.testing.assert_array_equal(layouts.to_marlin_scales(stored["int4.scales"].T), stored["int4.marlin_scales"])


@seeded
@given(seeds, st.integers(1, 4), st.integers(1, 9), orders)
def test_each_layout_equals_its_definition_and_inverts(seed, bands, groups, order):
    codes = np.asarray(random_bytes(seed, 64 * bands, 8 * groups), order=order)
    scales, halves = (
        8 + random_bytes(seed, 64 * bands, groups, high=119),
        random_bytes(seed, 64 * bands, 2 * groups).view(np.uint16),
    )
    tiles = layouts.to_marlin_tiles(codes)
    np.testing.assert_array_equal(tiles, definitions.marlin_tile(torch.tensor(codes).contiguous()).numpy())
    np.testing.assert_array_equal(layouts.from_marlin_tiles(tiles), codes)
    permuted = definitions.marlin_permute_scales(torch.tensor(halves.view(np.int16)))
    np.testing.assert_array_equal(layouts.to_marlin_scales(halves), raw(permuted))
    for values in (scales, halves):
        np.testing.assert_array_equal(layouts.from_marlin_scales(layouts.to_marlin_scales(values)), values)
    np.testing.assert_array_equal(layouts.from_marlin_bias(layouts.to_marlin_bias(halves[:, 0])), halves[:, 0])
    np.testing.assert_array_equal(layouts.unswizzle(layouts.swizzle(scales))[: len(scales), :groups], scales)
    np.testing.assert_array_equal(memory.words_to_bytes(memory.bytes_to_words(codes)), codes)


def requantize(values, scheme):
    scales = quantize.best_scales(values, scheme)
    return decode(Packed(scheme, quantize.nearest_codes(values, scales, scheme), scales))


@seeded
@given(seeds, st.sampled_from([Mxfp4(), quantize.INT8]), st.integers(1, 8))
def test_weights_that_were_mxfp4_are_recovered_exactly(seed, scheme, largest_code):
    nibbles = random_bytes(seed, 20, 96, high=largest_code) | random_bytes(seed + 1, 20, 96, high=2) << 3
    exponents = torch.tensor(100 + random_bytes(seed, 20, 3, high=40))
    values = definitions.mxfp4(torch.tensor(nibbles[:, 0::2] | nibbles[:, 1::2] << 4), exponents).numpy()
    np.testing.assert_array_equal(requantize(values, scheme), values)


def test_searched_scales_beat_the_usual_rule():
    values = np.random.default_rng(0).standard_normal((64, 256), dtype=np.float32)
    groups = values.reshape(64, -1, 32)
    largest = np.abs(groups).max(2, keepdims=True)
    step = to_float32(from_float32(largest / 127, "BF16"), "BF16")
    assert np.linalg.norm(requantize(values, quantize.INT8) - values) < 0.95 * np.linalg.norm(
        np.rint(groups / step) * step - groups
    )
    grid = np.array(definitions.FP4_VALUES) * 2.0 ** (np.floor(np.log2(largest)) - 2)[..., None]
    by_the_specification = np.abs(groups[..., None] - grid).min(-1)
    assert np.linalg.norm(requantize(values, Mxfp4()) - values) < 0.99 * np.linalg.norm(by_the_specification)
