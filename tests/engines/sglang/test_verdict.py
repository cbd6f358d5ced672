"""SGLang's verdict on what was seen of it, and the outputs that `convert` makes for it."""

import json

import pytest

import ckptfix
from tests.engines.sglang import memory_cases
from tests.engines.sglang.sources import VERSION, rules, with_config
from tests.support import DATA, EXAMPLE, GPTQ, NEMOTRON, REFERENCE, codes, config_of, editing_tensors

REFUSED = "sglang-layout-refused"
MEASURED_MEMORY = json.loads((DATA / "memory-sglang.json").read_text())


def verify(checkpoint, flags="", gpu="sm90", **options):
    return ckptfix.verify(checkpoint, quick=True, sglang=VERSION, gpu=gpu, engine_flags=flags, **options)


def convert(source, out, gpu="sm90", **options):
    return ckptfix.convert(source, out, sglang=VERSION, gpu=gpu, **options)


@pytest.fixture
def nemotron(synthetic, tmp_path):
    return lambda scheme, **changes: with_config(synthetic("nemotron", scheme), tmp_path / scheme, **changes)


@pytest.mark.parametrize(
    ("family", "scheme", "runners"),
    [
        ("gpt-oss", "bf16", "triton triton triton triton"),
        ("gpt-oss", "mxfp4", "triton marlin flashinfer_mxfp4 flashinfer_mxfp4"),
        ("nemotron", "bf16", "triton flashinfer_cutlass flashinfer_trtllm flashinfer_cutlass"),
        ("nemotron", "nvfp4", "marlin marlin flashinfer_trtllm flashinfer_cutlass"),
    ],
)
def test_the_layouts_that_serve_and_their_runner_on_each_gpu(synthetic, out, family, scheme, runners):
    report = verify(with_config(synthetic(family, scheme), out), gpu="a100,h100,b200,rtx5090")
    assert report.ok and [launch.kernel for launch in report.fleet] == runners.split()
    assert report.serve == ["sglang", "serve", str(out)]


