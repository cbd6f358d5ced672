"""`ckptfix probe` against the real `vllm serve`.

Each server's raw replies go to CKPTFIX_GPU_RESULTS/probe/CASE.json.xz before anything is judged. Those in
tests/data/probe are such recordings, and tests/live/test_probe.py replays them on a loopback server.
"""

import json
import lzma
import os
import random
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import ckptfix
from benchmarks.checkpoints import make_checkpoint
from ckptfix.context import Team
from ckptfix.forward.prompts import choose_prompts
from ckptfix.mappers.dialects import compressed_tensors
from ckptfix.operations.loading import load
from ckptfix.storage.arrays import constant
from ckptfix.storage.locating import locate
from ckptfix.storage.plan import plan_checkpoint
from ckptfix.storage.writer import write_file
from tests.gpu import cases
from tests.gpu.bench import TOKENIZER, find_deployment, is_trained, outside_pytest
from tests.gpu.cases import VOCABULARY
from tests.loopback import free_port
from tests.support import corpus, is_at_hand

pytestmark = pytest.mark.gpu

START_LIMIT_S = int(os.environ.get("CKPTFIX_GPU_START_LIMIT", 900))
_draw = random.Random(0).random
PROMPTS = [[3 + int(_draw() * (VOCABULARY - 3)) for _ in range(length)] for length in (160, 64, 32)]
SMALL_ENGINE = (
    "--max-model-len 512 --max-num-batched-tokens 512 --max-num-seqs 4 --gpu-memory-utilization 0.05 "
    "--kv-cache-memory-bytes 400000000 --attention-backend TRITON_ATTN --host 127.0.0.1 --served-model-name model"
)
# Rounding noise and routing flips grow with depth, so these have the real models' layers and experts, but narrow.
NARROW = {"vocab_size": VOCABULARY, "hidden_size": 448, "num_attention_heads": 8, "num_key_value_heads": 2}
DEEP = {
    "deep-gpt-oss": ("gpt-oss", "gptq", 24, NARROW | {"intermediate_size": 256}),
    "deep-nemotron": (
        "nemotron",
        "nvfp4",
        52,
        NARROW
        | {"hidden_size": 512, "moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 256}
        | {"mamba_num_heads": 16, "n_groups": 2, "head_dim": 64},
    ),
}
GPTQ = "gptoss-square-onecomp140-g64"


@dataclass(frozen=True)
class Server:
    name: str
    source: str
    to: str
    """A target of `convert`; or `unpadded` and `nan`, which `convert` would never write."""
    backend: str | None = "marlin"
    fails_with: str | None = None
    flags: tuple[str, ...] = ("--enforce-eager",)
    allow_lossy: bool = False


SERVERS = [
    Server("nemotron-mixed", "nemotron-modelopt049-mixed", "modelopt"),
    Server("nemotron-nvfp4", "nemotron-modelopt049-nvfp4", "modelopt"),
    Server("gptoss-int4", GPTQ, "int4"),
    Server("gptoss-unpadded", GPTQ, "unpadded", "triton", "server-differs"),
    Server("gptoss-nvfp4", "gptoss-square-modelopt049-nvfp4", "nvfp4", None),
    Server("gptoss-nan", GPTQ, "nan", "triton", "server-not-finite"),
    Server("gptoss-fp8kv", "gptoss-square-modelopt049-nvfp4-fp8kv", "nvfp4", None),
    Server("nemotron-w4a4", "nemotron-modelopt049-nvfp4", "modelopt", "emulation"),
    Server("deep-gptoss-int4", "deep-gpt-oss", "int4"),
    Server("deep-gptoss-unpadded", "deep-gpt-oss", "unpadded", "triton", "server-differs"),
    Server("trained-nvfp4", cases.TRAINED_NVFP4, "nvfp4", None),
    Server("trained-onecomp", cases.TRAINED_ONECOMP, "int4", allow_lossy=True),
    Server("trained-kvcast", cases.TRAINED_KVCAST, "modelopt"),
    # Through 52 random layers, bf16 rounding alone leaves nothing of the predictions.
    Server("deep-nemotron", "deep-nemotron", "modelopt", fails_with="probe-inconclusive"),
]


def quick_start(server):
    """Tuning Mamba's Triton kernels and compiling Humming's linear one each take minutes, at every start."""
    # With Marlin's gone too, the linear layers fall back on emulation, and round their inputs as the experts do.
    unwanted = "HummingNvFp4LinearKernel" + ",MarlinNvFp4LinearKernel" * (server.backend == "emulation")
    return {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1", "VLLM_DISABLED_KERNELS": unwanted}


def write_unpadded(source, folder, poisoned=False):
    """int4 in vLLM's layout at the source's own hidden size, which sends it to the kernel that drops the biases."""
    model = load(locate(source)).model
    if poisoned:
        name = "model.norm.weight"
        nan = constant(np.full(model.tensors[name].shape, np.nan, np.float32), "F32")
        model = replace(model, tensors={**model.tensors, name: nan})
    folder.mkdir()
    for file in plan_checkpoint(compressed_tensors.write(model), 1 << 32):
        write_file(file, folder / file.name, Team(1), lambda count: None)


def prepare(server, folder, vllm, gpu):
    """The checkpoint, and the flags that serve it."""
    output = folder / server.name
    if server.source in DEEP:
        family, scheme, layers, settings = DEEP[server.source]
        source = make_checkpoint(family, scheme, folder / f"{server.name}-source", layers, **settings)
    else:
        source = corpus(server.source)
    if server.to in ("unpadded", "nan"):
        write_unpadded(source, output, poisoned=server.to == "nan")
        flags = []
    else:
        report = ckptfix.convert(source, output, to=server.to, allow_lossy=server.allow_lossy, vllm=vllm, gpu=gpu)
        assert report.ok, report.findings
        flags = report.serve[3:]
    return output, [*flags, *(["--moe-backend", server.backend] if server.backend else []), *server.flags]


def prompts_of(server, checkpoint):
    """A trained model gets the built-in texts, as a user's probe does."""
    return (
        list(map(list, choose_prompts(None, [locate(checkpoint)], 2048).ids)) if is_trained(server.source) else PROMPTS
    )


def ask(url, path, body=None):
    request = urllib.request.Request(
        url + path, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=START_LIMIT_S)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return {"path": path, "request": body, "status": reply.status, "reply": reply.read().decode()}


@contextmanager
def serving(checkpoint, flags, environment, log):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(checkpoint), *flags]
    command += [*SMALL_ENGINE.split(), "--port", port]
    command += [] if (checkpoint / "tokenizer.json").exists() else ["--tokenizer", str(TOKENIZER)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=outside_pytest(environment), stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_LIMIT_S
    try:
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            with suppress(OSError):
                ask(url, "/v1/models")
                break
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def record(url, prompts):
    """The exchanges of a probe, and those of three requests that a server refuses."""
    prefill = {"model": "model", "max_tokens": 1, "temperature": 0, "prompt_logprobs": 20}
    decode = {"model": "model", "prompt": prompts[0][:16], "max_tokens": 32, "temperature": 0, "logprobs": 20}
    decode |= {"ignore_eos": True, "return_tokens_as_token_ids": True}
    exchanges = [ask(url, "/v1/models"), ask(url, "/version")]
    exchanges += [ask(url, "/v1/completions", prefill | {"prompt": prompt}) for prompt in prompts]
    if exchanges[-1]["status"] != 200:
        return exchanges  # Generating from NaN stops vLLM's engine.
    exchanges.append(ask(url, "/v1/completions", decode))
    with suppress(LookupError, ValueError, TypeError):
        tokens = json.loads(exchanges[-1]["reply"])["choices"][0]["logprobs"]["tokens"]
        written = [int(token.removeprefix("token_id:")) for token in tokens]
        exchanges.append(ask(url, "/v1/completions", prefill | {"prompt": decode["prompt"] + written}))
    for change in ({"prompt_logprobs": 21}, {"model": "another"}, {"prompt": [3] * 600}):
        with suppress(OSError):
            exchanges.append(ask(url, "/v1/completions", prefill | {"prompt": [3, 4]} | change))
    return exchanges


def serve_and_probe(server, folder, results, vllm, gpu):
    checkpoint, flags = prepare(server, folder, vllm, gpu)
    prompts, expected = folder / f"{server.name}-prompts.json", results / f"{server.name}.expected.json"
    ids = prompts_of(server, checkpoint)
    prompts.write_text(json.dumps(ids))
    probe = [sys.executable, "-m", "ckptfix", "probe"]
    # In a process of its own, while the server starts.
    given = [] if is_trained(server.source) else ["--prompts", str(prompts)]
    saving = subprocess.Popen([*probe, str(checkpoint), "--save", str(expected), *given])
    with serving(checkpoint, flags, quick_start(server), results / f"{server.name}.log") as url:
        recording = {"vllm": vllm, "gpu": gpu, "flags": flags, "exchanges": record(url, ids)}
        (results / f"{server.name}.json.xz").write_bytes(lzma.compress(json.dumps(recording).encode()))
        assert saving.wait() == 0 or server.to == "nan"
        # A checkpoint that holds NaN has no expected values, so that server is held to those of the sound one.
        if server.to == "nan":
            ckptfix.probe(ckpt=corpus(server.source), save=expected, prompts=prompts)
        report = ckptfix.probe(url, expected=expected, gpu=gpu, moe_backend=server.backend)
    (results / f"{server.name}.report.json").write_text(json.dumps(report.to_dict()))
    return report


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Starts every selected server at once; each test then waits for its own."""
    deployment, folder = find_deployment(), tmp_path_factory.mktemp("probe")
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", folder)).resolve() / "probe"
    results.mkdir(parents=True, exist_ok=True)
    chosen = [item.callspec.params.get("server") for item in request.session.items if hasattr(item, "callspec")]
    with ThreadPoolExecutor(int(os.environ.get("CKPTFIX_GPU_JOBS", len(SERVERS)))) as pool:
        yield {
            server.name: pool.submit(serve_and_probe, server, folder, results, *deployment)
            for server in chosen
            if isinstance(server, Server) and (server.source in DEEP or is_at_hand(server.source))
        }


@pytest.mark.parametrize("server", SERVERS, ids=lambda server: server.name)
def test_probe_tells_right_servers_from_wrong(outcomes, server):
    if server.name not in outcomes:
        pytest.skip("needs a checkpoint that is not in the repository")
    report = outcomes[server.name].result()
    errors = [item.code for item in report.findings if item.severity == "error"]
    assert errors == ([server.fails_with] if server.fails_with else [])
    assert report.ok == (server.fails_with is None)
