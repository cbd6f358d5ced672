"""`ckptfix serve` with a real engine whose own choice of kernel is wrong, and with one that is wrong only far in."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.gpu.test_serve import serving
from tests.gpu.test_trial import environment, source_of
from tests.gpu.trial_cases import GPTQ, GRAFT, LLAMA, NEMOTRON

pytestmark = pytest.mark.gpu

EAGER = ("--enforce-eager", "--max-model-len", "4096")
ALL_BUT_MARLIN = "factor:1.1:Marlin,few_backends"


def start(name, model, cache, results, options=(), flags=(), planted=""):
    arguments = (cache, results / f"serve-{name}.log", options, [*EAGER, *flags])
    with serving(*arguments, source_of(model, cache), environment(planted)) as (_, report, _, _):
        return report


def codes(report, severity):
    return [item["code"] for item in report["findings"] if item["severity"] == severity]


def own_choice_is_wrong(cache, results):
    first, second = (
        start(name, GPTQ, cache, results, ["--allow-lossy"], [], ALL_BUT_MARLIN) for name in ("first", "again")
    )
    for report in (first, second):
        assert report["ok"] and report["probe"]["ok"] and "backend-changed" in codes(report, "info"), report["findings"]
        assert "--moe-backend marlin" in " ".join(report["serve"])
    assert (first["trial"]["cached"], second["trial"]["cached"]) == (False, True)
    assert first["probe"]["agreement"]["longest_prompt"] > 2000


def named_backend_is_wrong(cache, results):
    report = start("named", GPTQ, cache, results, ["--allow-lossy"], ["--moe-backend", "humming"], ALL_BUT_MARLIN)
    assert codes(report, "error") == ["kernel-wrong"] and report["exit_code"] is None


def right_with_an_fp8_cache(cache, results):
    report = start("nemotron", NEMOTRON, cache, results)
    assert report["ok"] and report["trial"]["ok"] and report["probe"]["agreement"]["longest_prompt"] > 2000


def right_and_pretrained(cache, results):
    report = start("llama", LLAMA, cache, results, flags=["--linear-backend", "marlin"])
    assert report["ok"] and report["trial"]["ok"] and report["probe"]["agreement"]["longest_prompt"] > 2000


def window_too_short(cache, results):
    window = ["--hf-overrides", json.dumps({"sliding_window": 256})]
    report = start("window", GRAFT, cache, results, ["--no-trial", "--no-forward"], window)
    assert codes(report, "error") == ["server-differs"]
    assert 256 < report["probe"]["agreement"]["first_wrong_position"] < 800


JOBS = [own_choice_is_wrong, named_backend_is_wrong, right_with_an_fp8_cache, right_and_pretrained, window_too_short]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", tmp_path_factory.mktemp("results"))).resolve()
    results.mkdir(parents=True, exist_ok=True)
    jobs = [item.callspec.params["job"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor() as pool:
        yield {job: pool.submit(job, tmp_path_factory.mktemp("cache"), results) for job in jobs}


@pytest.mark.parametrize("job", JOBS)
def test_serve(job, outcomes):
    outcomes[job].result()
