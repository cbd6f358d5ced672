"""The real SGLang, started with the command that ckptfix prints, against transformers, the verdict and the probe.

Logs, figures and each probe's exchanges go to CKPTFIX_GPU_RESULTS/sglang. Those in tests/data/probe are such
recordings. The flags keep to Triton and Marlin, so an install without FlashInfer and FlashAttention will do.
"""

import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pytest
from tokenizers import Tokenizer

import ckptfix
from ckptfix.context import Team
from ckptfix.live.connection import Connection
from ckptfix.mappers.dialects import compressed_tensors
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from ckptfix.storage.plan import plan_checkpoint
from ckptfix.storage.writer import write_file
from ckptfix.transforms.recoding import regrouped
from tests.engines.sglang import memory_cases
from tests.gpu.bench import HERE, cosines, is_trained, outside_pytest
from tests.gpu.clients import polling, status_of
from tests.gpu.test_probe import PROMPTS, START_LIMIT_S, ask
from tests.loopback import free_port
from tests.support import cli_command, config_of, corpus, editing_json

pytestmark = pytest.mark.gpu

PLAIN_KERNELS = "--attention-backend triton --sampling-backend pytorch --grammar-backend none --watchdog-timeout 1800"
SMALL = "--mem-fraction-static 0.6 --max-total-tokens 4096 --max-running-requests 4 --context-length 1024"
EAGER = "--disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-radix-cache --disable-overlap-schedule"
PROBING = threading.Lock()
GPT_OSS, KVCAST = "gptoss-trained-modelopt049-nvfp4", "nemotron-trained-modelopt049-nvfp4-kvcast"
GPTQ_NVFP4, MIXED = "nemotron-trained-llmcompressor015-gptq-nvfp4", "nemotron-modelopt049-mixed"


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    convert: dict = field(default_factory=dict)
    flags: str = EAGER
    env: dict = field(default_factory=dict)
    rule: str | None = None
    """The rule that foresees its failure. `convert` would not write such a checkpoint, so it is made by `unmended`."""
    stops_with: str | None = None
    median: float = 0.9999


CASES = [
    Case("gptoss-mxfp4", GPT_OSS, {"to": "mxfp4"}),
    Case("gptoss-mxfp4-padded", GPT_OSS, {"to": "mxfp4", "pad_hidden": 256}),
    Case("gptoss-bf16", GPT_OSS),
    Case("gptoss-bf16-graphs", GPT_OSS, flags="--disable-prefill-cuda-graph"),
    Case("nemotron-bf16", KVCAST, {"to": "bf16", "moe_backend": "triton"}),
    Case("nemotron-nvfp4", KVCAST),
    Case("nemotron-gptq-nvfp4", GPTQ_NVFP4),
    Case("nemotron-compressed-tensors", GPTQ_NVFP4, {"to": "same"}),
    Case("nemotron-modelopt042", "nemotron-modelopt042-nvfp4"),
    # Rounding the inputs to FP8 moves a random model this far in transformers too.
    Case("nemotron-mixed-triton", MIXED, env={"USE_TRITON_W8A8_FP8_KERNEL": "1"}, median=0.997),
    Case("gptoss-int4", "gptoss-square-onecomp140-g64", rule="sglang-layout-refused"),
    Case("nemotron-mixed", MIXED, rule="sglang-fp8-linears-unproven", stops_with="size of scales_a is not matched"),
    Case(
        "nemotron-mixed-marlin",
        MIXED,
        env={"SGLANG_FORCE_FP8_MARLIN": "1"},
        rule="sglang-marlin-fp8-tiles",
        stops_with="size_n = 648",
    ),
    Case("nemotron-narrow", "nemotron-llmcompressor015-nvfp4", rule="sglang-marlin-expert-share", stops_with="% 64"),
    Case("nemotron-int4", "nemotron-trained-llmcompressor015-awq", rule="sglang-experts-need-gate", stops_with="gated"),
]


def unmended(source, folder):
    """Nemotron with only its Mamba groups mended; gpt-oss as vLLM's int4, in the groups of 32 that SGLang starts on."""
    if config_of(source)["model_type"] == "nemotron_h":
        shutil.copytree(source, folder)
        with editing_json(folder / "config.json") as config:
            config["mamba_n_groups"] = config["n_groups"]
        return
    for_vllm = folder.with_suffix(".vllm")
    assert ckptfix.convert(source, for_vllm, to="int4", vllm="0.34.0", gpu="sm90").ok
    model = load(locate(for_vllm)).model
    model = model.mapped(lambda matrix: regrouped(matrix, 32), [n for n, m in model.matrices.items() if not m.is_dense])
    folder.mkdir()
    for file in plan_checkpoint(compressed_tensors.write(model), 1 << 32):
        write_file(file, folder / file.name, Team(1), lambda count: None)


