"""The user's own `vllm serve` flags enter the verdict, and come back corrected."""

import json
import shlex

import pytest

import ckptfix
from ckptfix.engines.flags import value_of
from ckptfix.engines.registry import ENGINES
from tests.support import (
    EXAMPLE,
    NEMOTRON,
    REFERENCE,
    assert_same_model,
    codes,
    config_of,
    editing_json,
    editing_tensors,
    run_json,
)

SPELLINGS = [
    "--tensor-parallel-size 2 --data-parallel-size 2 --enable-expert-parallel --moe-backend marlin --max-model-len 2K",
    "-tp 2 -dp 2 -ep --moe_backend=marlin --max_model_len=2K",
    "-tp=2 --data_parallel_size 2 --enable_expert_parallel --kernel-config.moe_backend marlin --max-model-l 2048",
    """--tensor-p 4 -tp 2 -dp 2 -ep --kernel-config '{"moe_backend": "marlin"}' --max-model-len 2048""",
    "-tp 2 -dp 2 --disable-expert-parallel -ep --kernel-config.moe_backend=marlin --max-model-len 2_048",
]
# Each with what it says of these settings.
READINGS = {
    "-qfp8 --dtype=half": {"--quantization": "fp8", "--dtype": "half"},
    "--gpu-memory-utilization 9e-1": {"--gpu-memory-utilization": "0.9"},
    "--device-memory-utilization .5 --max-num-seqs 1_000": {
        "--gpu-memory-utilization": "0.5",
        "--max-num-seqs": "1000",
    },
    "-ep --disable-expert-parallel": {"--enable-expert-parallel": "false"},
    "--disable-prefix-caching --enforce-eager": {"--enable-prefix-caching": "false", "--enforce-eager": "true"},
    "--enable-hybrid-kv-cache-manager": {"--disable-hybrid-kv-cache-manager": "false"},
    "--config=absent.yaml": {"--tensor-parallel-size": None},
    "--attention-config.backend TRITON_ATTN": {"--attention-backend": "TRITON_ATTN"},
    """--kernel-config '{"moe_backend": "triton"}' --moe-backend marlin""": {"--moe-backend": "marlin"},
    """--kernel-config.linear_backend marlin --kernel-config '{"moe_backend": "triton"}'""": {"--moe-backend": None},
    "--speculative-config.method mtp": {"--speculative-config": '{"method": "mtp"}'},
    "vllm serve --enforce-eager some/model --port 1": {"--model": "some/model", "--port": "1"},
    "vllm serve -tp 2 some/model": {"--model": "some/model", "--tensor-parallel-size": "2"},
}


def reading(words, wanted, release=None):
    given = ENGINES["vllm"].command_line.read(shlex.split(words), release)
    return {name: value_of(given, name) for name in wanted}


@pytest.mark.parametrize(("words", "wanted"), READINGS.items())
def test_with_no_engine_the_flags_are_read_as_vllm_reads_them(words, wanted):
    assert reading(words, wanted) == wanted


def test_a_model_after_the_flags_is_left_out_of_the_command():
    report = ckptfix.verify(NEMOTRON, quick=True, engine_flags="vllm serve --enforce-eager old/path --port 9000")
    assert report.serve[2:] == [str(NEMOTRON), "--enforce-eager", "--port", "9000"]


def test_the_newer_flags_for_memory_move_the_estimate(published):
    def memory(name, flags):
        return verify(published(name), flags).memory

    half = memory("20b-mxfp4", "--device-memory-utilization 0.5")
    assert half == memory("20b-mxfp4", "--gpu-memory-utilization 0.5") != memory("20b-mxfp4", "--port 1")
    whole = memory("20b-mxfp4", "--disable-hybrid-kv-cache-manager --max-model-len 131072").request_bytes
    assert whole == 24 * 131072 * 2 * 8 * 64 * 2  # Every layer keeps every token's keys and values.
    states = [memory("nano-nvfp4", f"--max-model-len 1 --mamba-ssm-cache-dtype {name}") for name in ("int8", "float32")]
    assert 3 < states[1].request_bytes / states[0].request_bytes < 4


def verify(checkpoint, flags="", **options):
    return ckptfix.verify(checkpoint, quick=True, engine_flags=flags, **{"gpu": "h100", **options})


def rules(report, severity="error"):
    return {item.rule for item in report.findings if item.rule and item.severity == severity}


def flags_in(report):
    return shlex.join(report.serve[3:])


