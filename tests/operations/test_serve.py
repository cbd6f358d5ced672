"""`ckptfix serve` takes the place of `vllm serve`. A stand-in plays the engine, from recordings of the real one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ckptfix
from ckptfix.operations import supervision
from tests import layouts
from tests.loopback import free_port
from tests.support import EXAMPLE, GPTQ, NEMOTRON, ROOT, cli_command, codes, editing_tensors, files_of, fixture


class Engine:
    def __init__(self, folder, monkeypatch):
        self.notes_file, self.cache, self.monkeypatch = folder / "notes.json", folder / "cache", monkeypatch
        (folder / "vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/pretend_vllm.py "$@"\n')
        (folder / "vllm").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setenv("PRETEND_NOTES", str(self.notes_file))
        self.acts_as("0")

    def acts_as(self, role):
        self.monkeypatch.setenv("PRETEND_AS", role)

    def notes(self):
        wait_for(self.notes_file.exists)
        return json.loads(self.notes_file.read_text())

    def is_running(self):
        status = Path(f"/proc/{self.notes()['pid']}/stat")
        return status.exists() and status.read_text().split()[2] != "Z"

    def start(self, source, *arguments):
        command = cli_command("serve", source, "--cache", self.cache, *arguments)
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def serve(self, source, **options):
        return ckptfix.serve(source, cache=self.cache, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    return Engine(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def probed_cache(tmp_path_factory):
    """A conversion and its expected values, which take seconds to compute."""
    folder = tmp_path_factory.mktemp("probed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        engine = Engine(folder, monkeypatch)
        assert codes(engine.serve(GPTQ, probe=True, device="cpu", engine_flags=["--port", free_port()])) == {
            "engine-stopped"
        }
    return engine.cache


@pytest.fixture
def probing(engine, probed_cache):
    engine.cache = probed_cache
    return engine


def test_it_converts_once_and_becomes_the_engine(engine):
    engine.acts_as("5")
    with engine.start(EXAMPLE, "--json", "--", "--port=9000", "-q", "modelopt") as process:
        printed, log = process.communicate()
    report, notes = json.loads(printed), engine.notes()
    assert (process.returncode, notes["pid"], report["converted"]) == (5, process.pid, True)
    assert notes["arguments"] == ["serve", report["checkpoint"], "--port=9000", "--served-model-name", str(EXAMPLE)]
    assert "the engine's log" in log and ckptfix.verify(report["checkpoint"]).ok
    written = {path: path.stat().st_mtime_ns for path in engine.cache.rglob("*")}
    for options in ({"engine_flags": "--port 9001"}, {"gpu": "a100"}):
        again = engine.serve(EXAMPLE, **options)
        assert (again.converted, again.checkpoint, again.exit_code) == (False, report["checkpoint"], 5)
    assert written == {path: path.stat().st_mtime_ns for path in engine.cache.rglob("*")}


def test_it_starts_sglang_where_that_is_the_engine(engine, tmp_path):
    (tmp_path / "vllm").rename(tmp_path / "sglang")
    report = engine.serve(NEMOTRON, sglang="1.0.1", engine_flags="--tp 2")
    assert (report.ok, report.target) == (True, "modelopt")
    assert engine.notes()["arguments"] == [
        "serve",
        report.checkpoint,
        "--tp",
        "2",
        "--served-model-name",
        str(NEMOTRON),
    ]


def test_another_deployment_never_replaces_what_a_server_may_be_loading(engine):
    first = engine.serve(EXAMPLE)
    before = files_of(Path(first.checkpoint))
    second = engine.serve(EXAMPLE, no_plugin=True)
    assert (first.target, second.target) == ("nvfp4", "humming") and files_of(Path(first.checkpoint)) == before


def test_two_sources_of_one_name_do_not_share_a_folder(engine, copy):
    served = [engine.serve(copy(source, f"{place}/model")) for place, source in enumerate((EXAMPLE, GPTQ))]
    assert served[0].checkpoint != served[1].checkpoint


def test_a_source_that_serves_under_other_flags_is_not_converted(engine, synthetic):
    source = synthetic("nemotron", "nvfp4", hidden_size=384, moe_shared_expert_intermediate_size=384)
    report = engine.serve(source, vllm="0.34.0", gpu="h100", engine_flags="-tp 2")
    assert report.ok and report.target is None and not engine.cache.exists()
    assert engine.notes()["arguments"] == ["serve", str(source), "-tp", "2"]
    assert engine.notes()["env"]["VLLM_DISABLED_KERNELS"] == "HummingNvFp4LinearKernel"


def test_a_fault_that_only_the_values_show_is_repaired_or_refused(engine, copy):
    source = copy(NEMOTRON)
    with editing_tensors(source) as tensors:
        tensors["backbone.layers.1.mixer.experts.0.up_proj.weight_scale"][0, 0] = float("nan")
    refused = engine.serve(source, engine_flags="--port 9000")
    assert not refused.ok and refused.exit_code is None and not engine.notes_file.exists()
    command = refused.findings[0].command
    assert command[:3] == ["ckptfix", "serve", str(source)] and command[-3:] == ["--", "--port", "9000"]
    assert subprocess.run(cli_command(*command[1:]), capture_output=True).returncode == 0
    assert engine.notes()["arguments"][1].startswith(str(engine.cache))


def test_a_missing_tokenizer_is_taken_from_the_reference(engine, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    shutil.copy(GPTQ / "tokenizer.json", tmp_path / "tokenizer")
    assert engine.serve(NEMOTRON).needs_tokenizer
    report = engine.serve(NEMOTRON, reference=tmp_path / "tokenizer")
    assert not report.needs_tokenizer and Path(report.checkpoint, "tokenizer.json").exists()


def test_a_family_that_is_not_judged_is_served_with_the_users_flags(engine):
    source = fixture("llama-llmcompressor015-fp8-dynamic")
    assert engine.serve(source, tp=2, engine_flags="--dtype half").ok
    assert engine.notes()["arguments"] == ["serve", str(source), "--dtype", "half", "--tensor-parallel-size", "2"]


def test_a_fleet_starts_the_command_of_the_gpu_that_is_here(engine, on_machine):
    on_machine("NVIDIA B200, 10.0, 183359 MiB")
    assert "flashinfer_cutlass" in engine.serve(NEMOTRON, gpu="h100,b200", vllm="0.27.0").serve
    with pytest.raises(ckptfix.CkptfixError, match="b200"):
        engine.serve(NEMOTRON, gpu="h100,a100")


def test_the_checkpoints_own_code_runs_only_if_the_user_allows_it(engine, exported, tmp_path):
    sources = [exported("nemotron", "bf16", **sizes) for sizes in layouts.UNEVEN_SIZES["puzzle"]]
    source = layouts.uneven(sources, tmp_path / "puzzle")
    assert codes(engine.serve(source)) == {"remote-code-needed"} and not engine.notes_file.exists()
    assert engine.serve(source, engine_flags="--trust-remote-code").ok


def test_with_no_engine_nothing_is_converted(engine, monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    (tmp_path / "vllm").unlink()
    with pytest.raises(ckptfix.CkptfixError, match="engine-missing") as failure:
        engine.serve(EXAMPLE)
    assert failure.value.exit_code == 3
    assert engine.serve(EXAMPLE, dry_run=True).serve[:2] == ["vllm", "serve"] and not engine.cache.exists()


@pytest.mark.parametrize("flags", ["--uds /run/vllm", "--ssl-certfile x", "--max-logprobs 5", "--max-model-len 16"])
def test_a_server_that_could_not_be_probed_is_not_started(probing, flags):
    with pytest.raises(ckptfix.CkptfixError, match="--probe") as failure:
        probing.serve(GPTQ, probe=True, engine_flags=flags)
    assert failure.value.exit_code == 2 and not probing.notes_file.exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGHUP, 7)])
def test_a_right_server_stays_up_and_gets_the_signals(probing, number, status, tmp_path):
    probing.acts_as("gptoss-int4")
    ready, flags = tmp_path / "ready", ("--port", free_port(), "--host", "0.0.0.0", "--api-key", "secret")
    with probing.start(GPTQ, "--probe", "--ready-file", ready, "--", *flags) as process:
        wait_for(lambda: ready.exists() or process.poll() is not None)
        assert process.poll() is None and probing.is_running()
        process.send_signal(number)
        printed, log = process.communicate()
    assert process.returncode == status and not ready.exists() and not probing.is_running()
    assert "gives the checkpoint's numbers" in printed and "Computing" not in log


def test_a_wrong_server_is_stopped(probing, tmp_path):
    probing.acts_as("gptoss-unpadded")
    with probing.start(GPTQ, "--probe", "--json", "--", "--port", free_port()) as process:
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["findings"][0]["code"]) == (1, "server-differs") and not probing.is_running()


def test_the_remedy_for_a_wrong_server_names_what_it_served(probing):
    probing.acts_as("gptoss-nan")
    report = probing.serve(GPTQ, probe=True, engine_flags=["--port", free_port()])
    command = report.findings[0].command
    assert command[:3] == ["ckptfix", "verify", report.checkpoint] and "--port" in command
    assert subprocess.run(cli_command(*command[1:]), capture_output=True).returncode == 0


@pytest.mark.parametrize(("role", "status"), [("3", 3), ("0", 1)])
def test_an_engine_that_ends_unprobed_is_a_failure_with_no_wait(probing, role, status):
    probing.acts_as(role)
    with probing.start(GPTQ, "--probe", "--wait", 100_000, "--", "--port", free_port()) as process:
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == status and "engine-stopped" in printed


def test_an_engine_that_never_answers_is_stopped_even_if_it_lingers(probing, monkeypatch):
    probing.acts_as("stubborn")
    monkeypatch.setattr(supervision, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(supervision, "_POLL_SECONDS", 0.01)
    with pytest.raises(ckptfix.CkptfixError, match="--wait"):
        probing.serve(GPTQ, probe=True, wait=0.5, engine_flags=["--port", free_port()])
    assert not probing.is_running()


def test_the_engine_does_not_outlive_a_killed_ckptfix(probing):
    probing.acts_as("silent")
    with probing.start(GPTQ, "--probe", "--", "--port", free_port()) as process:
        assert probing.is_running()
        os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: not probing.is_running())
