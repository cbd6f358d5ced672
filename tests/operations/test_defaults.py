"""With no option given, garbage is refused; and a check that did not run is no pass."""

import subprocess
import sys

import pytest
import torch

import ckptfix
from ckptfix.forward import allowance
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    TRAINED,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    codes,
    corpus,
    editing_json,
    editing_tensors,
    fixture,
    named,
    run_cli,
    run_json,
    sample,
)
from tests.validators.checking import assert_found, assert_refused, assert_repaired

LLAMA = fixture("llama-llmcompressor015-fp8-dynamic")
SCALE = "model.layers.0.mlp.experts.down_proj_weight_scale_2"


def swap_nibbles(tensors):
    tensors |= {name: packed << 4 | packed >> 4 for name, packed in tensors.items() if packed.dtype == torch.uint8}


def swap_gate_and_up(tensors):
    for name, values in tensors.items():
        if "gate_up_proj" in name and values.ndim:
            tensors[name] = values.view(torch.uint8 if values.itemsize == 1 else values.dtype).unflatten(-1, (-1, 2))
            tensors[name] = tensors[name].flip(-1).flatten(-2).view(values.dtype)


@pytest.mark.parametrize(
    ("plant", "code"), sample([(swap_nibbles, "nibbles-swapped"), (swap_gate_and_up, "gate-up-swapped")], 1)
)
def test_verify_names_the_cause_of_garbage(plant, code, copy):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        plant(tensors)
    report = ckptfix.verify(folder)
    assert code in codes(report) and not report and "--undo" in report.remedy.command and not report.remedy.unmended


def test_convert_keeps_an_output_only_if_the_tokens_that_were_asked_for_pass(copy, out):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        swap_nibbles(tensors)
    undo = assert_refused(folder, out, "nibbles-swapped", forward=True).findings[0].command[-1]
    assert ckptfix.convert(folder, out, forward=True, undo=undo).forward.perplexity < 13


def test_convert_runs_no_tokens_and_says_so_with_its_verdict(out):
    script = "import ckptfix, sys; assert ckptfix.convert(*sys.argv[1:]) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, TRAINED_EXAMPLE, out], check=True)
    verdict = run_cli("convert", TRAINED_EXAMPLE, out).stdout.partition("\n\n")[0]
    assert "No tokens have run" in verdict and verdict.endswith(f"  ckptfix verify {out}")


@pytest.mark.parametrize("name", sample(TRAINED, 2))
def test_a_healthy_trained_checkpoint_passes_with_no_option(name, out):
    assert ckptfix.convert(corpus(name), out)
    report = ckptfix.verify(out)
    assert report and report.forward.perplexity, report.findings


@pytest.mark.parametrize("factor", [1e-3, 1e2, 1e3, 1e6, 1e7])
def test_a_global_scale_far_from_its_neighbours_is_refused_and_not_inverted(factor, copy, out):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        tensors[SCALE] *= factor
    assert_found(folder, "scale-implausible", SCALE)
    assert_refused(folder, out, "scale-implausible")


def test_so_is_one_that_is_wrong_in_every_layer(copy):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        tensors |= {name: scale * 1e3 for name, scale in tensors.items() if name.endswith("down_proj_weight_scale_2")}
    assert_found(folder, "scale-implausible", SCALE)


def test_a_scale_is_inverted_only_where_the_tokens_agree(copy, out):
    healthy, lucky = copy(TRAINED_EXAMPLE), copy(TRAINED_EXAMPLE, "lucky")
    with editing_tensors(lucky) as tensors:
        tensors |= {
            name: 1 / (4 * scale) for name, scale in tensors.items() if name.endswith("down_proj_weight_scale_2")
        }
    assert_refused(lucky, out, "scale-implausible")
    with editing_tensors(healthy) as tensors:
        tensors[SCALE] = 1 / tensors[SCALE]
    assert assert_repaired(healthy, None, out).forward.perplexity < 13


