"""The ranking, against transformers with each group restored in turn, and `convert --restore`."""

import json
import re

import pytest
import torch

import ckptfix
from benchmarks.quality import rank_correlation, recovered_in_turn, updated
from ckptfix.context import Progress, Team
from ckptfix.findings import UsageError
from ckptfix.forward import Setting
from ckptfix.forward.divergence import kl_by_token
from ckptfix.forward.prompts import prompts_for
from ckptfix.forward.ranking import rank
from ckptfix.forward.runner import computing
from ckptfix.forward.texts import for_evaluation
from ckptfix.models.groups import groups_of, matching
from ckptfix.storage.locating import locate
from tests.models.small import MODELS
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    REFERENCE,
    TRAINED_EXAMPLE,
    TRAINED_REFERENCE,
    alarms,
    codes,
    corpus,
    decoded,
    editing_tensors,
    model_of,
    reference_of,
    run_cli,
    sample,
)

pytestmark = pytest.mark.ranked

KVCAST, AWQ = "nemotron-trained-modelopt049-nvfp4-kvcast", "nemotron-trained-llmcompressor015-awq"


def ranking(checkpoint, reference, **options):
    return ckptfix.verify(checkpoint, reference=reference, vllm="none", **options).forward.ranking


def dense_in(folder):
    return {name for name, matrix in model_of(folder).matrices.items() if matrix.is_dense}


@pytest.mark.processes
@pytest.mark.whole_texts
def test_the_ranking_is_what_restoring_each_group_in_turn_gives():
    groups = ranking(corpus(KVCAST), reference_of(KVCAST))
    values = [group.kl_recovered / group.bytes_added for group in groups]
    assert len(groups) == 34 and values == sorted(values, reverse=True)

    sampled = groups[::3]
    prompts = prompts_for(model_of(corpus(KVCAST)).architecture, None, [locate(corpus(KVCAST))], texts=for_evaluation())
    measured = recovered_in_turn(corpus(KVCAST), reference_of(KVCAST), [group.pattern for group in sampled], prompts)
    assert rank_correlation([group.kl_recovered for group in sampled], measured) > 0.8
    assert sampled[0].kl_recovered == pytest.approx(measured[0], rel=0.25)


@pytest.mark.parametrize(
    "model_type", sample(sorted({*MODELS} - {"gpt2"}), "llama", "gemma2", "granite", "qwen3_next", "llama4_text")
)
def test_where_errors_are_small_the_groups_add_up_to_the_kl(model_type, small):
    reference = model_of(small(model_type))
    names = [slot.name for slot in reference.slots() if slot.layer and slot.kind not in ("router", "tower")]
    model = updated(reference, names, rank=64, size=0.01)
    prompts, setting = prompts_for(model.architecture, None, []), Setting("cpu", Team(1), Progress())
    with computing(setting.team):
        (kl,), _ = kl_by_token(reference, [(model, None)], prompts, setting)
        groups = rank(model, reference, reference, prompts, setting)
    share = sum(group.kl_recovered for group in groups) / float(kl.mean())
    # Some tokens go to other experts, which no gradient shows.
    assert (0.05 if reference.architecture.expert_groups else 0.9) < share < 1.1


def test_the_one_module_that_differs_has_all_of_the_kl(out, tmp_path):
    others = ["model.layers.[!3]*", "model.layers.3.mlp", "model.layers.3.self_attn.{q,k,v}_proj"]
    assert ckptfix.convert(TRAINED_EXAMPLE, out, reference=TRAINED_REFERENCE, restore=others, to="modelopt").ok
    forward = ckptfix.verify(out, reference=TRAINED_REFERENCE, vllm="none").forward
    assert [group.pattern for group in forward.ranking] == ["model.layers.3.self_attn.o_proj"]
    assert 0.5 < forward.ranking[0].kl_recovered / forward.logits.kl < 1.1  # The rest is other routing.


def test_a_quantized_head_is_ranked(exported):
    source = exported("nemotron", (("*lm_head", "w4a16"),))
    forward = ckptfix.verify(source, reference=exported("nemotron"), vllm="none").forward
    (head,) = forward.ranking
    assert (head.pattern, head.kl_recovered) == ("lm_head", pytest.approx(forward.logits.kl, rel=0.05))


def test_inputs_that_clip_count_where_the_kernel_rounds_them(copy):
    with editing_tensors(source := copy(corpus(KVCAST))) as tensors:
        tensors["backbone.layers.7.mixer.out_proj.input_scale"] /= 30
    firsts = [
        ckptfix.verify(source, reference=reference_of(KVCAST), gpu=gpu).forward.ranking[0] for gpu in ("b200", "h100")
    ]
    assert [group.pattern == "backbone.layers.7.mixer.out_proj" for group in firsts] == [True, False]


