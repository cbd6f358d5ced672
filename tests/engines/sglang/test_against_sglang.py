"""The verdict against SGLang's own parser, kernel choice and loader, run on the CPU."""

import importlib.util
import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import pytest

import ckptfix
from ckptfix.engines import evidence, parser_child
from ckptfix.engines.sglang.flags import COMMAND_LINE, FROM_VLLM
from tests.engines.sglang import cpu_loader
from tests.engines.sglang.sources import SPELLINGS, VERSION, rules, with_config
from tests.support import CORPUS, GPTQ, NEMOTRON, TRAINED, codes, corpus, shared

pytestmark = pytest.mark.sglang

# These faults show only once the weights are repacked, or the kernel runs.
AFTER_LOADING = {
    *("sglang-marlin-expert-share", "sglang-marlin-expert-width", "sglang-marlin-fp8-tiles", "sglang-group-cut"),
    *("sglang-experts-need-gate", "sglang-integer-linear-unfit", "sglang-flashinfer-drops-biases"),
}
NEVER_STORED = ("k_scale", "v_scale", "g_idx", "g_idx_sort_indices", "input_scale")
GPT_OSS, MXFP4 = "gptoss-square-bf16", "gptoss-square-mxfp4-openai"
DENSE, NVFP4 = "nemotron-bf16", "nemotron-modelopt049-nvfp4"
EXPORTS = [
    "bf16",
    "fp8-block",
    "fp8-channel",
    "int4-awq",
    "int8",
    "mxfp8",
    "nvfp4",
    "nvfp4-awq",
    "nvfp4-embedding",
    "w4a8",
]
RUNNERS = ["triton", "marlin", "flashinfer_mxfp4", "humming"]
FLAGS = [
    *("--tp 2", "--tp 4", "--tp 8", "--tp 2 --ep 2", "--tp 2 --attn-dp-size 2", "--tp 2 --ep 4", "--dp 2"),
    *(f"--moe-runner-backend {runner}" for runner in RUNNERS),
    *("--quantization modelopt", "--quantization awq --dtype bfloat16", "--kv-cache-dtype fp8", "--context-length 1M"),
    *("--max-model-len 512", "--disable-cuda-graph", "--enable-dp-attention", "--attention-backend torch_native"),
    *("-tp 2", "--tensor_parallel_size 2", "--dtype bf16", "--mamba-ssm-dtype auto"),
    *("--moe-runner-backend flashinfer-cutlass", "--attention-backend TRITON_ATTN"),
    *("--tp 2 --attn-dp-size 2 --dp 2", "--pp-size 8", "--json-model-override-args none"),
]


@pytest.fixture(scope="module")
def on_gpu():
    """Call a function in the child process that pretends this GPU."""
    assert importlib.util.find_spec("sglang"), "SGLang is not installed"
    with ExitStack() as stack:

        @cache
        def child(sm):
            context = multiprocessing.get_context("spawn")
            return stack.enter_context(ProcessPoolExecutor(1, context, cpu_loader.pretend, (sm,)))

        yield lambda sm, function, *args: child(sm).submit(function, *args).result()


def assert_agrees(on_gpu, checkpoint, sm, flags=""):
    """Return the report, once the loader's first rank is found to bear it out."""
    words = [*shlex.split(flags), "--skip-tokenizer-init"]
    report = ckptfix.verify(
        checkpoint, quick=True, sglang=VERSION, gpu=f"sm{sm}", gpu_memory="80GB", engine_flags=words
    )
    loaded = on_gpu(sm, cpu_loader.load_rank, ["--model-path", str(checkpoint), *words])
    unused = [key for key in loaded.unused_keys if not ("--ep" in flags and ".experts." in key)]
    fault = loaded.error or unused or [name for name in loaded.unfilled if not name.endswith(NEVER_STORED)]
    has_sound_files = all(item.rule for item in report.findings if item.severity == "error")
    if report.fleet[0].ok is None:
        return report
    if fault:
        assert codes(report), fault
    else:
        assert rules(report) <= AFTER_LOADING and has_sound_files, report.findings
        assert report.kernel == loaded.runner
        working = report.memory.engine_bytes / (report.memory.engine_bytes + report.memory.cache_bytes)
        assert "--attn-dp-size" in flags or 1 - working == pytest.approx(loaded.static_share, abs=0.002)
    return report


@pytest.mark.parametrize("sm", [80, 90, 100, 120])
@pytest.mark.parametrize("name", [*CORPUS, *TRAINED[2:5]])
def test_each_producers_checkpoint(on_gpu, tmp_path, name, sm):
    assert_agrees(on_gpu, with_config(corpus(name), tmp_path / "copy"), sm)