def test_an_outlier_that_sets_a_global_scale_is_no_fault(copy):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        tensors[SCALE] *= 512
        scales = tensors[SCALE.removesuffix("_2")].float() / 512
        scales[:, -1, -1] = 448
        tensors[SCALE.removesuffix("_2")] = scales.to(torch.float8_e4m3fn)
    assert ckptfix.verify(folder, vllm="none", forward=False, strict=True)


def test_input_scales_that_differ_unevenly_from_a_quantized_references(copy):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        for number, name in enumerate(name for name in sorted(tensors) if name.endswith("input_scale")):
            tensors[name] *= 1 + number / 12
    assert codes(ckptfix.verify(folder, reference=TRAINED_EXAMPLE, vllm="none")) == {"scales-differ"}


def test_fp8_input_scales_that_clip_have_a_remedy_that_clears_them(copy, out, tmp_path):
    pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
    from tests.producers import modelopt

    folder = modelopt.export(corpus("nemotron-trained-bf16"), tmp_path / "fp8", "fp8")
    with editing_tensors(folder) as tensors:
        tensors |= {name: scale / 30 for name, scale in tensors.items() if name.endswith("input_scale")}
    report = ckptfix.verify(folder)
    assert "activations-clipped" in codes(report) and report.remedy.command[-1] == "--recalibrate"
    assert ckptfix.convert(folder, out, recalibrate=True).changed and ckptfix.verify(out, strict=True)
    assert ckptfix.convert(folder, out, weight_only=True, force=True).changed and ckptfix.verify(out)


@pytest.mark.ranked
def test_garbage_that_clipped_inputs_cause_has_their_remedy_and_no_ranking(copy, out):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        tensors |= {name: scale / 40 for name, scale in tensors.items() if name.endswith("input_scale")}
    report = ckptfix.verify(folder, reference=TRAINED_REFERENCE, gpu="b200")
    assert {"forward-garbage", "kl-exceeded"} <= codes(report) and not report.forward.ranking
    assert report.remedy.command[-1] == "--recalibrate" and not report.remedy.unmended

    assert ckptfix.convert(folder, out, gpu="h100")
    (warning,) = (item for item in ckptfix.verify(out).findings if item.code == "activations-clipped")
    assert warning.severity == "warning" and "no harm here" in warning.fix


def test_blank_weights_are_not_blamed_on_the_reference(copy):
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        for name in ("weight", "weight_scale"):
            tensors[f"model.layers.1.self_attn.o_proj.{name}"].view(torch.uint8).zero_()
    report = ckptfix.verify(folder, reference=TRAINED_REFERENCE, vllm="none")
    assert "weights-differ" in codes(report) and all("reference" not in item.fix for item in report.findings)


def test_each_serve_command_says_whether_it_needs_the_plugin(out, tmp_path):
    assert ckptfix.convert(EXAMPLE, out).needs_plugin
    assert "install ckptfix beside vLLM" in run_cli("verify", out, "--quick").stdout
    assert not ckptfix.convert(EXAMPLE, tmp_path / "stock", no_plugin=True).needs_plugin


def test_a_dst_that_holds_another_model_is_said_to_whatever_else_differs(out):
    assert ckptfix.convert(EXAMPLE, out, to="bf16")
    assert "another source" in ckptfix.convert(GPTQ, out).findings[0].message


def test_a_target_that_only_dense_experts_rule_out_is_offered_with_consent(out):
    source = corpus("gptoss-trained-onecomp140-g64")
    assert "--to humming --allow-lossy" in ckptfix.convert(source, out, to="humming").findings[0].fix
    assert ckptfix.convert(source, out, to="humming", allow_lossy=True)


def test_a_kl_far_over_what_the_formats_allow_needs_no_max_kl(copy):
    """Each input scale clips too little for an error of its own."""
    with editing_tensors(folder := copy(TRAINED_EXAMPLE)) as tensors:
        tensors |= {name: scale / 8 for name, scale in tensors.items() if name.endswith("input_scale")}
    options = {"reference": TRAINED_REFERENCE, "gpu": "b200", "ignore": "activations-clipped"}
    assert "kl-exceeded" in codes(ckptfix.verify(folder, **options))
    assert "kl-exceeded" not in codes(ckptfix.verify(folder, max_kl=10, **options))


