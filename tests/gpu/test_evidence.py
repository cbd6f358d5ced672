"""The verdict against the trial: for every target, every known fault that this GPU can show, and every sample.

Each case leaves what it showed in CKPTFIX_GPU_RESULTS, which `make evidence-from-trials` adds to the table.
"""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import ckptfix
from ckptfix.engines.registry import RULES
from tests.engines.rule_cases import VLLM
from tests.engines.rule_checkpoints import maker
from tests.evidence.trials import cells_shown
from tests.gpu import keeping
from tests.gpu.test_trial import ENGINE, FORKS, PLAIN_KERNELS, RELEASE, environment, source_of
from tests.gpu.trial_cases import GPT_OSS, GPTQ, NEMOTRON

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(ENGINE != "vllm", reason="needs vLLM")]

_AWQ, _FP8 = "nemotron-trained-llmcompressor015-awq", "nemotron-trained-modelopt049-fp8-channel"
TARGETS = [
    *((GPT_OSS, target) for target in ("nvfp4", "marlin", "cutlass", "humming", "mxfp4", "int8", "bf16")),
    *((GPTQ, target) for target in ("int4", "int8", "marlin", "humming")),
    *((NEMOTRON, target) for target in ("modelopt", "same", "nvfp4", "marlin", "cutlass", "int8", "bf16")),
    *((_AWQ, target) for target in ("int4", "int8", "marlin")),
    (_FP8, "fp8"),
    ("gptoss-modelopt-dense-fp8", "fp8"),
    ("gptoss-modelopt-dense-fp8", "same"),
]
# What a trial on one GPU without FlashInfer cannot show, and why.
NOT_SHOWN = {
    "exchange-pads-width": "DeepEP",
    "exchange-groups-tokens": "DeepEP",
    "cutlass-swaps-halves": "FlashInfer",
    "longer-than-model": "it sets the context itself",
    "dense-float16-overflows": "only the real model's activations are so large",
    "quantized-tower": "it loads no tower",
    "one-mamba-size": "it runs no checkpoint's own code",
    "remote-code-not-allowed": "it runs no checkpoint's own code",
}
FAULTS = [
    name
    for name, (faulty, _) in VLLM.items()
    if RULES[f"vllm-{name}"].severity == "error"
    and faulty.options.keys() <= {"no_plugin"}
    and not (name in NOT_SHOWN or name.endswith("-memory"))
]
SAMPLES = Path(os.environ.get("CKPTFIX_GPU_SAMPLES", "absent"))
ON_ONE_GPU = "--distributed-executor-backend mp --disable-custom-all-reduce"


@dataclass(frozen=True)
class Run:
    checkpoint: Path
    flags: list[str] = field(default_factory=list)
    env: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


def verdict_and_trial(name, run, results):
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in run.env.items():
            patch.setenv(variable, value)
        verdict = ckptfix.verify(run.checkpoint, forward=False, engine_flags=run.flags, vllm=RELEASE, **run.options)
    is_split = verdict.deployment.tp > 1
    flags = [*shlex.split(f"{PLAIN_KERNELS[ENGINE]} {ON_ONE_GPU * is_split}"), *run.flags]
    env = environment("one_gpu" * is_split) | run.env
    arguments = (["trial", run.checkpoint, "--json", "--", *flags], env, results / name, False)

    def trial():
        process = FORKS.Process(target=keeping.run, args=arguments)
        process.start()
        process.join()
        report = json.loads((results / f"{name}.json").read_text())
        (results / f"{name}.cells.json").write_text(json.dumps(cells_shown(run.checkpoint, verdict.deployment, report)))
        return verdict, report

    return trial


def converted(source, target, folder):
    """With the command that `convert` prints."""
    checkpoint = SAMPLES / source if (SAMPLES / source).exists() else source_of(source, folder)
    report = ckptfix.convert(checkpoint, folder / f"{source}-{target}", to=target, allow_lossy=True)
    assert report.ok, report.findings
    return Run(Path(report.destination), report.serve[3:], report.serve_env)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = Path(os.environ.get("CKPTFIX_GPU_RESULTS", tmp_path_factory.mktemp("results"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def outcomes(request, results, tmp_path_factory):
    """The cases that were selected, side by side."""
    folder = tmp_path_factory.mktemp("evidence")
    made = maker(folder)
    FORKS.set_forkserver_preload([keeping.__name__, "transformers.models.gpt_oss.modeling_gpt_oss"])

    def run_of(source=None, target=None, fault=None, sample=None):
        if fault:
            setup, _ = VLLM[fault]
            return Run(made(setup.checkpoint), shlex.split(setup.flags), setup.env, setup.options)
        return Run(SAMPLES / sample) if sample else converted(source, target, folder)

    at_once = int(os.environ.get("CKPTFIX_GPU_AT_ONCE", "8"))
    with ThreadPoolExecutor(at_once) as pool, pytest.MonkeyPatch.context() as patch:
        # The verdicts are those of a machine with no engine. The trials still ask its parser.
        patch.setattr("ckptfix.engines.installed.ask_parser", lambda *request: None)
        yield {
            item.name: pool.submit(verdict_and_trial(item.callspec.id, run_of(**item.callspec.params), results))
            for item in request.session.items
            if item.module is request.module
        }


@pytest.fixture
def outcome(outcomes, request):
    return outcomes[request.node.name].result()


def errors_in(trial):
    return [item for item in trial["findings"] if item["severity"] == "error"]


@pytest.mark.parametrize(("source", "target"), TARGETS)
def test_every_target_serves_as_printed(source, target, outcome):
    verdict, trial = outcome
    assert (verdict.fleet[0].ok, trial["ok"]) == (True, True), (verdict.findings, errors_in(trial))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_known_fault_fails_the_trial(fault, outcome, results):
    verdict, trial = outcome
    assert f"vllm-{fault}" in {item.rule for item in verdict.findings} and not verdict.ok
    assert {item["code"] for item in errors_in(trial)} & {"engine-refused", "engine-crashed", "kernel-wrong"}, trial
    (results / f"{fault}.fault.json").write_text(json.dumps([f"vllm-{fault}", verdict.deployment.release]))


@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.glob("*")))
def test_a_sample_serves_where_the_verdict_says_so(sample, outcome):
    verdict, trial = outcome
    predicted = [item for item in verdict.findings if item.rule and item.severity == "error"]
    if any(item.rule == "vllm-cutlass-swaps-halves" for item in predicted) and trial["ok"]:
        pytest.skip("needs FlashInfer")
    assert (not predicted) == trial["ok"], (predicted, errors_in(trial))
