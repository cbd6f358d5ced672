"""The streamed forward pass: that it is the model's own, and that `verify --forward` finds what weights cannot show."""

import json
import sys
import weakref

import pytest
import torch

import ckptfix
from ckptfix.findings import EnvironmentFailure, UsageError
from ckptfix.formats.floats import FP4_VALUES
from ckptfix.forward import comparison, filling, runner, weights
from ckptfix.forward.arithmetic import quantized
from ckptfix.forward.prompts import choose_prompts
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from ckptfix.transforms import padding
from tests import support
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    REFERENCE,
    codes,
    editing_json,
    editing_tensors,
    named,
    sample,
    streamed_logits,
)

CPU = torch.device("cpu")


def assert_gives_expected_logits(folder, name):
    expected = support.expected(name)
    logits, wanted = streamed_logits(folder, expected["input_ids"]), expected["logits"]
    assert support.median_cosine(logits, wanted) >= 0.9999
    assert float((logits.norm(dim=-1) / wanted.norm(dim=-1)).median()) == pytest.approx(1, abs=0.002)


def forward(checkpoint, reference=None, **options):
    return ckptfix.verify(checkpoint, reference=reference, forward=True, device="cpu", **{"vllm": "none"} | options)


def write_prompts(folder, entries):
    (folder / "prompts.json").write_text(json.dumps(entries))
    return folder / "prompts.json"


@pytest.mark.parametrize("name", support.CORPUS)
def test_it_gives_the_producers_logits(name):
    assert_gives_expected_logits(support.corpus(name), name)


@pytest.mark.parametrize(
    ("name", "to"),
    [
        *(("gptoss-square-modelopt049-nvfp4", to) for to in ("nvfp4", "marlin", "cutlass", "humming")),
        ("gptoss-square-gptqmodel-g64-asym-v2", "int4"),
        ("nemotron-modelopt049-mixed", "modelopt"),
    ],
)
def test_padded_outputs_give_them_too(name, to, out):
    assert ckptfix.convert(support.corpus(name), out, to=to, pad_hidden=256, pad_intermediate=256).ok
    assert load(locate(out)).model.architecture.sizes["hidden"] % 256 == 0
    assert_gives_expected_logits(out, name)
    assert codes(forward(out, support.corpus(name))) == set()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt-oss", {"sliding_window": 8, "swiglu_limit": 1.5}),
        ("nemotron", {"moe_latent_size": 64, "n_group": 2, "topk_group": 1}),
    ],
)
def test_it_equals_transformers_whole_model_beyond_the_corpus(synthetic, family, settings, monkeypatch):
    monkeypatch.setattr(runner, "LOGITS_AT_ONCE", 256 * 50)
    monkeypatch.setattr(filling, "_HEAD_WEIGHTS_AT_ONCE", 320 * 100)
    monkeypatch.setattr(runner, "_LOGITS_IN_CACHE", 256 * 7)
    monkeypatch.setattr(weights, "_BAND_WEIGHTS", 1)
    folder = synthetic(family, "bf16", time_step_min=1e-9, **settings)
    ids = torch.randint(256, (2, 80), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        streamed_logits(folder, ids), support.transformers_logits(folder, ids), atol=2e-3, rtol=0
    )


def test_mlp_layers_no_shared_expert_a_tied_head_and_mtp(synthetic, copy):
    """transformers always has a shared expert and never ties this head, so it is given zeros and a copy."""
    settings = {"layers": 3, "hybrid_override_pattern": "-E*", "intermediate_size": 96}
    whole = copy(synthetic("nemotron", "bf16", **settings | {"hybrid_override_pattern": "EE*"}), "whole")
    with editing_tensors(whole) as tensors, editing_json(whole / "config.json") as config:
        first = {name: tensors.pop(name) for name in list(tensors) if name.startswith("backbone.layers.0.mixer.")}
        tensors |= {name.replace("shared_experts.", ""): value for name, value in first.items() if "shared" in name}
        tensors["backbone.layers.1.mixer.shared_experts.down_proj.weight"].zero_()
        tensors["lm_head.weight"] = tensors["backbone.embeddings.weight"]
        config |= settings | {"intermediate_size": config["moe_shared_expert_intermediate_size"]}
    lean = copy(whole, "lean")
    with editing_tensors(lean) as tensors, editing_json(lean / "config.json") as config:
        for name in [name for name in tensors if "shared_experts" in name or name == "lm_head.weight"]:
            del tensors[name]
        config |= {"n_shared_experts": 0, "tie_word_embeddings": True}
    ids = torch.arange(40)[None]
    torch.testing.assert_close(streamed_logits(lean, ids), support.transformers_logits(whole, ids), atol=2e-3, rtol=0)
    report = forward(synthetic("nemotron", "nvfp4", num_nextn_predict_layers=1), synthetic("nemotron", "bf16"))
    assert report.forward.first_wrong is None and any("MTP layers' outputs" in text for text in report.not_checked)