@pytest.fixture(scope="module")
def checkpoints(synthetic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    for name, options in {"plugin": {}, "int8": {"to": "int8"}}.items():
        assert ckptfix.convert(synthetic("gpt-oss", "nvfp4"), folder / name, **options).ok
    made = {"mxfp4": synthetic("gpt-oss", "mxfp4"), "dense": REFERENCE, "nemotron": NEMOTRON}
    return made | {name: folder / name for name in ("plugin", "int8")}


@pytest.mark.parametrize("flags", SPELLINGS)
def test_any_spelling_sets_the_deployment_and_comes_back_as_typed(flags):
    report = verify(NEMOTRON, f"{flags} --port 9000 --some-later-flag a b")
    deployment = report.deployment
    assert (deployment.tp, deployment.dp, deployment.ep, deployment.moe_backend) == (2, 2, True, "marlin")
    assert report.memory.context_length == 2048
    assert report.serve[3:] == shlex.split(f"{flags} --port 9000 --some-later-flag a b")


def test_a_whole_line_can_be_pasted():
    code, report = run_json("verify", NEMOTRON, "--quick", "--", "vllm", "serve", "old/path", "--port", 9000)
    assert (code, report["serve"]) == (0, ["vllm", "serve", str(NEMOTRON), "--port", "9000"])


def test_the_engines_config_file_is_read_and_flags_overrule_it(checkpoints, tmp_path):
    (tmp_path / "engine.yaml").write_text("tensor-parallel-size: 2\ndtype: half\nenable_expert_parallel: true\n")
    report = verify(checkpoints["mxfp4"], ["--config", tmp_path / "engine.yaml", "--no-enable-expert-parallel"])
    assert (report.deployment.tp, report.deployment.ep, rules(report)) == (2, False, {"vllm-dtype-refused"})
    assert report.serve[-2:] == ["--dtype", "bfloat16"] and verify(checkpoints["mxfp4"], report.serve).ok


@pytest.mark.parametrize(
    ("flags", "options", "said"),
    [
        ("-tp 2", {"tp": 4}, "disagree"),
        ("-tp two", {}, "whole number"),
        ("--max-model-len long", {}, "must be a number"),
        ("--gpu-memory-utilization 90", {}, "such as 0.9"),
        ("--dtype", {}, "needs a value"),
        ("--dtype bf16", {}, "must be auto, bfloat16"),
        ("--port 1 stray", {}, "one argument too many"),
        ("stray --port 1", {}, "one argument too many"),
        ("--config absent.yaml", {}, "cannot be read"),
    ],
)
def test_flags_that_the_engine_would_not_take_are_usage_errors(flags, options, said):
    with pytest.raises(ckptfix.CkptfixError, match=said) as failure:
        verify(NEMOTRON, flags, **options)
    assert failure.value.exit_code == 2


@pytest.mark.parametrize(
    ("name", "flags", "gpu", "rule", "corrected"),
    [
        ("mxfp4", "--dtype half --seed 1", "h100", "vllm-dtype-refused", "--dtype bfloat16 --seed 1"),
        ("plugin", "--dtype=float16", "h100", "vllm-dtype-refused", "--dtype bfloat16"),
        ("nemotron", "--dtype float32", "h100", "vllm-dtype-refused", "--dtype bfloat16"),
        ("dense", "--dtype float16", "h100", "vllm-dense-float16-overflows", "--dtype bfloat16"),
        ("plugin", "-q modelopt_fp4 --seed 1", "h100", "vllm-quantization-mismatch", "--seed 1"),
        ("int8", "--quantization gptq", "h100", "vllm-quantization-mismatch", ""),
        ("mxfp4", "--kv-cache-dtype fp8", "a100", "vllm-fp8-cache-on-ampere", "--kv-cache-dtype bfloat16"),
        ("plugin", "--kv-cache-dtype fp8_e4m3", "a10", "vllm-fp8-cache-on-ampere", "--kv-cache-dtype bfloat16"),
        ("nemotron", "--kv-cache-dtype fp8_e5m2", "h100", "vllm-e5m2-cache-refused", "--kv-cache-dtype fp8"),
        ("mxfp4", "--attention-backend FLASH_ATTN", "a100", "vllm-attention-lacks-sinks", ""),
        ("mxfp4", "--max-model-len 1M", "h100", "vllm-longer-than-model", "--max-model-len 131072"),
        *(
            ("plugin", f"-dp 2 -ep --all2all-backend {backend}", "h100", rule, "-dp 2 -ep")
            for rule, backends in {
                "vllm-exchange-pads-width": ("deepep_high_throughput", "deepep_v2"),
                "vllm-exchange-groups-tokens": ("deepep_low_latency", "nixl_ep"),
            }.items()
            for backend in backends
        ),
    ],
)
def test_a_flag_that_would_fail_is_corrected(name, flags, gpu, rule, corrected, checkpoints):
    report = verify(checkpoints[name], flags, gpu=gpu)
    assert (report.ok, rules(report), flags_in(report)) == (False, {rule}, corrected)
    assert report.remedy.command == report.serve and verify(checkpoints[name], report.serve, gpu=gpu).ok


@pytest.mark.parametrize(
    ("name", "flags", "gpu"),
    [
        ("mxfp4", "--kv-cache-dtype fp8", "l4"),
        ("nemotron", "--kv-cache-dtype fp8", "a100"),
        ("nemotron", "-q modelopt_fp4 --dtype float16", "h100"),
        ("int8", "-q compressed-tensors", "h100"),
        ("mxfp4", "--attention-backend FLASH_ATTN", "h100"),
        ("mxfp4", "--max-model-len auto", "h100"),
    ],
)
def test_the_same_flag_stays_where_it_works(name, flags, gpu, checkpoints):
    report = verify(checkpoints[name], flags, gpu=gpu)
    assert (report.ok, flags_in(report)) == (True, flags)


def test_convert_corrects_a_flag_aloud_and_stores_none(out):
    report = ckptfix.convert(EXAMPLE, out, engine_flags="--dtype half --api-key s3cret")
    assert flags_in(report) == "--dtype bfloat16 --api-key '-***-'" and "flag-corrected" in codes(report, "warning")
    assert not any(b"s3cret" in path.read_bytes() for path in out.iterdir())
    kept = ckptfix.convert(
        EXAMPLE, out, to="nvfp4", engine_flags="--dtype half", ignore="vllm-dtype-refused", force=True
    )
    assert flags_in(kept) == "--dtype half"


def test_a_variable_that_shuts_the_plugin_out_is_corrected(checkpoints, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "lora_filesystem_resolver")
    report = verify(checkpoints["plugin"])
    assert rules(report) == {"vllm-plugin-not-allowed"}
    assert report.remedy.env == {"VLLM_PLUGINS": "lora_filesystem_resolver,ckptfix"}


def test_flags_that_no_rule_covers_are_named():
    report = verify(NEMOTRON, ["--hf-overrides", json.dumps({"num_experts_per_tok": 1}), "--enable-lora"])
    assert any("--hf-overrides, --enable-lora" in line for line in report.not_checked)


def test_the_familys_parsers_are_suggested_and_remote_code_is_not_added(checkpoints):
    gpt_oss, nemotron = verify(checkpoints["mxfp4"]), verify(NEMOTRON, "--reasoning-parser mine")
    assert " ".join(gpt_oss.suggested_flags).startswith("--reasoning-parser openai_gptoss --tool-call-parser openai")
    assert nemotron.suggested_flags == ["--tool-call-parser", "qwen3_coder", "--enable-auto-tool-choice"]
    assert "--trust-remote-code" not in nemotron.serve


def test_a_declared_fp8_cache_is_used_only_where_the_gpu_takes_it(copy, out):
    source = copy(EXAMPLE)
    with editing_tensors(source) as tensors:
        scales = (f"model.layers.{n}.self_attn.{x}_proj.{x}_scale" for n in range(2) for x in "kv")
        tensors |= {name: tensors["model.norm.weight"].new_tensor(0.05).float() for name in scales}
    with editing_json(source / "hf_quant_config.json") as document:
        document["quantization"]["kv_cache_quant_algo"] = "FP8"
    with editing_json(source / "config.json") as config:
        config["quantization_config"]["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    report = ckptfix.convert(source, out, gpu="a100,h100")
    assert [launch.serve[3:] for launch in report.fleet] == [["--kv-cache-dtype", name] for name in ("bfloat16", "fp8")]


def test_yarn_without_its_betas_is_an_error_that_convert_mends(copy, out):
    source = copy(REFERENCE)
    with editing_json(source / "config.json") as config:
        rope = config.get("rope_parameters") or config["rope_scaling"]
        del rope["beta_fast"], rope["beta_slow"]
    assert rules(verify(source)) == {"vllm-yarn-betas-absent"}
    assert ckptfix.convert(source, out).ok and verify(out).ok
    assert_same_model(out, REFERENCE)


@pytest.mark.parametrize("change", [{"rope_type": "default"}, {"attention_factor": 1.0}])
def test_a_rope_that_vllm_would_not_build_is_reported(change, copy):
    source = copy(REFERENCE)
    with editing_json(source / "config.json") as config:
        (config.get("rope_parameters") or config["rope_scaling"]).update(change)
    (item,) = (item for item in verify(source).findings if item.rule == "vllm-always-yarn")
    assert item.where == tuple(change)


def test_gpt_oss_without_attention_biases_gets_zero_ones(copy, out):
    source = copy(REFERENCE)
    with editing_json(source / "config.json") as config, editing_tensors(source) as tensors:
        config["attention_bias"] = False
        for name in [name for name in tensors if ".self_attn." in name and name.endswith(".bias")]:
            del tensors[name]
    assert rules(verify(source)) == {"vllm-attention-biases-unfilled"}
    assert ckptfix.convert(source, out).ok and verify(out).ok
    with editing_tensors(out) as tensors:
        assert not tensors["model.layers.0.self_attn.o_proj.bias"].any()


def test_nemotron_with_attention_biases_is_refused(synthetic):
    source = synthetic("nemotron", "bf16", attention_bias=True)
    assert rules(verify(source)) == {"vllm-attention-biases-refused"} and verify(source, vllm="none").ok


def test_a_half_precision_mamba_state_is_widened_unless_the_user_asks_for_it(synthetic):
    source = synthetic("nemotron", "bf16", mamba_ssm_cache_dtype="float16")
    assert rules(verify(source), "warning") == {"vllm-mamba-state-float16"}
    assert flags_in(verify(source)) == "--mamba-ssm-cache-dtype float32"
    assert flags_in(verify(source, "--mamba-ssm-cache-dtype float16")) == "--mamba-ssm-cache-dtype float16"


def test_newer_layer_names_are_written_as_an_older_transformers_reads_them(copy, out):
    source = copy(NEMOTRON)
    newer = {"mamba": "linear_attention", "attention": "full_attention"}
    with editing_json(source / "config.json") as config:
        config["layers_block_type"] = [newer.get(name, name) for name in config["layers_block_type"]]
    assert "vllm-layer-names-may-be-refused" in rules(verify(source, vllm="0.25.1"), "warning")
    assert not rules(verify(source, vllm="0.34.0"), "warning")
    assert ckptfix.convert(source, out, vllm="0.25.1").ok
    assert set(config_of(out)["layers_block_type"]) & {*newer, *newer.values()} == set(newer)


def test_sm110_gets_none_of_the_b200s_kernels():
    assert verify(NEMOTRON, gpu="b200").kernel == "flashinfer_trtllm"
    assert verify(NEMOTRON, gpu="thor").kernel not in ("flashinfer_trtllm", "flashinfer_cutlass")


@pytest.mark.parametrize("name", ["mxfp4", "nemotron"])
def test_every_release_before_the_table_gets_one_answer(name, checkpoints):
    for vllm in ("0.10.0", "0.15.1", "0.24.0"):
        report = verify(checkpoints[name], vllm=vllm)
        (unknown,) = (item for item in report.findings if item.code.endswith("-unknown"))
        assert (report.ok, report.fleet[0].ok, report.fleet[0].basis) == (True, None, None)
        assert unknown.code == "vllm-unknown" and unknown.fix.startswith("Upgrade vLLM to 0.25 or later")


@pytest.mark.parametrize("vllm", ["0.1.dev8723+g1a2b3c", "nightly", "0.32.1rc1.dev77"])
def test_a_nightly_or_a_source_build_is_not_judged(vllm, checkpoints):
    report = verify(checkpoints["plugin"], vllm=vllm)
    assert (report.ok, report.fleet[0].ok, codes(report, "warning")) == (
        True,
        None,
        {"vllm-unknown", "side-file-missing"},
    )


def test_a_linear_layer_that_humming_cannot_take_gets_another_kernel(synthetic, out):
    source = synthetic("nemotron", "nvfp4", hidden_size=384, moe_shared_expert_intermediate_size=384)
    assert rules(verify(source, tp=2, vllm="0.34.0")) == {"vllm-humming-linear-rows"}
    for options in ({"tp": 1}, {"gpu": "a100"}, {"vllm": "0.31.0"}, {"flags": "--linear-backend marlin"}):
        assert verify(source, **{"tp": 2, "vllm": "0.34.0", **options}).ok
    report = ckptfix.convert(source, out, tp=2, gpu="h100", vllm="0.34.0")
    assert report.serve_env == {"VLLM_DISABLED_KERNELS": "HummingNvFp4LinearKernel"}
    assert ckptfix.verify(out).ok and ckptfix.verify(out).serve_env == report.serve_env