@pytest.mark.parametrize(
    ("source", "target", "flags", "wanted"),
    [
        (EXAMPLE, None, "", REFUSED),
        (GPTQ, None, "", REFUSED),
        (GPTQ, "int4", "", REFUSED),
        (GPTQ, "int4", "--moe-runner-backend marlin", REFUSED),
        (GPTQ, "humming", "", REFUSED),
        (EXAMPLE, "nvfp4", "", REFUSED),
        (NEMOTRON, "int8", "", "sglang-experts-need-gate"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_what_serves_in_vllm_alone_is_an_error(out, source, target, flags, wanted):
    assert target is None or ckptfix.convert(source, out, to=target, vllm="0.34.0").ok
    assert wanted in rules(verify(out if target else source, flags))


def test_fp8_linears_are_a_warning_and_on_marlin_their_sizes_an_error(out, tmp_path, monkeypatch):
    mixed = with_config(NEMOTRON, tmp_path / "mixed")
    assert verify(mixed).ok and rules(verify(mixed), "warning") == {"sglang-fp8-linears-unproven"}
    assert rules(verify(mixed, gpu="a100")) == {"sglang-marlin-fp8-tiles"}
    report = convert(mixed, out, gpu="a100")
    assert report.target == "modelopt" and "modules-dequantized" in {item.code for item in report.findings}
    monkeypatch.setenv("SGLANG_FORCE_FP8_MARLIN", "1")
    assert rules(verify(mixed)) == {"sglang-marlin-fp8-tiles"}


@pytest.mark.parametrize(
    ("family", "changes", "rule", "written"),
    [
        ("nemotron", {"mamba_n_groups": None}, "sglang-mamba-groups-unread", {"mamba_n_groups": 2}),
        ("gpt-oss", {"swiglu_alpha": 1.5}, "sglang-settings-renamed", {"hidden_act_alpha": 1.5}),
        (
            "nemotron",
            {"architectures": None},
            "sglang-architectures-absent",
            {"architectures": ["NemotronHForCausalLM"]},
        ),
        ("gpt-oss", {"dtype": "float16"}, "sglang-config-dtype", {"dtype": "bfloat16"}),
    ],
)
def test_convert_writes_the_settings_that_it_reads(synthetic, tmp_path, out, family, changes, rule, written):
    source = with_config(synthetic(family, "bf16"), tmp_path / "source", **changes)
    assert rules(verify(source)) == {rule}
    assert convert(source, out).changed and written.items() <= config_of(out).items()
    assert verify(out).ok


def test_a_setting_that_the_command_overrides_is_taken_as_read(nemotron):
    override = """--json-model-override-args '{"mamba_n_groups": 2}'"""
    assert verify(nemotron("bf16", mamba_n_groups=None), override).ok


def test_a_config_with_no_dtype_is_not_left_to_be_served_in_float16(out):
    assert verify(with_config(REFERENCE, out, dtype=None)).serve[3:] == ["--dtype", "bfloat16"]


def test_nemotron_may_be_tied_and_spelled_as_sglang_spells_it(nemotron):
    checkpoint = nemotron("bf16", tie_word_embeddings=True)
    (checkpoint / "model.safetensors.index.json").unlink(missing_ok=True)
    with editing_tensors(checkpoint) as tensors:
        del tensors["lm_head.weight"]
        for name in list(tensors):
            tensors[name.replace("backbone.", "model.")] = tensors.pop(name)
    assert codes(ckptfix.verify(checkpoint, quick=True, vllm="0.34")) == {"embeddings-tied", "tensor-misnamed"}
    assert verify(checkpoint).ok


@pytest.mark.parametrize(
    ("scheme", "flags", "gpu", "rule", "corrected"),
    [
        ("bf16", "--moe-runner-backend flashinfer_cutlass", "sm90", "flashinfer-drops-biases", "triton"),
        ("mxfp4", "--moe-runner-backend marlin --port 1", "sm80", "runner-unfit", "--port 1"),
        ("mxfp4", "--attention-backend flashinfer", "sm90", "attention-lacks-sinks", "--attention-backend triton"),
        ("mxfp4", "--decode-attention-backend trtllm_mha", "sm80", "attention-needs-hopper", "backend triton"),
        ("mxfp4", "--tool-call-parser openai", "sm90", "openai-parsers-refused", "--tool-call-parser gpt-oss"),
        ("mxfp4", "--kv-cache-dtype fp8", "sm90", "cache-name-refused", "--kv-cache-dtype fp8_e4m3"),
        ("mxfp4", "--quantization awq --port 1", "sm90", "quantization-mismatch", "--port 1"),
        ("mxfp4", "--context-length 1M", "sm90", "longer-than-model", "--context-length 131072"),
    ],
)
def test_a_flag_that_fails_is_corrected_in_the_printed_command(synthetic, scheme, flags, gpu, rule, corrected):
    checkpoint = synthetic("gpt-oss", scheme)
    report = verify(checkpoint, flags, gpu)
    assert rules(report) == {f"sglang-{rule}"} and " ".join(report.remedy.command).endswith(corrected)
    assert verify(checkpoint, report.remedy.command, gpu).ok


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--max-model-len 512", "sglang-flag-refused"),
        ("-tp 2", "sglang-flag-refused"),
        ("--tensor_parallel_size 2", "sglang-flag-refused"),
        ("--json-model-override-args none", "sglang-flag-refused"),
        ("""--context-length 1M --json-model-override-args '{"other": 1}'""", "sglang-longer-than-model"),
        ("--tp 2 --attn-dp-size 2 --dp 2", "sglang-replicas-with-attention-dp"),
        ("--pp-size 4", "sglang-stages-without-layers"),
        ("--tp 2 --ep 2", "sglang-layout-refused"),
        ("--tp 8", "sglang-attention-heads"),
        ("--tp 2 --attn-dp-size 4", "sglang-parts-of-tp"),
    ],
)
def test_other_faults_of_the_command(flags, rule):
    assert rules(verify(REFERENCE, flags)) == {rule}


@pytest.mark.parametrize(
    ("flags", "rule"),
    [("--max-mamba-cache-size 4", "too-few-mamba-states"), ("--moe-a2a-backend deepep", "no-deepep")],
)
def test_faults_of_nemotrons_command(nemotron, flags, rule):
    assert rules(verify(nemotron("nvfp4"), flags, "h100")) == {f"sglang-{rule}"}


def test_gpt_oss_is_never_tied_and_so_needs_its_lm_head(out):
    assert verify(with_config(REFERENCE, out, tie_word_embeddings=True)).ok
    (out / "model.safetensors.index.json").unlink(missing_ok=True)
    with editing_tensors(out) as tensors:
        del tensors["lm_head.weight"]
    assert codes(verify(out)) == {"embeddings-tied"}


def test_a_large_fallback_is_loud_and_the_lossy_target_is_only_offered(out):
    report = convert(EXAMPLE, out)
    assert (report.target, report.fidelity) == ("bf16", "rounding") and "output-much-larger" in codes(report, "warning")
    assert any("--to mxfp4" in item.message for item in report.findings if item.code == "smaller-targets")
    assert "sglang serve ." in (out / "README.md").read_text()


def test_a_target_of_vllm_is_refused_with_those_that_serve(out):
    report = convert(EXAMPLE, out, to="nvfp4")
    fix = next(item.fix for item in report.findings if item.code == "target-unsuitable")
    assert not out.exists() and "--to bf16" in fix and "--to mxfp4" in fix and "humming" not in fix


@pytest.mark.parametrize(
    ("options", "size"),
    [({"tp": 2}, 224), ({"tp": 2, "ep": True}, 208), ({"dp": 2}, 208), ({"engine_flags": "--tp 2 --ep 2"}, 208)],
    ids=str,
)
def test_experts_are_padded_only_where_ranks_share_them(out, options, size):
    assert convert(NEMOTRON, out, **options).target == "modelopt"
    assert config_of(out)["moe_intermediate_size"] == size


def test_mxfp4_is_padded_to_marlins_width(synthetic, out):
    source = synthetic("gpt-oss", "mxfp4", hidden_size=288)
    assert rules(verify(source)) == {"sglang-marlin-expert-width"} and verify(source, gpu="sm80").ok
    assert convert(source, out).target == "mxfp4" and config_of(out)["hidden_size"] == 320


def test_weight_only_experts_stay_so_on_blackwell(out):
    assert convert(NEMOTRON, out, gpu="b200", weight_only=True).fleet[0].kernel == "marlin"


def test_mxfp4_is_expanded_on_ampere(published):
    on_ampere, on_hopper = (verify(published("120b-mxfp4"), gpu=gpu) for gpu in ("a100", "h200"))
    assert rules(on_ampere) == {"sglang-weights-memory"} and on_hopper.ok
    assert on_ampere.memory.weight_bytes > 3 * on_hopper.memory.weight_bytes


def test_a_share_of_the_card_is_raised_where_the_default_is_too_small(published):
    report = verify(published("120b-mxfp4"), gpu="h100")
    assert report.ok and rules(report, "warning") == {"sglang-static-memory"}
    assert "--mem-fraction-static" in report.serve and report.memory.context_tokens > 4096
    assert rules(verify(REFERENCE, "--mem-fraction-static 0.00001", "h100")) == {"sglang-weights-memory"}


def test_a_cache_shorter_than_the_context_is_a_warning(published):
    report = verify(published("20b-mxfp4"), gpu="rtx4090", moe_backend="triton", gpu_memory="48GB")
    assert report.ok and rules(report, "warning") == {"sglang-context-memory"}


@pytest.mark.parametrize("name", memory_cases.CASES)
def test_memory_is_as_sglang_measured_it(tmp_path, name):
    figures = MEASURED_MEMORY[name]
    memory_cases.assert_estimated(memory_cases.judged(name, tmp_path, **figures["card"]).memory, figures["measured"])