def prepare(case, folder, sglang):
    """Return the checkpoint, and the verdict on it with the case's flags."""
    checkpoint, source = folder / case.name, corpus(case.source)
    if case.rule:
        unmended(source, checkpoint)
    else:
        converted = ckptfix.convert(source, checkpoint, sglang=sglang, **case.convert)
        assert converted.ok, converted.findings
    flags = f"{PLAIN_KERNELS} {SMALL} {case.flags} --served-model-name model"
    flags += "" if (checkpoint / "tokenizer.json").exists() else " --skip-tokenizer-init"
    with mock.patch.dict(os.environ, case.env):
        backend = case.convert.get("moe_backend")
        return checkpoint, ckptfix.verify(checkpoint, sglang=sglang, moe_backend=backend, engine_flags=flags)


@contextmanager
def running(command, log, env=None):
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=outside_pytest(env or {}), stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def happens(process, condition):
    """Wait for the condition, and return False if the process ends first."""
    deadline = time.monotonic() + START_LIMIT_S
    while process.poll() is None:
        assert time.monotonic() < deadline
        with suppress(OSError):
            if condition():
                return True
        time.sleep(1)
    return False


def full_distributions(url, prompt, vocabulary):
    request = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1, "temperature": 0}, "return_logprob": True}
    reply = ask(url, "/generate", request | {"logprob_start_len": 0, "token_ids_logprob": list(range(vocabulary))})
    positions = json.loads(reply["reply"])["meta_info"]["input_token_ids_logprobs"][1:]
    return np.array([[entry[0] for entry in at] for at in positions], np.float64)


def prompts_of(checkpoint):
    if not (checkpoint / "tokenizer.json").exists() or config_of(checkpoint)["vocab_size"] < 2048:
        return np.random.default_rng(0).integers(3, config_of(checkpoint)["vocab_size"], (2, 48)).tolist()
    ids = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(topics["execmodel"]).ids
    return [ids[:160], ids[160:320]]


def reference_logits(checkpoint, prompts):
    """transformers' own, for the checkpoint's decoded weights."""
    dense, ids, logits = (checkpoint.with_suffix(suffix) for suffix in (".dense", ".json", ".npy"))
    ids.write_text(json.dumps(prompts))
    subprocess.run(
        cli_command("convert", checkpoint, dense, "--to", "bf16", "--vllm", "none"), capture_output=True, check=True
    )
    subprocess.run([sys.executable, HERE / "run_reference.py", dense, ids, logits], capture_output=True, check=True)
    return np.load(logits)[:, :-1]


def save_expected_values(case, checkpoint, path):
    """On the prompts of vLLM's recordings, so that their saved values serve for these too."""
    prompts = checkpoint.with_suffix(".prompts")
    prompts.write_text(json.dumps(PROMPTS))
    given = [] if is_trained(case.source) else ["--prompts", prompts]
    subprocess.run(cli_command("probe", checkpoint, "--save", path, "--device", "cpu", *given), check=True)


def recorded_probe(url, expected, recording):
    """Probe the server, and keep its replies."""
    exchanges = []

    class Recorder(Connection):
        def _exchange(self, path, body, timeout):
            status, data = super()._exchange(path, body, timeout)
            # Its account of itself has the paths of the machine.
            reply = json.dumps({"version": json.loads(data)["version"]}) if path == "/server_info" else data.decode()
            exchanges.append({"path": path, "request": body, "status": status, "reply": reply})
            return status, data

    with PROBING, mock.patch("ckptfix.operations.probe.Connection", Recorder):
        report = ckptfix.probe(url, expected=expected, wait=START_LIMIT_S, timeout=START_LIMIT_S)
    exchanges.append(ask(url, "/generate", {"input_ids": [3] * 2000, "sampling_params": {"max_new_tokens": 1}}))
    recording.write_bytes(lzma.compress(json.dumps({"exchanges": exchanges}).encode()))
    return report


def serve_and_measure(case, checkpoint, verdict, results):
    port, log, expected = free_port(), results / f"{case.name}.log", results / f"{case.name}.expected.json"
    url, figures = f"http://127.0.0.1:{port}", {"command": verdict.serve, "predicted_runner": verdict.kernel}
    with running([*verdict.serve, "--port", port], log, verdict.serve_env | case.env) as server:
        if not case.stops_with:
            save_expected_values(case, checkpoint, expected)
        prompts = prompts_of(checkpoint)
        reference = None if case.rule else reference_logits(checkpoint, prompts)
        figures["served"] = happens(server, lambda: ask(url, "/health")["status"] == 200)
        if figures["served"] and reference is not None:
            served = np.stack([full_distributions(url, prompt, reference.shape[-1]) for prompt in prompts])
            figures["median"] = np.median(cosines(served, reference))
        if figures["served"] and not case.stops_with:
            figures["probe"] = recorded_probe(url, expected, results / f"{case.name}.json.xz").to_dict()
    (results / f"{case.name}.figures.json").write_text(json.dumps(figures))
    return verdict, figures, log.read_text()


