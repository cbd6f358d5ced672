"""`ckptfix serve`, from the trained ModelOpt export to the real `vllm serve`."""

import fcntl
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.gpu.bench import find_deployment, outside_pytest
from tests.gpu.clients import polling
from tests.gpu.test_probe import ask
from tests.loopback import free_port
from tests.support import TRAINED_EXAMPLE, cli_command

pytestmark = pytest.mark.gpu

SMALL_ENGINE = (
    "--max-model-len 2048 --max-num-batched-tokens 2048 --max-num-seqs 4 --gpu-memory-utilization 0.05 "
    "--kv-cache-memory-bytes 400000000 --attention-backend TRITON_ATTN --host 127.0.0.1"
)
# The user's line as it might have been written for the export. vLLM would refuse both flags.
WRITTEN_FOR_THE_EXPORT = ("--quantization", "modelopt_fp4", "--dtype", "float16")
# With no torch.compile, which needs the very torch that vLLM was built for.
GRAPHS = ("-cc.mode=0", "-cc.cudagraph_mode=FULL_DECODE_ONLY", "-cc.cudagraph_capture_sizes=[1,2,4]")
# The second start has other flags, so it adds these to the cache, and nothing else.
KEPT_BY_FLAGS = (".flags", ".trial")
KEY = "sk-not-for-the-log"
ONE_EXPERT_TOO_FEW = ("--hf-overrides", '{"num_experts_per_tok": 1}', "--enforce-eager")


@contextmanager
def serving(cache, log, options, flags, source=TRAINED_EXAMPLE, env=None):
    """Yields the process, its report, its URL, and what a client was told until that report."""
    port = free_port()
    command = cli_command("serve", source, "--cache", cache, "--json", *options)
    command += ["--", *SMALL_ENGINE.split(), "--port", port, *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=outside_pytest(env or {}), stdout=subprocess.PIPE, stderr=output, text=True
        )
    try:
        with polling(port, source) as statuses:
            report = json.loads(process.stdout.readline())
        log.with_suffix(".json").write_text(json.dumps(report | {"polled": statuses}))
        yield process, report, f"http://127.0.0.1:{port}", statuses
    finally:
        process.terminate()
        process.wait(60)


def is_listening(url):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def twice(cache, results):
    outcomes = []
    for name, flags in (("first", GRAPHS), ("second", ("--enforce-eager",))):
        log = results / f"serve-{name}.log"
        with serving(cache, log, [], [*WRITTEN_FOR_THE_EXPORT, *flags]) as (process, report, url, _):
            body = {"model": str(TRAINED_EXAMPLE), "prompt": "In the beginning", "max_tokens": 24, "temperature": 0}
            reply = ask(url, "/v1/completions", body) if report["ok"] else None
            process.send_signal(signal.SIGTERM)
            files = (path for path in cache.rglob("*") if path.is_file() and path.suffix not in KEPT_BY_FLAGS)
            written = {path: path.stat().st_mtime_ns for path in files}
            outcomes.append((report, reply, process.wait(60), is_listening(url), written))
            (results / f"serve-{name}.reply.json").write_text(json.dumps(reply))
    return outcomes


def wrong(cache, results):
    with serving(cache, results / "serve-wrong.log", ["--no-trial"], ONE_EXPERT_TOO_FEW) as (
        process,
        report,
        url,
        statuses,
    ):
        return report, process.wait(60), is_listening(url), statuses


def killed(cache, results):
    ready, log = cache / "ready", results / "serve-killed.log"
    with serving(cache, log, ["--ready-file", ready], ["--enforce-eager", "--api-key", KEY]) as (process, report, _, _):
        before = psutil.Process(process.pid).children(recursive=True)
        was_ready = ready.exists()
        process.kill()
        left = psutil.wait_procs(before, timeout=30)[1]
        left = [child for child in left if child.status() != psutil.STATUS_ZOMBIE]
        return report, was_ready, ready.exists(), len(before), left, log.read_text()


def dying(cache, results):
    with serving(cache, results / "serve-dying.log", ["--no-trial"], ["--load-format", "no-such"]) as (
        process,
        report,
        *_,
    ):
        return report, process.wait(60)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Starts the servers of every selected test at once."""
    find_deployment()
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", tmp_path_factory.mktemp("results"))).resolve()
    results.mkdir(parents=True, exist_ok=True)
    jobs = [item.callspec.params["job"] for item in request.session.items if item.module is request.module]
    with (results / "turns").open("a") as turns, ThreadPoolExecutor() as pool:
        fcntl.flock(turns, fcntl.LOCK_SH)
        yield {job: pool.submit(job, tmp_path_factory.mktemp("cache"), results) for job in jobs}


@pytest.mark.parametrize("job", [twice])
def test_the_export_becomes_a_server_that_answers_and_a_second_start_converts_nothing(outcomes, job):
    first, second = outcomes[job].result()
    for report, reply, status, is_left_running, _ in (first, second):
        assert report["ok"] and report["probe"]["ok"] and report["target"] == "nvfp4", report["findings"]
        assert report["forward"] and not {"clients-not-held", "check-not-run"} & {f["code"] for f in report["findings"]}
        assert reply["status"] == 200 and len(json.loads(reply["reply"])["choices"][0]["text"].split()) > 5
        assert (status, is_left_running) == (0, False)
    assert (first[0]["converted"], second[0]["converted"]) == (True, False)
    assert first[-1] == second[-1]


@pytest.mark.parametrize("job", [wrong])
def test_a_wrong_server_answers_no_client_and_is_stopped(outcomes, job):
    report, status, is_left_running, statuses = outcomes[job].result()
    assert statuses[503] and statuses.keys() == {503, "unreachable"}
    assert [item["code"] for item in report["findings"] if item["severity"] == "error"] == ["server-differs"]
    assert (status, is_left_running) == (1, False)


@pytest.mark.parametrize("job", [dying])
def test_an_engine_that_dies_is_noticed(outcomes, job):
    report, status = outcomes[job].result()
    assert report["findings"][0]["code"] == "engine-stopped" and status == report["exit_code"] != 0


@pytest.mark.parametrize("job", [killed])
def test_nothing_outlives_a_killed_ckptfix_and_the_key_is_not_logged(outcomes, job):
    report, was_ready, is_ready, processes, left, log = outcomes[job].result()
    assert report["probe"]["ok"] and processes > 2
    assert (was_ready, is_ready, left) == (True, False, [])
    assert KEY not in log + json.dumps(report)