@pytest.mark.parametrize("name", ["nemotron-bf16", "gptoss-square-bf16"])
def test_a_prompt_of_several_blocks_and_chunks_gives_transformers_logits(name, copy):
    folder = copy(support.corpus(name))
    with support.editing_json(folder / "config.json") as config:
        config["time_step_min"] = 1e-12
    ids = torch.randint(3, 200, (1, 700), generator=torch.Generator().manual_seed(0))
    errors = (streamed_logits(folder, ids) - support.transformers_logits(folder, ids)).abs().amax(-1)
    assert errors.quantile(0.99) < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        *("gptoss-square-modelopt049-nvfp4", "gptoss-square-gptqmodel-g64-asym-v2", "nemotron-modelopt049-mixed"),
        *("gptoss-square-onecomp140-g64-actorder", "gptoss-square-onecomp140-g128", "gptoss-square-mxfp4-openai"),
    ],
)
def test_the_decoder_for_gpus_equals_the_one_for_cpus(name):
    for matrix in load(locate(support.corpus(name))).model.matrices.values():
        assert torch.equal(weights.decode_on_device(matrix.load(), CPU), weights.fetch(matrix, CPU))


def test_only_routed_experts_are_decoded_and_few_are_held_at_once(synthetic, monkeypatch):
    alive, counts, decoded = weakref.WeakSet(), [], weights._decoded

    def counting(packed, device):
        values = decoded(packed, device)
        alive.add(values)
        counts.append(len(alive))
        return values

    monkeypatch.setattr(weights, "_decoded", counting)
    folder = synthetic("gpt-oss", "nvfp4", layers=3, num_local_experts=16)
    streamed_logits(folder, torch.tensor([[5]]))
    assert len(counts) == 3 * (4 + 1 + 2 * 2) + 1  # Attention, the router and two experts in each layer; the head.
    counts.clear()
    streamed_logits(folder, torch.arange(200)[None])
    assert len(counts) > 3 * 16 * 2
    assert max(counts) <= 1 + 4 * 2  # The router, and the experts in use.


def test_the_ranges_do_not_depend_on_the_number_of_workers():
    two, five = (forward(support.EXAMPLE, workers=count).forward for count in (2, 5))
    assert two.input_ranges and two == five