@pytest.fixture(scope="module")
def sglang():
    if not (shutil.which("sglang") and pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("needs SGLang and a GPU")
    return metadata.version("sglang")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = Path(os.environ.get("CKPTFIX_GPU_RESULTS") or tmp_path_factory.mktemp("results")).resolve() / "sglang"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.mark.parametrize("name", memory_cases.CASES)
def test_memory_is_as_estimated(sglang, results, tmp_path, name):
    """These come first, as each needs the card to itself."""
    report, port = memory_cases.judged(name, tmp_path), free_port()
    url, log = f"http://127.0.0.1:{port}", results / f"memory-{name}.log"
    command = [*report.serve, *PLAIN_KERNELS.split(), "--load-format", "dummy", "--skip-server-warmup"]
    with running([*command, "--port", port], log) as server:
        assert happens(server, lambda: ask(url, "/v1/models")), log.read_text()[-3000:]
        usage = json.loads(ask(url, "/server_info")["reply"])["internal_states"][0]["memory_usage"]
    measured = {"weight_bytes": round(usage["weight"] * (1 << 30)), "tokens": usage["token_capacity"]}
    card = {"gpu": report.deployment.card.name, "gpu_memory": report.memory.gpu_bytes}
    (results / f"memory-{name}.figures.json").write_text(json.dumps({"card": card, "measured": measured}))
    memory_cases.assert_estimated(report.memory, measured)


@pytest.fixture(scope="module")
def outcomes(request, sglang, results, tmp_path_factory):
    """Starts every selected server at once, since most of the time goes to compiling."""
    folder = tmp_path_factory.mktemp("sglang")
    chosen = [item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")]
    with ThreadPoolExecutor(len(CASES)) as pool:
        yield {
            case.name: pool.submit(serve_and_measure, case, *prepare(case, folder, sglang), results)
            for case in chosen
            if isinstance(case, Case)
        }


@pytest.mark.parametrize("case", [case for case in CASES if not case.rule], ids=lambda case: case.name)
def test_what_the_verdict_passes_is_served_correctly(outcomes, case):
    verdict, figures, log = outcomes[case.name].result()
    assert verdict.ok and figures["served"], log[-3000:]
    assert figures["median"] >= case.median
    assert (figures["probe"]["ok"], figures["probe"]["engine"]) == (True, "sglang")


@pytest.mark.parametrize("case", [case for case in CASES if case.rule], ids=lambda case: case.name)
def test_what_a_rule_foresees_happens(outcomes, case):
    verdict, figures, log = outcomes[case.name].result()
    assert case.rule in {item.rule for item in verdict.findings}
    if case.stops_with:
        assert not figures["served"] and case.stops_with in log[log.index("Traceback") :]
    else:
        assert [item["code"] for item in figures["probe"]["findings"]] == ["server-not-finite"]


@pytest.mark.parametrize("overrides", [{}, {"sliding_window": 2}], ids=["right", "wrong"])
def test_serve_converts_and_holds_clients_until_the_probe_has_passed(sglang, results, tmp_path, overrides):
    ready, port, log = tmp_path / "ready", free_port(), results / f"serve-{'wrong' if overrides else 'right'}.log"
    command = cli_command("serve", corpus(GPT_OSS), "--cache", tmp_path, "--ready-file", ready, "--no-trial", "--")
    command += [*f"{PLAIN_KERNELS} {SMALL} {EAGER} --port {port}".split(), "--json-model-override-args"]
    with running([*command, json.dumps(overrides)], log) as process:
        with polling(port, corpus(GPT_OSS)) as statuses:
            is_ready = happens(process, ready.exists)
        afterwards = status_of(port, "GET", "/v1/models")
        process.terminate()
        process.wait(60)
    log.with_suffix(".json").write_text(json.dumps(statuses))
    assert statuses[503] and "clients-not-held" not in log.read_text(), log.read_text()[-3000:]
    if overrides:
        assert (is_ready, statuses[200], afterwards) == (
            False,
            0,
            "unreachable",
        ) and "server-differs" in log.read_text()
    else:
        assert (is_ready, afterwards) == (True, 200), log.read_text()[-3000:]