def test_a_healthy_kl_is_within_what_the_formats_allow(monkeypatch):
    monkeypatch.setattr(allowance, "_HARMLESS_KL", 0)
    monkeypatch.setattr(allowance, "MOST_OVER_ALLOWED", 1)
    assert "kl-exceeded" not in codes(ckptfix.verify(TRAINED_EXAMPLE, reference=TRAINED_REFERENCE, gpu="b200"))


@pytest.mark.parametrize("options", [{"forward": True}, {"max_kl": 1e-7}, {"strict": True}])
def test_a_forward_pass_that_did_not_run_is_no_pass(options, unknown_model):
    assert ckptfix.verify(unknown_model, reference=unknown_model)
    report = ckptfix.verify(unknown_model, reference=unknown_model, **options)
    assert not report and named(report, "check-not-run") == {"--forward"}


def test_what_was_not_judged_is_not_said_to_serve():
    _, report = run_json("verify", LLAMA, "--quick", "--gpu", "a100,h100", "--", "--hf-overrides", "{}")
    assert [card["ok"] for card in report["fleet"]] == [None, None] and "--hf-overrides" in str(report["not_checked"])
    assert "h100        not judged" in run_cli("verify", LLAMA, "--quick", "--gpu", "a100,h100").stdout
    assert [card.ok for card in ckptfix.verify(NEMOTRON, quick=True, gpu="h100,mi300x").fleet] == [True, None]


@pytest.mark.parametrize("engine", [{}, {"sglang": "1.0.1"}])
@pytest.mark.parametrize("model", [NEMOTRON, LLAMA])
def test_flags_that_load_other_weights_are_refused_or_named(model, engine, out):
    assert "weights-not-loaded" in codes(
        ckptfix.verify(model, quick=True, engine_flags="--load-format dummy", **engine)
    )
    assert not ckptfix.convert(model, out, engine_flags="--load-format dummy", **engine)
    tokenizer = "--tokenizer-path" if engine else "--tokenizer"
    report = ckptfix.verify(model, quick=True, engine_flags=f"--load-format gguf {tokenizer} org/other", **engine)
    assert "--load-format" in str(report.not_checked) and "the tokenizer that" in str(report.not_checked)


def test_the_hidden_size_is_not_padded_under_lora(out, tmp_path):
    assert "adapters-do-not-fit" in codes(ckptfix.convert(EXAMPLE, out, pad_hidden=256, engine_flags="--enable-lora"))
    report = ckptfix.convert(GPTQ, out, engine_flags="--enable-lora")
    assert report and ckptfix.inspect(out).sizes["hidden_size"] == 192
    assert ckptfix.convert(GPTQ, tmp_path / "padded")
    assert codes(ckptfix.verify(tmp_path / "padded", quick=True, engine_flags="--enable-lora")) == {
        "adapters-do-not-fit"
    }


@pytest.mark.parametrize(
    "text",
    [
        "revision: 2024-13-45",
        "? [a]\n: 1",
        "a: &x [*x]",
        "port: " + "9" * 5000,
        "a: {2024-01-01: 1}",
        'model: "a\\0"',
        "cpu-offload-gb: " + "9" * 400,
    ],
)
def test_a_bad_config_file_is_a_usage_error(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ckptfix.CkptfixError) as failure:
        ckptfix.verify(NEMOTRON, quick=True, engine_flags=["--config", tmp_path / "config.yaml"])
    assert failure.value.exit_code == 2


@pytest.mark.parametrize("model", [EXAMPLE, NEMOTRON])
def test_a_context_too_long_for_a_float_is_a_fault_of_the_config(model, copy):
    folder = copy(model)
    with editing_json(folder / "config.json") as config:
        config["max_position_embeddings"] = 10**400
    assert codes(ckptfix.verify(folder, gpu="h100")) == {"config-invalid"}
