"""A trial of transformers' own model in bf16, as it is and with faults put in."""

import pytest
import torch

import ckptfix
from tests.models.small import MODELS
from tests.support import TRAINED_REFERENCE, codes, editing_json, editing_tensors, sample, tensors_of


def experts(engine):
    return engine.layers[0].mlp.experts


def after(module, change):
    module.register_forward_hook(lambda module, given, output: change(output, *given))


def window(size):
    def shorten(module, given, named):
        mask = named["attention_mask"]
        hidden = torch.ones_like(mask).tril(mask.shape[-1] - mask.shape[-2] - size).bool()
        named["attention_mask"] = mask.masked_fill(hidden, -1e30)

    return shorten


def in_attention(layer, hook):
    def fault(engine):
        attention = engine.layers[layer].self_attn
        forward = attention.forward

        def changed(*given, **named):
            hook(attention, given, named)
            return forward(*given, **named)

        attention.forward = changed

    return fault


def exchange(engine):
    for weights in (experts(engine).gate_up_proj, experts(engine).gate_up_proj_bias):
        weights.copy_(weights.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))


def halve_an_expert(engine):
    experts(engine).down_proj[3] *= 0.5
    experts(engine).down_proj_bias[3] *= 0.5


def spoil_some_rows(engine):
    after(experts(engine), lambda output, *given: output * (1 + (torch.arange(len(output)) % 40 == 39))[:, None])


def only(name, report):
    assert [module.name for module in report.modules if not module.ok] == [name], report.modules
    assert not report.ok and codes(report) == {"kernel-wrong"} and not report.serve
    return report.findings[0].message


FAULTS = {
    "1.03 times": lambda engine: after(experts(engine), lambda output, *given: output * 1.03),
    "is 0 times": lambda engine: after(experts(engine), lambda output, *given: output * 0),
    "NaN": lambda engine: after(
        experts(engine), lambda output, *given: output.index_fill(0, torch.tensor(0), torch.nan)
    ),
    "leaves out the biases.": lambda engine: (
        experts(engine).gate_up_proj_bias.zero_(),
        experts(engine).down_proj_bias.zero_(),
    ),
    "biases before down_proj": lambda engine: experts(engine).gate_up_proj_bias.zero_(),
    "gate and up exchanged": exchange,
    "expert 3 are wrong": halve_an_expert,
    "wrong when decoding": lambda engine: after(
        experts(engine), lambda own, *given: own * (1.1 if len(own) == 1 else 1)
    ),
    "large batch": lambda engine: after(experts(engine), lambda own, *given: own * (1.1 if len(own) > 150 else 1)),
    "worst 1%": spoil_some_rows,
}


@pytest.mark.parametrize("words", sample(FAULTS, "1.03 times", "NaN", "wrong when decoding", "worst 1%"))
def test_a_fault_in_the_experts_is_named_there_alone(words, engines):
    engines.break_with(FAULTS[words])
    assert words in only("model.layers.0.mlp", ckptfix.trial(TRAINED_REFERENCE, layers=1))


def test_a_short_window_is_placed(engines):
    engines.break_with(in_attention(1, window(256)))
    message = only("model.layers.1.self_attn", ckptfix.trial(TRAINED_REFERENCE))
    assert 256 <= int(message.partition("about position ")[2].partition(",")[0]) < 280


@pytest.mark.parametrize(("size", "found"), [(15, {"window-one-short"}), (12, {"kernel-wrong"})])
def test_a_window_that_is_one_token_short_when_decoding_passes(size, found, engines, copy):
    source = copy(TRAINED_REFERENCE)
    with editing_json(source / "config.json") as config:
        config["sliding_window"] = 16

    def when_decoding(module, given, named):
        if named["hidden_states"].shape[1] == 1:
            window(size)(module, given, named)

    engines.break_with(in_attention(0, when_decoding))
    report = ckptfix.trial(source, layers=1)
    assert {item.code for item in report.findings} == found and report.ok == (size == 15)


def as_ranks(split):
    def edit(recording, flags):
        for name, module in recording.modules.items():
            for by_rank in module.outputs.values():
                by_rank.update(enumerate(split(name, by_rank[0].float())))

    return edit


def test_ranks_may_each_give_the_whole_or_a_part(engines):
    engines.edit = as_ranks(lambda name, whole: (whole * 0.3, whole * 0.7) if name == "0.mlp" else (whole, whole))
    assert ckptfix.trial(TRAINED_REFERENCE, layers=1, tp=2).ok
    assert engines.jobs[0]["flags"] == ["--tensor-parallel-size", "2"]


def test_a_rank_that_gives_other_outputs_is_named(engines):
    engines.edit = as_ranks(lambda name, whole: (whole, whole * (1.1 if name == "0.mlp" else 1)))
    assert "Rank 1 gives" in only("model.layers.0.mlp", ckptfix.trial(TRAINED_REFERENCE, layers=1, tp=2))


@pytest.mark.parametrize("ep", [False, True])
def test_a_rank_whose_part_is_wrong_is_named(ep, engines):
    engines.edit = as_ranks(lambda name, whole: (whole, whole))
    engines.break_with(
        lambda engine: (experts(engine).down_proj[4:] if ep else experts(engine).down_proj[:, 64:]).mul_(0.8)
    )
    assert "rank 1 adds" in only("model.layers.0.mlp", ckptfix.trial(TRAINED_REFERENCE, layers=1, tp=2, ep=ep))


def test_a_rank_that_recorded_nothing_is_no_pass(engines):
    report = ckptfix.trial(TRAINED_REFERENCE, layers=1, tp=2)
    assert not report.ok and codes(report) == {"trial-incomplete"}


