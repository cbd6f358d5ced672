"""The patch in upstream/: its own test fails without it, and with it vLLM serves ModelOpt's gpt-oss with no plugin."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.engines.patched_vllm import ITS_TEST, RELEASE, patched_vllm, renamed
from tests.gpu import test_trial
from tests.gpu.trial_cases import TWO_RANKS
from tests.support import TRAINED_EXAMPLE, cli_command

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not test_trial.RELEASE.startswith(RELEASE), reason="another release")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", folder)).resolve()
    patched = patched_vllm(folder / "patched")
    its_test = shutil.copy(patched / ITS_TEST, folder)
    shutil.rmtree(patched / "tests")

    def run(name, command, is_patched=True, planted=""):
        env = os.environ | test_trial.environment(planted) | {"VLLM_PLUGINS": "planted_faults"}
        if is_patched:
            env["PYTHONPATH"] = os.pathsep.join([str(patched), env["PYTHONPATH"]])
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        (results / f"upstream-{name}.txt").write_text(done.stdout + done.stderr)
        return done

    def trial(checkpoint, flags=""):
        flags = shlex.split(f"{test_trial.PLAIN_KERNELS['vllm']} --linear-backend marlin {flags}")
        return cli_command("trial", checkpoint, "--json", "--layers", "99", "--", *flags)

    export, own_test = renamed(TRAINED_EXAMPLE, folder / "renamed"), [sys.executable, "-m", "pytest", "-q", its_test]
    cases = {
        "test": (own_test,),
        "test-unpatched": (own_test, False),
        "renamed": (trial(export),),
        "renamed-unpatched": (trial(export), False),
        "renamed-tp2": (trial(export, TWO_RANKS), True, "one_gpu"),
        "exported": (trial(TRAINED_EXAMPLE),),
    }
    with ThreadPoolExecutor() as pool:
        yield {name: pool.submit(run, name, *case) for name, case in cases.items()}


def test_its_own_test_passes_only_with_it(runs):
    assert "4 passed" in runs["test"].result().stdout
    assert "3 failed, 1 passed" in runs["test-unpatched"].result().stdout


@pytest.mark.parametrize("name", ["renamed", "renamed-tp2", "exported"])
def test_the_trial_passes_with_no_plugin(name, runs):
    report = json.loads(runs[name].result().stdout)
    assert report["ok"], report["findings"]
    assert all("Marlin" in module["kernel"] for module in report["modules"] if module["kind"] == "moe")


def test_stock_vllm_refuses_the_same_files(runs):
    assert json.loads(runs["renamed-unpatched"].result().stdout)["findings"][0]["code"] == "engine-refused"
