"""The checks of `ckptfix serve`, and its engine's life. The stand-in answers from recordings of the real engine."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ckptfix
from ckptfix.operations import token_jobs
from tests.gpu.clients import polling, status_of
from tests.loopback import free_port, recording, replaying, saved_values
from tests.pretending import is_alive, wait_for
from tests.support import (
    GPTQ,
    REFERENCE,
    TRAINED_EXAMPLE,
    codes,
    editing_json,
    editing_tensors,
    fixture,
    named,
    run_cli,
)

LLAMA = fixture("llama-llmcompressor015-fp8-dynamic")


def until_probed(engine, source=GPTQ, flags=(), **options):
    """Return the last report, of a server that is told to end as soon as it has passed."""

    def end_engine(report):
        if report.probe is not None:
            signal.raise_signal(signal.SIGTERM)

    return engine.serve(source, engine_flags=["--port", free_port(), *flags], announce=end_engine, **options)


@pytest.mark.parametrize("flags", ["--uds /run/vllm", "--ssl-certfile x", "--max-logprobs 5", "--max-model-len 16"])
def test_flags_that_rule_the_probe_out_stop_the_start_only_if_it_was_asked_for(probing, flags):
    with pytest.raises(ckptfix.CkptfixError, match="--probe") as failure:
        probing.serve(GPTQ, probe=True, engine_flags=flags)
    assert failure.value.exit_code == 2 and not probing.notes_file.exists()
    assert not probing.serve(GPTQ, strict=True, engine_flags=flags).ok and not probing.notes_file.exists()
    report = probing.serve(GPTQ, engine_flags=flags)
    assert (
        report.ok
        and named(report, "check-not-run") == {"--probe"}
        and "--middleware" not in probing.notes()["arguments"]
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGHUP, 7)])
def test_a_right_server_stays_up_and_gets_the_signals(probing, number, status, tmp_path):
    probing.acts_as("gptoss-int4")
    port = free_port()
    ready, flags = tmp_path / "ready", ("--port", port, "--host", "0.0.0.0", "--api-key", "sk-hush")
    with probing.start(GPTQ, "--ready-file", ready, "--", *flags) as process:
        wait_for(lambda: ready.exists() or process.poll() is not None)
        assert process.poll() is None and probing.is_running()
        assert status_of(port, "GET", "/v1/models") == 401
        process.send_signal(number)
        printed, log = process.communicate()
    assert process.returncode == status and not ready.exists() and not probing.is_running()
    assert "gives the checkpoint's numbers" in printed and "Computing" not in log and "sk-hush" not in printed + log


def test_a_wrong_server_answers_no_client_and_is_stopped(probing, tmp_path):
    probing.acts_as("gptoss-unpadded")
    port, page = free_port(), tmp_path / "page.html"
    with (
        polling(port, GPTQ) as statuses,
        probing.start(GPTQ, "--json", "--report", page, "--", "--port", port) as process,
    ):
        report = json.loads(process.communicate()[0])
    assert statuses[503] and statuses.keys() == {503, "unreachable"}
    assert "<h1>FAILED" in page.read_text() and "85th percentile" in page.read_text()
    assert (process.returncode, report["findings"][0]["code"]) == (1, "server-differs") and not probing.is_running()


def test_the_remedy_for_a_wrong_server_names_what_it_served(probing):
    probing.acts_as("gptoss-nan")
    report = probing.serve(GPTQ, engine_flags=["--port", free_port()])
    command = report.findings[0].command
    assert command[:3] == ["ckptfix", "trial", report.checkpoint] and "--port" in command
    assert "engine-missing" in run_cli(*command[1:]).stderr


@pytest.mark.parametrize(("role", "status"), [("3", 3), ("0", 1)])
def test_an_engine_that_ends_unprobed_is_a_failure_with_no_wait(probing, role, status):
    probing.acts_as(role)
    with probing.start(GPTQ, "--wait", 100_000, "--", "--port", free_port()) as process:
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == status and "engine-stopped" in printed


def test_an_engine_that_never_answers_is_stopped_even_if_it_lingers(probing):
    probing.acts_as("stubborn")
    with pytest.raises(ckptfix.CkptfixError, match="--wait"):
        probing.serve(GPTQ, wait=0.5, engine_flags=["--port", free_port()])
    assert not probing.is_running()


def test_garbage_is_not_started_and_its_remedy_is_one_of_serve(engine, copy, tokens_in_this_process):
    source = copy(TRAINED_EXAMPLE)
    with editing_tensors(source) as tensors:
        for name, packed in tensors.items():
            if "uint8" in str(packed.dtype):
                tensors[name] = packed << 4 | packed >> 4
    report = engine.serve(source)
    assert codes(report) == {"nibbles-swapped"} and not engine.notes_file.exists()
    command = report.findings[0].command
    assert command[:3] == ["ckptfix", "serve", str(source)] and command[-2:] == ["--undo", "nibbles-swapped"]


def test_a_second_start_runs_no_tokens_even_from_a_copy(probing, copy, monkeypatch):
    monkeypatch.setattr(token_jobs, "started_in_child", None)
    probing.acts_as("gptoss-int4")
    report = until_probed(probing, copy(GPTQ, GPTQ.name))
    assert report.ok and report.probe.ok and report.forward.tokens and not report.converted
    assert "clients-not-held" not in codes(report, "warning")


@pytest.mark.processes
def test_the_supervisor_imports_no_torch(engine):
    script = "import ckptfix, sys; assert ckptfix.serve(sys.argv[1], cache=sys.argv[2], probe=False).forward; "
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules", GPTQ, engine.cache], check=True)


def test_max_kl_and_saved_values(probing, tmp_path, tokens_in_this_process):
    assert codes(probing.serve(GPTQ, reference=REFERENCE, max_kl=1e-7, probe=False)) == {"kl-exceeded"}
    assert not probing.notes_file.exists()
    assert ckptfix.probe(REFERENCE, save=tmp_path / "other.json", report=tmp_path / "page.html").ok
    assert "<h1>OK" in (tmp_path / "page.html").read_text()
    probing.acts_as("gptoss-int4")
    assert codes(until_probed(probing, expected=tmp_path / "other.json")) == {"server-differs"}


def test_a_model_that_cannot_be_run_is_served_with_warnings_unless_the_check_was_asked_for(engine, unknown_model):
    assert codes(engine.serve(unknown_model, forward=True)) == {"check-not-run"} and not engine.notes_file.exists()
    report = engine.serve(unknown_model)
    assert report.ok and named(report, "check-not-run") == {"--forward", "--probe"}


def test_only_clear_evidence_stops_a_server(probing):
    probing.acts_as("gptoss-unpadded")
    longer = ["--hf-overrides", '{"rope_parameters": {"factor": 64}}']
    report = until_probed(probing, flags=longer)
    assert report.ok and "server-differs" in codes(report, "warning")
    assert codes(until_probed(probing, flags=longer, probe=True)) == {"server-differs"}
    assert codes(until_probed(probing, flags=["--hf-overrides", '{"num_experts_per_tok": 1}'])) == {"server-differs"}


def test_an_engine_that_ignores_the_hold_is_reported(probing, monkeypatch):
    monkeypatch.setenv("PRETEND_NO_MIDDLEWARE", "1")
    probing.acts_as("gptoss-int4")
    report = until_probed(probing)
    assert report.ok and "clients-not-held" in codes(report, "warning")


@pytest.mark.parametrize("is_first", [True, False])
def test_a_stranger_on_the_port_is_refused_and_sent_nothing(probing, is_first):
    probing.acts_as("silent")
    port = free_port()
    arguments = (GPTQ, "--json", "--", "--port", port, "--api-key", "sk-hush")
    process = None if is_first else probing.start(*arguments)
    assert is_first or probing.is_running()
    with (
        replaying(recording("gptoss-int4"), port=int(port)) as stranger,
        process or probing.start(*arguments) as process,
    ):
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["findings"][0]["code"], stranger.requests) == (3, "port-taken", [])
    assert not probing.notes_file.exists() if is_first else not probing.is_running()


def test_nothing_outlives_a_killed_ckptfix(probing, monkeypatch, tmp_path):
    monkeypatch.setenv("PRETEND_WORKER", "1")
    probing.acts_as("gptoss-int4")
    ready = tmp_path / "ready"
    with probing.start(GPTQ, "--ready-file", ready, "--", "--port", free_port()) as process:
        wait_for(ready.exists)
        with pytest.raises(ckptfix.CkptfixError, match="ready-file-taken"):
            probing.serve(GPTQ, ready_file=ready)
        stale = ready.read_text()
        process.kill()
    wait_for(lambda: not (ready.exists() or probing.is_running() or is_alive(probing.notes()["worker"])))
    ready.write_text(stale)  # As after a power cut.
    probing.acts_as("3")
    assert probing.serve(GPTQ, ready_file=ready, engine_flags=["--port", free_port()]).exit_code == 3
    assert not ready.exists() and not is_alive(probing.notes()["worker"])


@pytest.mark.parametrize("text", ["", "my notes"])
def test_the_ready_file_never_replaces_a_file_of_the_users(probing, tmp_path, text):
    (tmp_path / "ready").write_text(text)
    with pytest.raises(ckptfix.CkptfixError, match="ready-file-taken"):
        probing.serve(GPTQ, ready_file=tmp_path / "ready")
    assert (tmp_path / "ready").read_text() == text and not probing.notes_file.exists()


def test_a_python_with_no_safe_path_is_not_started_among_the_checkpoints_code(engine, copy, monkeypatch):
    monkeypatch.setattr("ckptfix.operations.serve_request._HAS_SAFE_PATH", False)
    monkeypatch.chdir(copy(GPTQ))
    assert engine.serve_unchecked(".").ok
    Path("json.py").touch()
    with pytest.raises(ckptfix.CkptfixError, match="from another folder"):
        engine.serve_unchecked(".")


@pytest.mark.processes
def test_no_python_is_imported_from_the_checkpoints_folder(engine, copy, tmp_path):
    source = copy(GPTQ)
    for module in ("typer", "typing", "torch", "pickle", "ctypes"):
        (source / f"{module}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    engine.acts_as("4")
    with engine.start(".", "--", "--port", free_port(), cwd=source) as process:
        printed = process.communicate()
    assert process.returncode == 4 and not (tmp_path / "imported").exists(), printed
    assert engine.notes()["env"]["PYTHONSAFEPATH"] == "1"


def test_a_server_that_fails_at_every_request_is_stopped_and_one_that_declines_is_not(probing, monkeypatch):
    probing.acts_as("gptoss-int4")
    monkeypatch.setenv("PRETEND_STATUS", "500")
    with pytest.raises(ckptfix.CkptfixError, match="answered 500"):
        until_probed(probing)
    monkeypatch.setenv("PRETEND_STATUS", "400")
    report = until_probed(probing)
    assert report.ok and "server-refused" in codes(report, "warning") and "could not tell" in str(report.not_checked)


def test_the_probe_has_its_own_engines_key(probing, monkeypatch):
    probing.acts_as("gptoss-unpadded")
    monkeypatch.setenv("CKPTFIX_API_KEY", "another server's")
    monkeypatch.setenv("VLLM_API_KEY", "own")
    assert codes(until_probed(probing)) == {"server-differs"}


def test_a_probe_that_was_asked_for_and_cut_short_is_no_pass(probing):
    probing.acts_as("silent")
    with probing.start(GPTQ, "--probe", "--json", "--", "--port", free_port()) as process:
        assert probing.is_running()
        process.terminate()
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["findings"][0]["code"]) == (1, "check-not-run")


def test_an_inconclusive_probe_is_said_loudly_and_stops_the_server_only_if_asked(probing, tmp_path):
    probing.acts_as("gptoss-int4")
    with editing_json(values := saved_values("gptoss-int4", tmp_path)) as saved:
        saved["noise"] = {name: [100.0] * len(noise) for name, noise in saved["noise"].items()}
    report = until_probed(probing, expected=values)
    assert report.ok and "probe-inconclusive" in codes(report, "warning")
    others = codes(report, "warning") - {"probe-inconclusive"}
    strict = until_probed(probing, expected=values, strict=True, ignore=others)
    assert not strict.ok and strict.probe is not None and not probing.is_running()
    assert codes(until_probed(probing, expected=values, probe=True)) == {"probe-inconclusive"}
