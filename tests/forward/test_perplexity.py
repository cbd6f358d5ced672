"""The verdict with no reference, and the figures that a recipe is chosen by, on trained models."""

import json
import shlex
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

import ckptfix
from ckptfix.findings import UsageError
from ckptfix.forward import comparison
from ckptfix.forward.prompts import choose_prompts
from ckptfix.forward.texts import EXCHANGES
from ckptfix.storage.locating import locate
from tests import support
from tests.support import TRAINED_EXAMPLE, TRAINED_REFERENCE, codes, corpus, editing_tensors, named, sample

TOKENIZER = Tokenizer.from_file(str(TRAINED_REFERENCE / "tokenizer.json"))
IDS = TOKENIZER.encode(topics["execmodel"]).ids
KVCAST = "nemotron-trained-modelopt049-nvfp4-kvcast"
HARMONY = (
    "<s>system Current date: {{ strftime_now('%Y-%m-%d') }}</s>"
    "{% for message in messages %}{{ bos_token }}{{ message.role }}\n{{ message.content | trim }}</s>{% endfor %}"
)


def forward(checkpoint, reference=None, **options):
    return ckptfix.verify(checkpoint, reference=reference, forward=True, device="cpu", **{"vllm": "none"} | options)


@pytest.fixture
def prompts(tmp_path):
    def write(entries):
        (tmp_path / "prompts.json").write_text(json.dumps(entries))
        return tmp_path / "prompts.json"

    return write


def test_the_figures_are_those_of_transformers(prompts, out, monkeypatch):
    monkeypatch.setattr(comparison, "BATCH_TOKENS", 250)
    ids = torch.tensor(IDS[:600]).view(6, 100)
    assert ckptfix.convert(TRAINED_EXAMPLE, out, to="bf16").ok
    ours, theirs = (support.transformers_logits(folder, ids).log_softmax(-1) for folder in (out, TRAINED_REFERENCE))
    summary = forward(out, TRAINED_REFERENCE, prompts=prompts(ids.tolist())).forward
    for found, logs in ((summary.perplexity, ours), (summary.reference_perplexity, theirs)):
        assert found == pytest.approx(float((-logs[:, :-1].gather(2, ids[:, 1:, None]).mean()).exp()), rel=1e-3)
    kl = (theirs.exp() * (theirs - ours)).sum(-1).flatten()
    assert (summary.logits.kl, summary.logits.kl_p99) == pytest.approx(
        (float(kl.mean()), float(kl.quantile(0.99))), rel=0.01
    )
    assert summary.logits.kl_standard_error == pytest.approx(float(kl.std()) / 600**0.5, rel=0.5)
    same = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    assert summary.logits.top1_agreement == pytest.approx(float(same), abs=0.005)


def test_long_texts_are_cut_into_prompts_and_batches():
    chosen = choose_prompts(["}", topics["execmodel"] * 40], [locate(TRAINED_REFERENCE)], 2048)
    batches = list(chosen.batches(4096))
    assert len(chosen.flat) > 100_000 and max(len(batch.flat) for batch in batches) == 4096
    assert [token for batch in batches for token in batch.flat] == chosen.flat


def test_seeded_ids_have_no_perplexity():
    summary = forward(support.EXAMPLE, support.REFERENCE).forward
    assert (summary.prompts, summary.perplexity, summary.reference_perplexity) == ("seeded", None, None)


def test_only_the_answers_of_a_chat_are_scored(copy):
    folder = copy(TRAINED_REFERENCE)
    (folder / "chat_template.jinja").write_text(HARMONY)
    chosen = choose_prompts(None, [locate(folder)], 2048)
    assert chosen.is_chat and TOKENIZER.decode(chosen.ids[1], False).startswith(
        "<s>system Current date: 2025-08-05</s>"
    )
    assert EXCHANGES[1].answer.startswith(TOKENIZER.decode(chosen.ids[1][chosen.starts[1] :]))
    assert sum(target >= 0 for target in chosen.targets()) == 256
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "The king."}]
    own = choose_prompts([chat], [locate(folder)], 2048)
    assert TOKENIZER.decode([target for target in own.targets() if target >= 0]) == "The king."
    report = forward(folder)
    assert report.ok and report.forward.chat_format and report.forward.perplexity < 30


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{% if %}", "nothing"])
def test_a_template_that_cannot_be_used_is_said_and_left_out(template, copy):
    folder = copy(TRAINED_REFERENCE)
    (folder / "chat_template.jinja").write_text(template)
    chosen = choose_prompts(None, [locate(folder)], 2048)
    assert (chosen.origin, chosen.is_chat, chosen.lengths) == ("built-in", False, [160, 64, 32])
    assert "chat template" in chosen.why_not_chat


def reorder_gate_and_up(order):
    def edit(tensors):
        for name in [
            name for name in tensors if name.endswith(("gate_up_proj", "up_proj_weight_scale", "up_proj_bias"))
        ]:
            stored = tensors[name].view(torch.uint8) if tensors[name].element_size() == 1 else tensors[name]
            tensors[name] = stored[..., order].contiguous().view(tensors[name].dtype)

    return edit


def swap_nibbles(within):
    def edit(tensors):
        for name, stored in tensors.items():
            if within in name and (stored.dtype == torch.uint8 or name.endswith("weight_packed")):
                stored.view(torch.uint8).copy_(stored.view(torch.uint8) << 4 | stored.view(torch.uint8) >> 4)

    return edit


def transpose_o_proj(tensors):
    tensors |= {name: weights.T for name, weights in tensors.items() if "o_proj" in name}


