"""Full-size models whose memory SGLang measures. tests/gpu/test_sglang.py runs them; CI replays its figures."""

import pytest

import ckptfix
from tests import stand_ins

VERSION = "1.0.1"
CASES = {
    "20b-mxfp4": ("20b-mxfp4", ""),
    "20b-expanded": ("20b-mxfp4", "--moe-runner-backend triton --mem-fraction-static 0.5 --kv-cache-dtype fp8_e4m3"),
    "nano-nvfp4": ("nano-nvfp4", "--tp 1 --chunked-prefill-size 16384"),
}
_WITHOUT_COMPILING = (
    "--skip-tokenizer-init --attention-backend triton --disable-decode-cuda-graph --disable-prefill-cuda-graph"
)


def judged(name, folder, **card):
    """The report on a stand-in that has the model's sizes and no values."""
    model, flags = CASES[name]
    checkpoint = stand_ins.published_like(model, folder / name)
    return ckptfix.verify(checkpoint, quick=True, sglang=VERSION, engine_flags=f"{flags} {_WITHOUT_COMPILING}", **card)


def assert_estimated(memory, measured):
    """The estimate against SGLang's own figures. That for the weights includes the kernels that it loads with them."""
    assert memory.weight_bytes == pytest.approx(measured["weight_bytes"], rel=0.06)
    assert memory.context_tokens == pytest.approx(measured["tokens"], rel=0.02)
