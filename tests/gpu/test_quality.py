"""Restored and recalibrated outputs pass the trial, and a GPU ranks modules as a CPU does."""

import json
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ckptfix
from tests.gpu.test_trial import ENGINE, PLAIN_KERNELS, environment
from tests.gpu.trial_cases import EMULATION, GPT_OSS, NEMOTRON
from tests.support import cli_command, corpus, reference_of

pytestmark = [pytest.mark.gpu, pytest.mark.whole_texts, pytest.mark.skipif(ENGINE != "vllm", reason="needs vLLM")]

# The source, the options of convert, and the engine's flags. Only emulation reads NVFP4's input scales on Hopper.
REPAIRS = {
    "restored-gpt-oss": (GPT_OSS, {"restore": ["model.layers.0", "model.layers.2.self_attn.o_proj"]}, ""),
    "restored-nemotron": (NEMOTRON, {"restore": ["backbone.layers.{0,1}", "*.8.mixer.{q,k,v}_proj"]}, ""),
    "restored-awq": ("nemotron-trained-llmcompressor015-awq", {"restore": ["backbone.layers.[0-3]"]}, ""),
    "recalibrated-gpt-oss": (GPT_OSS, {"recalibrate": True, "to": "cutlass"}, "--kv-cache-dtype fp8"),
    "recalibrated-nemotron": (NEMOTRON, {"recalibrate": True}, EMULATION),
}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", folder)).resolve()

    def repaired(name, source, options, flags):
        flags = f"{PLAIN_KERNELS[ENGINE]} {flags}"
        reference = reference_of(source)
        report = ckptfix.convert(corpus(source), folder / name, reference=reference, engine_flags=flags, **options)
        assert report.ok and (report.restoration or report.recalibration), report.findings
        return report

    def trial(name, report):
        command = cli_command("trial", folder / name, "--json", "--layers", "99", "--", *report.serve[3:])
        env = os.environ | environment("") | report.serve_env
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        (results / f"quality-{name}.txt").write_text(f"{shlex.join(report.serve)}\n{done.stdout}{done.stderr}")
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckptfix.engines.installed.ask_parser", lambda *request: None)  # The trials ask it.
        yield {name: pool.submit(trial, name, repaired(name, *case)) for name, case in REPAIRS.items()}


@pytest.mark.parametrize("name", REPAIRS)
def test_a_repaired_output_passes_the_trial(name, trials):
    report = trials[name].result()
    assert report["ok"] and report["modules"], report["findings"]


@pytest.mark.parametrize("source", [GPT_OSS, NEMOTRON])
def test_the_ranking_is_the_cpus(source):
    def recovered(device):
        report = ckptfix.verify(corpus(source), reference=reference_of(source), vllm="none", device=device)
        return {group.pattern: group.kl_recovered for group in report.forward.ranking}

    assert (on_gpu := recovered("cuda")) and on_gpu == pytest.approx(recovered("cpu"), rel=0.1, abs=2e-5)