@pytest.mark.parametrize("folder", [support.EXAMPLE, support.GPTQ, NEMOTRON], ids=lambda folder: folder.name)
def test_a_product_taken_in_bands_equals_the_whole_one(folder, monkeypatch):
    monkeypatch.setattr(weights, "_BAND_WEIGHTS", 1)
    for matrix in load(locate(folder)).model.matrices.values():
        rows = torch.randn(3, matrix.shape[1], generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(weights.multiply(rows, matrix), rows @ weights.fetch(matrix, CPU).T)


@pytest.mark.parametrize(
    "name",
    sample(
        [name for name in support.CORPUS if "bf16" not in name], *support.COMMITTED, "gptoss-square-modelopt042-nvfp4"
    ),
)
def test_sound_checkpoints_raise_no_alarm(name):
    report = forward(support.corpus(name), support.reference_of(name))
    assert not [item for item in report.findings if item.code.startswith("forward-")]
    assert bool(named(report, "activations-clipped")) == (name == "gptoss-square-modelopt042-nvfp4")
    summary = report.forward
    assert summary.first_wrong is None and 0.9 < summary.logits.cosine < 1 and summary.logits.kl > 0
    assert all(layer.ok and layer.added_error < 0.7 * layer.limit for layer in summary.layers)


@pytest.mark.parametrize(
    ("source", "change", "first"),
    [
        (EXAMPLE, {"swiglu_limit": 1e9}, "model.layers.0.mlp"),
        (EXAMPLE, {"swiglu_alpha": 1.5}, "model.layers.0.mlp"),
        (EXAMPLE, {"num_experts_per_tok": 3}, "model.layers.0.mlp"),
        (EXAMPLE, {"rms_norm_eps": 0.01}, "model.layers.0.self_attn"),
        (EXAMPLE, {"sliding_window": 64}, "model.layers.0.self_attn"),
        (EXAMPLE, {"layer_types": ["sliding_attention"] * 2}, "model.layers.1.self_attn"),
        (NEMOTRON, {"layer_norm_epsilon": 0.01}, "backbone.layers.0.mixer"),
        (NEMOTRON, {"num_experts_per_tok": 1}, "backbone.layers.1.mixer"),
        (NEMOTRON, {"routed_scaling_factor": 2.4}, "backbone.layers.1.mixer"),
        (NEMOTRON, {"sliding_window": 16}, "backbone.layers.2.mixer"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_changed_setting_is_found_beneath_the_quantization_noise(source, change, first, copy):
    folder = copy(source)
    with editing_json(folder / "config.json") as config:
        config |= change
    report = forward(folder, REFERENCE if source == EXAMPLE else source, ignore=["setting-differs"])
    assert not report.ok and codes(report) == {"forward-diverges"}
    assert named(report, "forward-diverges") == {first} == {report.forward.first_wrong}


def test_padding_that_leaves_the_norms_as_they_were_is_found(out, monkeypatch):
    """Reading undoes the very mistake that writing made, so every weight matches the reference."""
    monkeypatch.setattr(padding, "_norms", lambda model: {})
    assert ckptfix.convert(GPTQ, out, to="int4").ok
    assert ckptfix.verify(out, reference=REFERENCE, vllm="none", forward=False).ok
    assert named(forward(out, REFERENCE), "forward-diverges") == {"model.layers.0.self_attn"}


@pytest.mark.parametrize(
    ("tensor", "first"),
    [
        ("model.layers.1.mlp.experts.down_proj", "model.layers.1.mlp"),
        ("model.layers.1.mlp.router.weight", "model.layers.1.mlp"),
        ("model.layers.0.self_attn.v_proj.weight", "model.layers.0.self_attn"),
        ("lm_head.weight", "lm_head"),
    ],
)
def test_only_the_layer_with_wrong_weights_is_blamed(tensor, first, copy):
    folder = copy(REFERENCE)
    with editing_tensors(folder) as tensors:
        tensors[tensor] = tensors[tensor].roll(1, 0)
    summary = forward(folder, REFERENCE).forward
    assert [layer.name for layer in summary.layers if not layer.ok] == [first] == [summary.first_wrong]
    assert summary.logits.top1_agreement < 0.9
    assert (min(layer.routing_agreement or 1 for layer in summary.layers) < 0.75) == ("router" in tensor)


@pytest.mark.parametrize("reference", [None, REFERENCE])
def test_nan_is_traced_to_its_layer(reference, copy):
    folder = copy(REFERENCE)
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.self_attn.sinks"][0] = float("nan")
    report = forward(folder, reference)
    assert named(report, "forward-not-finite") == {"model.layers.1.self_attn"}
    json.dumps(report.to_dict(), allow_nan=False)


def test_imitated_fp4_takes_the_nearest_value():
    values = torch.cat([torch.full((200, 1), 6.0), torch.linspace(-6, 6, 3000).view(200, 15)], 1)
    table = torch.tensor(FP4_VALUES)
    torch.testing.assert_close(quantized(values, "nvfp4"), table[(values[..., None] - table).abs().argmin(-1)])


@pytest.mark.parametrize(
    ("factor", "code", "gpu", "severity"),
    [
        (0.05, "activations-clipped", "h100", "warning"),
        (0.05, "activations-clipped", "b200", "error"),
        (1e6, "activations-vanish", "b200", "error"),
    ],
)
def test_a_wrong_input_scale_is_an_error_where_a_kernel_reads_it(factor, code, gpu, severity, copy, tmp_path):
    folder, name = copy(NEMOTRON), "backbone.layers.3.mixer.shared_experts.down_proj.input_scale"
    with editing_tensors(folder) as tensors:
        tensors[name] *= factor
    prompts = write_prompts(tmp_path, support.expected(NEMOTRON.name)["input_ids"].tolist())
    report = forward(folder, prompts=prompts, vllm="0.35", gpu=gpu)
    assert [(item.severity, item.where) for item in report.findings if item.code == code] == [(severity, (name,))]
    # These are the tokens that it was calibrated on, so the largest input is the one that the scale was made for.
    measured = next(item for item in report.forward.input_ranges if name.startswith(item.name))
    assert measured.largest / measured.allowed == pytest.approx(1 / factor, rel=0.2)


def test_texts_need_a_tokenizer_and_the_rest_is_seeded(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    letters = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    sources = [locate(REFERENCE), locate(tmp_path)]
    built_in = choose_prompts(None, sources, 512)
    assert (built_in.origin, built_in.lengths) == ("built-in", [160, 64, 32])
    assert choose_prompts(["ab", [7, 8]], sources, 512).ids == ((letters["a"], letters["b"]), (7, 8))
    assert choose_prompts(None, sources, 50).origin == "seeded"
    (tmp_path / "tokenizer.json").write_text("{")
    assert choose_prompts(None, [locate(tmp_path)], 512) == choose_prompts(None, [], 512)


@pytest.mark.parametrize(
    "content", ["", "[]", "[[1]]", "[[1, 512]]", "[[1, -1]]", "[[1, true]]", "[1, 2]", "[[", "text", str([[1] * 3000])]
)
def test_unusable_prompts_are_wrong_usage(content, tmp_path):
    (tmp_path / "prompts").write_text(content)
    with pytest.raises(UsageError, match="--prompts"):
        forward(REFERENCE, prompts=tmp_path / "prompts")


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu", "forward": False},
        {"reference": REFERENCE, "min_cosine": 0.9, "quick": True},
        {"forward": True, "quick": True},
        *({"forward": True, "device": d} for d in ("tpu", "cuda:99")),
    ],
)
def test_wrong_options(options):
    with pytest.raises(UsageError):
        ckptfix.verify(REFERENCE, **options)


def test_a_missing_transformers_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "ckptfix.forward.runner")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(EnvironmentFailure, match="pip install transformers"):
        forward(REFERENCE)


def test_a_config_cannot_choose_code(copy, tmp_path):
    folder = copy(REFERENCE)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with editing_json(folder / "config.json") as config:
        config |= {"auto_map": {"AutoConfig": "custom.Config"}, "_attn_implementation": "no_such_implementation"}
    assert forward(folder, REFERENCE).forward.logits.top1_agreement == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (REFERENCE, {"rope_parameters": {"rope_type": "unheard-of"}}),
        (REFERENCE, {"rms_norm_eps": "small"}),
        (REFERENCE, {"sliding_window": -4}),
        (NEMOTRON, {"mlp_hidden_act": "unheard-of"}),
        (NEMOTRON, {"n_group": 3}),
    ],
)
def test_a_setting_that_cannot_be_run_is_a_finding(source, change, copy):
    folder = copy(source)
    with editing_json(folder / "config.json") as config:
        config |= change
    assert codes(forward(folder)) & {"forward-failed", "config-invalid"}


