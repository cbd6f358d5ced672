"""The Kubernetes example's command, with the real `vllm serve`, on models for which ckptfix has no code.

CKPTFIX_GPU_MODELS names a folder of quantized checkpoints, as the scripts in tests/producers make them.
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.gpu.bench import find_deployment, outside_pytest
from tests.gpu.clients import polling
from tests.gpu.test_probe import ask
from tests.loopback import free_port
from tests.support import ROOT, cli_command

pytestmark = pytest.mark.gpu

MODELS = sorted(Path(os.environ["CKPTFIX_GPU_MODELS"]).iterdir()) if "CKPTFIX_GPU_MODELS" in os.environ else []
# Several servers share the GPU. There is no torch.compile, which needs the very torch that vLLM was built for.
SHARING = (
    "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 600000000 --max-num-seqs 4 --max-num-batched-tokens 2048 "
    "--attention-backend TRITON_ATTN --host 127.0.0.1 --enforce-eager"
)
WRONG_NORMS = ("--hf-overrides", '{"rms_norm_eps": 0.01}')


def run_the_pod(model, options, flags, volume, log):
    """Return the report, whether the pod was ready, an answer, and what clients were told before the report."""
    pod = yaml.safe_load((ROOT / "examples" / "kubernetes.yaml").read_text())["spec"]["template"]["spec"]
    (volume / "export").symlink_to(model)
    words = [word.replace("/tmp", "/models").replace("/models", str(volume)) for word in pod["containers"][0]["args"]]
    name = next(word.partition("=")[2] for word in words if word.startswith("--served-model-name"))
    port = free_port()
    command = cli_command("serve", "--json", *options, *words, *SHARING.split(), "--port", port, *flags)
    with log.open("w") as output:
        process = subprocess.Popen(command, env=outside_pytest({}), stdout=subprocess.PIPE, stderr=output, text=True)
    try:
        with polling(port, name) as statuses:
            report = json.loads(process.stdout.readline())
        body = {"model": name, "prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 8, "temperature": 0}
        reply = ask(f"http://127.0.0.1:{port}", "/v1/completions", body) if report["ok"] else None
        log.with_suffix(".json").write_text(json.dumps(report | {"polled": statuses, "reply": reply}))
        return report, (volume / "ready").exists(), reply, statuses
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    find_deployment()
    results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", tmp_path_factory.mktemp("results"))).resolve()
    cases = {model.name: (model, (), ()) for model in MODELS} | {"wrong": (MODELS[-1], ("--no-trial",), WRONG_NORMS)}
    with ThreadPoolExecutor() as pool:
        yield {
            name: pool.submit(run_the_pod, *case, tmp_path_factory.mktemp("volume"), results / f"pod-{name}.log")
            for name, case in cases.items()
        }


@pytest.mark.parametrize("name", [model.name for model in MODELS])
def test_it_is_served_behind_the_probe(name, outcomes):
    report, is_ready, reply, _ = outcomes[name].result()
    assert report["ok"] and report["probe"]["ok"] and report["forward"]["perplexity"] < 10, report["findings"]
    assert is_ready and "7, 8" in json.loads(reply["reply"])["choices"][0]["text"]


@pytest.mark.skipif(not MODELS, reason="needs CKPTFIX_GPU_MODELS")
def test_a_wrong_server_is_never_ready(outcomes):
    report, is_ready, _, statuses = outcomes["wrong"].result()
    assert [item["code"] for item in report["findings"] if item["severity"] == "error"] == ["server-differs"]
    assert not is_ready and statuses.keys() == {503, "unreachable"}
