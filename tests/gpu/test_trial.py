"""`ckptfix trial` on the real engine, healthy and broken. Reports, logs and figures go to CKPTFIX_GPU_RESULTS."""

import json
import multiprocessing
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata, util
from pathlib import Path

import pytest
from filelock import FileLock

import ckptfix
from benchmarks.checkpoints import make_checkpoint
from tests.gpu import keeping
from tests.gpu.bench import HERE
from tests.gpu.test_probe import DEEP
from tests.gpu.trial_cases import FAULTY, HEALTHY
from tests.support import corpus, is_at_hand

pytestmark = pytest.mark.gpu

FORKS = multiprocessing.get_context("forkserver")
ENGINE = "sglang" if util.find_spec("sglang") else "vllm"
RELEASE = metadata.version(ENGINE) if util.find_spec(ENGINE) else ""
# These run on an install without FlashAttention and FlashInfer too.
PLAIN_KERNELS = {
    "vllm": "--attention-backend TRITON_ATTN",
    "sglang": "--attention-backend triton --sampling-backend pytorch --grammar-backend none",
}
ENVIRONMENT = {
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


def for_this_engine(cases):
    chosen = [case for case in cases if f"{ENGINE} {RELEASE}".startswith(case.engines)]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def source_of(name, folder):
    if name in DEEP:
        family, scheme, layers, settings = DEEP[name]
        return make_checkpoint(family, scheme, folder / name, layers, **settings)
    if is_at_hand(name):
        return corpus(name)
    if not (path := Path(os.environ.get("CKPTFIX_GPU_MODELS", ""), name)).exists():
        pytest.skip(f"needs {name} in CKPTFIX_GPU_MODELS")
    return path


def checkpoint_for(case, folder):
    source = source_of(case.source, folder)
    if case.to is None:
        return source
    output = folder / "-".join([case.source, case.to, *case.convert])
    with FileLock(f"{output}.made"):
        report = ckptfix.convert(source, output, to=case.to, **case.convert, **{ENGINE: RELEASE})
    assert report.ok, report.findings
    return output


def environment(planted):
    path = os.pathsep.join([str(HERE / "planted"), os.environ.get("PYTHONPATH", "")])
    return ENVIRONMENT | {"PLANTED": planted, "PYTHONPATH": path, "CKPTFIX_DEBUG": "1"}


def run_case(case, folder, results):
    options = case.options.replace("DIR", str(folder / f"{case.name}-reproducer")).split()
    flags = shlex.split(f"{PLAIN_KERNELS[ENGINE]} {case.flags}")
    arguments = ["trial", checkpoint_for(case, folder), "--json", *options, "--", *flags]
    process = FORKS.Process(
        target=keeping.run, args=(arguments, environment(case.planted), results / case.name, case.keeps)
    )
    process.start()
    process.join()
    return process.exitcode, json.loads((results / f"{case.name}.json").read_text())


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The cases that were selected, side by side."""
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", tmp_path_factory.mktemp("results"))).resolve()
    results.mkdir(parents=True, exist_ok=True)
    folder = tmp_path_factory.mktemp("trials")
    FORKS.set_forkserver_preload([keeping.__name__, "transformers.models.gpt_oss.modeling_gpt_oss"])
    items = [
        item for item in request.session.items if "outcomes" in item.fixturenames and item.module is request.module
    ]
    with ThreadPoolExecutor(int(os.environ.get("CKPTFIX_GPU_AT_ONCE", "8"))) as pool:
        cases = [item.callspec.params["case"] for item in items]
        yield {case.name: pool.submit(run_case, case, folder, results) for case in cases}


@for_this_engine(HEALTHY)
def test_a_right_engine_passes(case, outcomes):
    status, report = outcomes[case.name].result()
    assert (status, [item for item in report["findings"] if item["code"] != "window-one-short"]) == (0, [])
    assert all(module["kernel"] and not module["unreached_experts"] for module in report["modules"])


@for_this_engine(FAULTY)
def test_a_fault_is_found_in_its_own_module(case, outcomes):
    status, report = outcomes[case.name].result()
    (error,) = [item for item in report["findings"] if item["severity"] == "error"]
    assert status == 1 and case.says in error["message"], error
    if case.wrong.startswith("engine-"):
        assert error["code"] == case.wrong and Path(report["log"]).stat().st_size
    else:
        assert {module["kind"] for module in report["modules"] if not module["ok"]} == {case.wrong}
    assert bool(report["reproducer"]) == ("--reproducer" in case.options)
    if case.finds:
        assert report["chosen"]["outcome"] == "right" and case.finds in error["fix"]
        assert shlex.join(report["chosen"]["flags"]) in shlex.join(report["serve"])