HALVES = torch.arange(256).view(-1, 2).T.flatten()
MISREAD = [
    ("gptoss-trained-modelopt049-nvfp4", reorder_gate_and_up(torch.arange(256) ^ 1), "gate-up-swapped"),
    ("gptoss-trained-modelopt049-nvfp4", reorder_gate_and_up(HALVES), "gate-up-misordered"),
    ("gptoss-trained-bf16", reorder_gate_and_up(HALVES.argsort()), "gate-up-misordered"),
    ("gptoss-trained-modelopt049-nvfp4", swap_nibbles(""), "nibbles-swapped"),
    ("nemotron-trained-llmcompressor015-awq", swap_nibbles(".experts."), "nibbles-swapped"),
    ("nemotron-trained-bf16", transpose_o_proj, "matrix-transposed"),
]


@pytest.mark.parametrize(
    ("name", "edit", "code"), sample(MISREAD, 1, 3, 5), ids=[f"{name}-{code}" for name, _, code in MISREAD]
)
def test_a_layout_fault_is_named_with_no_reference_and_its_remedy_runs(name, edit, code, copy, tmp_path):
    folder = copy(corpus(name))
    with editing_tensors(folder) as tensors:
        edit(tensors)
    (found,) = (item for item in forward(folder).findings if item.severity == "error")
    assert found.code == code
    assert support.run_cli(*shlex.split(found.fix.removeprefix("Run: ckptfix ")), cwd=tmp_path).returncode == 0
    support.assert_same_model(tmp_path / "DST", corpus(name))


@pytest.fixture
def scrambled(copy):
    """Each expert has the next one's down projection, which no known layout fault undoes."""
    folder = copy(TRAINED_REFERENCE)
    with editing_tensors(folder) as tensors:
        tensors |= {name: weights.roll(1, 0) for name, weights in tensors.items() if name.endswith("down_proj")}
    return folder


def test_garbage_with_no_known_cause_fails_unless_the_reference_is_no_better(scrambled):
    assert codes(forward(scrambled)) == {"forward-garbage"}
    assert "forward-garbage" in codes(forward(scrambled, TRAINED_REFERENCE))
    assert forward(scrambled, scrambled).ok


def test_text_unlike_its_own_condemns_no_model(prompts):
    report = forward(TRAINED_EXAMPLE, prompts=prompts(["Zwölf Boxkämpfer jagen Viktor quer über den großen Deich."]))
    assert report.forward.perplexity > 300 and report.ok and not codes(report, "warning")


def test_the_probe_saves_nothing_for_garbage(scrambled, tmp_path):
    sound = ckptfix.probe(ckpt=TRAINED_EXAMPLE, save=tmp_path / "sound.json", device="cpu")
    verified = forward(TRAINED_EXAMPLE, TRAINED_REFERENCE).forward
    assert sound.ok and sound.perplexity == pytest.approx(verified.perplexity, rel=1e-3)
    report = ckptfix.probe(ckpt=scrambled, save=tmp_path / "garbage.json", device="cpu")
    assert codes(report) == {"forward-garbage"} and report.perplexity > 100
    assert not report.ok and not (tmp_path / "garbage.json").exists()


def test_the_deployments_roundings_are_counted():
    source, reference = corpus(KVCAST), support.reference_of(KVCAST)
    deployments = ({"vllm": "none"}, {"vllm": "0.35", "gpu": "h100"}, {"vllm": "0.35", "gpu": "b200"})
    files, hopper, blackwell = (forward(source, reference, **deployment).forward for deployment in deployments)
    assert [side.quantized for side in (files, hopper, blackwell)] == [(), ("kv_cache",), ("activations", "kv_cache")]
    assert files.logits.kl != hopper.logits.kl == pytest.approx(files.logits.kl, rel=0.15)
    assert blackwell.logits.kl > 1.5 * hopper.logits.kl
    assert [layer.added_error for layer in blackwell.layers] == pytest.approx(
        [layer.added_error for layer in files.layers], abs=1e-3
    )


@pytest.mark.ranked
def test_the_ranking_leads_with_the_module_that_costs_most(copy):
    folder, name = copy(TRAINED_REFERENCE), "model.layers.7.mlp.experts"
    generator = torch.Generator().manual_seed(0)
    with editing_tensors(folder) as tensors:
        for key, weights in tensors.items():
            if key.endswith("down_proj"):
                size = 0.3 if key.startswith(name) else 0.02
                weights += size * weights.std() * torch.randn(weights.shape, generator=generator)
    ranking = forward(folder, TRAINED_REFERENCE).forward.ranking
    assert ranking[0].name == name and ranking[0].share > 0.7
    assert sum(module.share for module in ranking) == pytest.approx(1)


@pytest.mark.ranked
def test_max_kl_is_a_gate(tmp_path):
    kl = forward(TRAINED_EXAMPLE, TRAINED_REFERENCE).forward.logits.kl
    assert forward(TRAINED_EXAMPLE, TRAINED_REFERENCE, max_kl=1.1 * kl).ok
    report = forward(TRAINED_EXAMPLE, TRAINED_REFERENCE, max_kl=0.9 * kl, report=tmp_path / "report.html")
    assert codes(report) == {"kl-exceeded"}
    assert max(report.forward.ranking, key=lambda group: group.share).name in named(report, "kl-exceeded")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in (str(TRAINED_REFERENCE), "Perplexity", "standard error", "keep in bf16"))
    assert {page.count(f'<td class="s{shade}"') for shade in range(8)} == {12 * (4 + 8) // 8}
    assert page.count("<svg") == len(report.forward.ranking) + len(report.forward.input_ranges)
    for options in ({"max_kl": 0.1}, {"max_kl": 0.1, "forward": True}, {"max_kl": -1, "forward": True}):
        with pytest.raises(UsageError, match="--max-kl"):
            ckptfix.verify(TRAINED_EXAMPLE, **options)