def test_the_command_line_and_the_page_name_the_first_wrong_layer(copy, tmp_path):
    folder, page = copy(EXAMPLE), tmp_path / "report.html"
    with editing_json(folder / "config.json") as config:
        config["swiglu_limit"] = 2.0
    done = support.run_cli("verify", folder, "--reference", REFERENCE, "--forward", "--vllm", "none", "--report", page)
    assert done.returncode == 1 and "transformers" not in done.stderr
    assert "First wrong  model.layers.0.mlp" in done.stdout and "parts are wrong" in done.stdout
    assert "First wrong</dt><dd>model.layers.0.mlp" in page.read_text()


def test_a_part_that_magnifies_sound_rounding_is_no_fault(copy, monkeypatch):
    """The limit is lowered until the healthy parts are over it, as real ones with outliers can be."""
    monkeypatch.setattr(comparison, "_OTHER_PARTS", comparison._Allowance(1.3, 0.05, 0.02))
    report = forward(EXAMPLE, REFERENCE)
    assert report.ok and {layer.limit for layer in report.forward.layers if layer.kind == "moe"} == {1}
    with editing_tensors(folder := copy(EXAMPLE)) as tensors:
        tensors["model.layers.0.mlp.experts.down_proj_weight_scale_2"] *= 1.5
    assert forward(folder, REFERENCE).forward.first_wrong == "model.layers.0.mlp"