@pytest.mark.parametrize("sm", [80, 90, 100])
@pytest.mark.parametrize("name", EXPORTS)
def test_each_recipe_of_modelopt(on_gpu, tmp_path, name, sm):
    assert_agrees(on_gpu, with_config(shared(f"exports/nemotron-dense-{name}"), tmp_path / "copy"), sm)


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("name", [GPT_OSS, MXFP4, DENSE, NVFP4])
def test_each_flag(on_gpu, tmp_path, name, flags):
    assert_agrees(on_gpu, with_config(corpus(name), tmp_path / "copy"), 90, flags)


@pytest.mark.parametrize(
    ("name", "flags"), [(GPT_OSS, "--tool-call-parser openai"), (DENSE, "--reasoning-parser nemotron_v3")]
)
def test_the_parsers_of_vllm_are_corrected_and_those_suggested_exist(on_gpu, tmp_path, name, flags):
    checkpoint = with_config(corpus(name), tmp_path / "copy")
    corrected = assert_agrees(on_gpu, checkpoint, 90, flags).remedy.command[3:]
    suggested = ckptfix.verify(checkpoint, quick=True, sglang=VERSION).suggested_flags
    assert all(assert_agrees(on_gpu, checkpoint, 90, shlex.join(words)).ok for words in (corrected, suggested))


@pytest.mark.parametrize(("groups", "stops"), [(None, True), (1, False)])
def test_too_many_mamba_groups_stop_it_and_too_few_load_in_silence(on_gpu, tmp_path, groups, stops):
    checkpoint = with_config(corpus(DENSE), tmp_path / "copy", mamba_n_groups=groups)
    assert rules(ckptfix.verify(checkpoint, quick=True, sglang=VERSION)) == {"sglang-mamba-groups-unread"}
    assert bool(on_gpu(90, cpu_loader.load_rank, ["--model-path", str(checkpoint)]).error) == stops


@pytest.mark.parametrize("flags", ["", "--moe-runner-backend marlin", "--quantization gptq_marlin"])
@pytest.mark.parametrize("target", ["int4", "int8", "humming", "marlin"])
def test_outputs_for_vllm_fail(on_gpu, out, target, flags):
    assert ckptfix.convert(GPTQ, out, to=target, vllm="0.34.0").ok
    assert rules(assert_agrees(on_gpu, out, 90, flags))


@pytest.mark.parametrize(("sm", "tp"), [(80, 1), (90, 2), (100, 2), (120, 1)])
@pytest.mark.parametrize("name", [*CORPUS, *TRAINED, *(f"nemotron-dense-{name}" for name in EXPORTS)])
def test_what_convert_writes_loads_whole(on_gpu, out, name, sm, tp):
    source = shared(f"exports/{name}") if "-dense-" in name else corpus(name)
    report = ckptfix.convert(source, out, sglang=VERSION, gpu=f"sm{sm}", tp=tp, allow_lossy=True)
    assert report.ok and report.target in ("mxfp4", "modelopt", "bf16"), report.findings
    assert assert_agrees(on_gpu, out, sm, shlex.join(report.serve[3:])).ok


@pytest.mark.parametrize("flags", SPELLINGS)
def test_sglang_reads_the_flags_alike(on_gpu, flags):
    report = ckptfix.verify(NEMOTRON, quick=True, sglang=VERSION, engine_flags=flags)
    ours = {"tp_size": report.deployment.tp, "dp_size": report.deployment.dp, "ep_size": 2 * report.deployment.ep}
    ours |= {"moe_runner_backend": report.deployment.moe_backend, "context_length": report.memory.context_length}
    assert on_gpu(90, cpu_loader.parsed, ["--model-path", "any", *shlex.split(flags)]) == ours


def test_the_recorded_spellings_are_the_parsers_and_none_is_one_of_vllms(on_gpu):
    flags = on_gpu(90, parser_child.answer, "sglang", [])["flags"]
    assert sorted(flags, key=lambda flag: flag["names"]) == evidence.read("sglang-flags")
    assert [name for name in FROM_VLLM if any(own.startswith(name) for own in COMMAND_LINE.spellings.known)] == []


def test_its_own_parser_reads_the_flags_and_leaves_known_faults_to_the_rules(on_gpu, monkeypatch):
    def ask(engine, release, words, filed):
        return on_gpu(90, parser_child.answer, engine, list(words))

    monkeypatch.setattr("ckptfix.engines.installed.ask_parser", ask)
    verify = partial(ckptfix.verify, corpus(MXFP4), quick=True, sglang=VERSION)
    assert verify(engine_flags=SPELLINGS[0]).deployment.tp == 2
    assert rules(verify(engine_flags="--kv-cache-dtype fp8")) == {"sglang-cache-name-refused"}
    assert rules(verify(engine_flags="--max-model-len 512")) == {"sglang-flag-refused"}
    with pytest.raises(ckptfix.CkptfixError, match="unrecognized arguments: --no-such-flag"):
        verify(engine_flags="--no-such-flag")
