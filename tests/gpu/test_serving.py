"""Converted checkpoints, served by the real engine, give the distributions of their own quantized weights."""

import numpy as np
import pytest
from safetensors import safe_open

from tests.gpu import cases
from tests.gpu.bench import Bench, find_deployment, is_trained
from tests.support import corpus

pytestmark = pytest.mark.gpu


def for_each(table):
    return pytest.mark.parametrize("case", table, ids=lambda case: case.name)


def selected(request, *, timed):
    chosen = (item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec"))
    return [case for case in chosen if isinstance(case, cases.Case) and (case.mode == "timed") == timed]


@pytest.fixture(scope="module")
def bench(request, tmp_path_factory):
    """Starts every selected case at once; each test then waits for its own."""
    bench = Bench(tmp_path_factory.mktemp("gpu"), *find_deployment())
    bench.start(selected(request, timed=False))
    yield bench
    bench.close()


@pytest.fixture(scope="module")
def quiet_bench(request, bench):
    bench.wait_until_idle()
    bench.start(selected(request, timed=True))
    return bench


def assert_right(case, outcome):
    assert outcome.served, outcome.log[-4000:]
    assert outcome.figures["median"] >= case.median
    assert outcome.figures["mean"] >= case.mean
    if case.mode in ("graphs", "timed"):
        assert outcome.figures["decode_median"] >= 0.9995
    if is_trained(case.source):
        assert outcome.figures["text_agreement"] >= 0.9, outcome.figures["text"]


@for_each(cases.SERVED)
def test_distributions(bench, case):
    outcome = bench.outcome(case)
    assert_right(case, outcome)
    if case.plugin and case.to in cases.PLUGIN_TARGETS:
        # The fallback is right too, so only this shows that the self-check passed the fast path.
        where = case.environment.get("CKPTFIX_ROUTING_WEIGHTS", "inside")
        assert f"on Marlin, routing weights {where} the kernel" in outcome.log
    else:
        assert "ckptfix: " not in outcome.log
        kernels, predicted = outcome.figures["kernels"], outcome.figures["predicted_kernel"]
        assert len(kernels) == bool(predicted) or "dense-layers" in case.label
        assert not predicted or any(predicted in kernel.lower() for kernel in kernels)


@for_each(cases.WITH_FP8_KV)
def test_kv_scales_reach_attention(bench, case):
    outcome = bench.outcome(case)
    assert outcome.served, outcome.log[-4000:]
    assert outcome.figures["kv_dtypes"] == ["fp8"]
    with safe_open(next(corpus(case.source).glob("*.safetensors")), "pt") as shard:
        names = sorted(name for name in shard.keys() if name.endswith(("k_scale", "v_scale")))  # noqa: SIM118
        stored = [shard.get_tensor(name).item() for name in names]
    np.testing.assert_allclose(np.ravel(outcome.figures["kv_scales"]), stored or 1, rtol=2**-8)


@for_each([cases.UNCALIBRATED_KV])
def test_uninitialized_kv_scales_are_served_wrongly(bench, case):
    outcome = bench.outcome(case)
    assert outcome.served, outcome.log[-4000:]
    assert not outcome.figures["median"] >= 0.999


@for_each([cases.MXFP4_WITH_PLUGIN])
def test_the_plugin_changes_nothing_for_other_checkpoints(bench, case):
    loaded, absent = bench.outcome(case), bench.outcome(cases.MXFP4_WITHOUT_PLUGIN)
    assert loaded.served and absent.served
    np.testing.assert_array_equal(loaded.distributions, absent.distributions)


@for_each(cases.TIMED)
def test_load_time_and_decode_throughput(quiet_bench, case):
    """The figures go to the results folder. They count only if the answers are right."""
    outcome = quiet_bench.outcome(case)
    assert_right(case, outcome)
    assert {"load_s", "tokens_per_s_batch_1", "tokens_per_s_batch_64"} <= outcome.figures.keys()