def test_modelopt_leaves_out_exactly_the_groups_of_its_patterns(exported, tmp_path):
    from tests.producers import modelopt

    base = exported("qwen3-moe")
    source = model_of(exported("qwen3-moe", "nvfp4"))
    chosen = [group for group in groups_of(source) if re.search(r"\.1\.(self_attn\.\{|mlp\.experts)", group.pattern)]
    recipe = modelopt.without(modelopt.RECIPES["nvfp4"], [name for group in chosen for name in group.for_modelopt()])
    added = dense_in(modelopt.export(base, tmp_path / "again", recipe)) - dense_in(exported("qwen3-moe", "nvfp4"))
    assert len(chosen) == 2 and added == {name for group in chosen for name in group.names}


@pytest.mark.parametrize("checkpoint", [NEMOTRON, GPTQ])
def test_each_pattern_names_its_own_group_and_no_other(checkpoint):
    from compressed_tensors.utils.match import match_name

    model = model_of(checkpoint)
    for group in groups_of(model):
        assert matching(model, group.pattern) == set(group.names)
        ignored = {
            name
            for name in model.matrices
            if match_name(name.replace("backbone.", "model."), group.for_llm_compressor())
        }
        assert ignored == set(group.names)


@pytest.mark.parametrize(
    ("name", "pattern", "target"),
    sample(
        [
            ("gptoss-trained-modelopt049-nvfp4", "model.layers.0.self_attn", "nvfp4"),
            ("gptoss-trained-modelopt049-nvfp4", "model.layers.1?.mlp.experts", "nvfp4"),
            ("gptoss-trained-onecomp140-g64", r"re:.*layers\.(2|5|1\d)\.mlp", "int4"),
            (KVCAST, "backbone.layers.{0,1}", "modelopt"),
            (AWQ, "backbone.layers.[0-4].mixer", "int4"),
        ],
        1,
        4,
    ),
)
def test_restored_modules_serve_and_the_figures_are_verifys(name, pattern, target, out):
    source, reference = corpus(name), reference_of(name)
    report = ckptfix.convert(source, out, reference=reference, restore=pattern)
    assert (report.ok, report.target, report.fleet[0].ok) == (True, target, True)
    assert dense_in(out) == dense_in(source) | matching(model_of(source), pattern)

    after = ckptfix.verify(out, reference=reference)
    result = report.restoration
    assert alarms(after) == set() and after.forward.logits.kl == pytest.approx(result.kl_after, rel=0.02)
    assert result.kl_after < result.kl_before
    assert (result.bytes_before, result.bytes_after) == tuple(ckptfix.inspect(own).bytes for own in (source, out))


def test_the_weights_are_the_references_and_the_size_is_the_rankings(small, out):
    source, reference = small("llama", "nvfp4"), small("llama")
    group = next(group for group in ranking(source, reference) if "gate" in group.pattern)
    result = ckptfix.convert(source, out, reference=reference, restore=[group.pattern]).restoration
    assert result.bytes_after - result.bytes_before == pytest.approx(group.bytes_added, abs=16)
    restored = matching(model_of(source), group.pattern)
    before, after, wanted = map(decoded, (source, out, reference))
    assert len(restored) == 2 and all(
        torch.equal(after[name], (wanted if name in restored else before)[name]) for name in after
    )
    side_file = json.loads((out / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"]
    assert restored <= set(side_file) and not codes(ckptfix.verify(out))


@pytest.mark.parametrize("pattern", ["model.layers.0.self_attn.k_proj", "*.experts.2", "*.experts.*.down_proj"])
def test_a_part_of_a_module_is_refused_with_the_whole(pattern, out):
    (refusal,) = ckptfix.convert(EXAMPLE, out, reference=REFERENCE, restore=pattern).findings
    assert refusal.code == "restore-splits-module" and not out.exists()
    assert run_cli(*refusal.command[1:]).returncode == 0


def test_a_mix_that_the_engine_cannot_load_is_refused(out):
    options = {"reference": REFERENCE, "restore": "model.layers.0.mlp.experts"}
    for deployment in ({"no_plugin": True}, {"sglang": "1.0.1"}, {"to": "mxfp4", "allow_lossy": True}):
        assert "target-unsuitable" in codes(ckptfix.convert(EXAMPLE, out, **options, **deployment))
    assert not out.exists() and ckptfix.convert(EXAMPLE, out, reference=REFERENCE, restore="*").target == "bf16"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"restore": "model.layers.0"}, "bf16 model"),
        ({"restore": "model.layers.9", "reference": REFERENCE}, "matches no quantized"),
        ({"restore": "lm_head", "reference": REFERENCE}, "matches no quantized"),
        ({"restore": "re:(", "reference": REFERENCE}, "no regular expression"),
        ({"device": "cpu"}, "needs --recalibrate"),
    ],
)
def test_wrong_usage(options, words, out):
    with pytest.raises(UsageError, match=words):
        ckptfix.convert(EXAMPLE, out, **options)
