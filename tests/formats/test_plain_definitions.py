"""A format needs only its plain definition. Where it has a kernel, the two agree."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from ckptfix.formats.floats import CONTAINERS
from ckptfix.formats.memory import unpack
from ckptfix.formats.packed import Packed, decode, decode_plainly
from ckptfix.formats.schemes import FP8_BY_BLOCK, FP8_BY_CHANNEL, NOISE, Dense, Format, Integer, Mxfp4, Mxfp8, Nvfp4
from ckptfix.models.architecture import Size, Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import constant
from ckptfix.validators.difference import measure

ROWS, COLUMNS = 37, 416


@dataclass(frozen=True)
class SquareRoots(Format):
    """Made up: four bits stand for their square root."""

    name = "roots"
    group_size = 32
    codes_per_word = 2

    def code_values(self, words):
        return np.sqrt(unpack(words, 4), dtype=np.float32)


def random_parts(scheme, dtype, order="C"):
    generator, container = np.random.default_rng(0), np.dtype(CONTAINERS[dtype])
    size = COLUMNS // scheme.codes_per_word * container.itemsize
    codes = generator.integers(0, 256, (ROWS, size), dtype=np.uint8).view(container)
    return np.asarray(codes, order=order), generator.random((ROWS, scheme.groups(COLUMNS)), np.float32)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *((scheme, "F8_E4M3") for scheme in (FP8_BY_BLOCK, FP8_BY_CHANNEL, Mxfp8())),
        *((scheme, "U8") for scheme in (Nvfp4(), Nvfp4(32), Mxfp4())),
        *((scheme, "I32") for scheme in (Integer(4, 32), Integer(8, COLUMNS))),
    ],
)
def test_each_kernel_equals_the_plain_definition(scheme, dtype, order):
    matrix = Packed(scheme, *random_parts(scheme, dtype, order))
    np.testing.assert_array_equal(decode(matrix), decode_plainly(matrix))


def test_every_e5m2_pattern_decodes_as_in_torch():
    bits = np.arange(256, dtype=np.uint8).reshape(4, 64)
    wanted = torch.from_numpy(bits).view(torch.float8_e5m2).float().numpy()
    for decoder in (decode, decode_plainly):
        np.testing.assert_array_equal(decoder(Packed(Dense("F8_E5M2"), bits)), wanted)


def test_a_format_with_no_kernel_is_decoded_and_compared(monkeypatch):
    monkeypatch.setitem(NOISE, SquareRoots.name, 0.2)
    codes, scales = random_parts(SquareRoots(), "U8")
    nibbles = np.stack([codes & 15, codes >> 4], axis=2).reshape(ROWS, COLUMNS)
    wanted = np.sqrt(nibbles, dtype=np.float32) * scales.repeat(32, axis=1)
    matrix = Matrix(SquareRoots(), constant(codes, "U8"), constant(scales, "F32"))
    np.testing.assert_array_equal(matrix.decoded().read(), wanted)
    slot = Slot("matrix", "linear", (Size(ROWS), Size(COLUMNS)), "")
    assert measure(slot, matrix, Matrix.dense(constant(2 * wanted, "F32"))).relative_error == pytest.approx(0.5)