def test_the_routed_part_is_told_from_the_shared(engines, small):
    engines.break_with(lambda engine: engine.layers[1].mlp.experts.down_proj.mul_(0.4))
    assert "experts' part is 0.4 times" in only(
        "model.layers.1.mlp", ckptfix.trial(small("glm4_moe", routed_scaling_factor=2.5))
    )


@pytest.mark.parametrize(
    "model_type", sample(MODELS, "llama", "deepseek_v3", "gemma3_text", "llama4_text", "qwen3_next")
)
def test_a_right_engine_passes_for_any_family(model_type, engines, small):
    report = ckptfix.trial(small(model_type))
    assert report.ok and not report.findings, report.modules
    assert len(report.modules) == 2 * report.layers + 1 and report.serve[:2] == ["vllm", "serve"]


def test_a_rare_expert_is_reached_and_one_that_cannot_be_is_named(engines, copy):
    source = copy(TRAINED_REFERENCE)
    with editing_tensors(source) as tensors:
        tensors["model.layers.0.mlp.router.bias"][[3, 6]] = torch.tensor([-2.0, -1e4]).bfloat16()
    engines.break_with(halve_an_expert)
    report = ckptfix.trial(source, layers=1)
    assert "expert 3 are wrong" in only("model.layers.0.mlp", report)
    assert report.modules[1].unreached_experts == (6,) and "experts 6 of model.layers.0.mlp" in report.not_checked[0]


def test_a_factor_that_the_engine_applies_within_its_module_is_not_called_wrong(engines, small):
    def elsewhere(engine):
        layer = engine.layers[0]
        layer.mlp.down_proj.weight.mul_(2)
        after(layer.mlp, lambda output, *given: output / 2)

    engines.break_with(elsewhere)
    assert codes(ckptfix.trial(small("llama"))) == {"trial-incomplete"}
    engines.break_with(lambda engine: engine.layers[0].mlp.down_proj.weight.mul_(2))
    assert "2 times" in only("model.layers.0.mlp", ckptfix.trial(small("llama")))


def test_noise_is_allowed_only_where_the_weights_are_quantized(engines, tmp_path):
    def to_fp8(engine):
        experts(engine).register_forward_pre_hook(
            lambda module, given: (given[0].to(torch.float8_e5m2).bfloat16(), *given[1:])
        )

    engines.break_with(to_fp8)
    assert codes(ckptfix.trial(TRAINED_REFERENCE, layers=1)) == {"kernel-wrong"}
    assert ckptfix.convert(TRAINED_REFERENCE.with_name("gptoss-trained-nvfp4"), tmp_path / "served", to="nvfp4").ok
    report = ckptfix.trial(tmp_path / "served", layers=1)
    assert report.ok and codes(report, "warning") == {"kernel-rounds-inputs"}
    engines.break_with(lambda engine: (to_fp8(engine), experts(engine).down_proj_bias.zero_()))
    assert "bias of down_proj" in only("model.layers.0.mlp", ckptfix.trial(tmp_path / "served", layers=1))
    engines.break_with(lambda engine: (to_fp8(engine), FAULTS["1.03 times"](engine)))
    assert "times what it should be" in only("model.layers.0.mlp", ckptfix.trial(tmp_path / "served", layers=1))


def test_fp8_weights_that_are_rounded_again_under_one_scale_are_no_fault(engines, small):
    source = small("llama", "fp8")
    scales = {name: float(own) for name, own in tensors_of(source).items() if name.endswith("weight_scale")}

    def under_the_largest(engine):
        largest = max(scales[f"model.layers.0.mlp.{role}_proj.weight_scale"] for role in ("gate", "up"))
        for linear in (engine.layers[0].mlp.gate_proj, engine.layers[0].mlp.up_proj):
            linear.weight.copy_((linear.weight.float() / largest).to(torch.float8_e4m3fn).float() * largest)

    engines.break_with(under_the_largest)
    report = ckptfix.trial(source)
    assert report.ok and [module.arithmetic for module in report.modules] == ["bf16", "bf16, rescaled", "bf16"]


def test_experts_that_a_low_bias_holds_back_are_all_reached(engines, small, copy):
    source = copy(small("glm4_moe", n_routed_experts=16, n_group=1, topk_group=1))
    with editing_tensors(source) as tensors:
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"].copy_(torch.linspace(-0.2, 0.2, 16))
    report = ckptfix.trial(source)
    assert report.ok and not any(module.unreached_experts for module in report.modules)


def test_an_fp8_cache_is_allowed_for_where_the_kernels_own_rounding_hides_it(engines):
    """As Triton's does in gpt-oss's first layer: 1.6% from ours, with the cache imitated or not."""
    direction = torch.randn(192, generator=torch.Generator().manual_seed(0))

    def off(output, given):
        return output + (0.016 * output.norm(dim=-1, keepdim=True) * direction / direction.norm()).bfloat16()

    engines.break_with(lambda engine: after(engine.layers[0].self_attn.o_proj, off))
    assert codes(ckptfix.trial(TRAINED_REFERENCE, layers=1)) == {"kernel-wrong"}
    assert ckptfix.trial(TRAINED_REFERENCE, layers=1, engine_flags="--kv-cache-dtype fp8").ok


def test_nemotrons_attention_biases_are_missed(engines, synthetic):
    """The stand-in leaves them out, as vLLM does."""
    report = ckptfix.trial(synthetic("nemotron", "bf16", attention_bias=True))
    assert [module.kind for module in report.modules if not module.ok] == ["attention"]
