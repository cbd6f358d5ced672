"""The probe's long prompt, against a server that runs transformers' whole model in bf16."""

import json
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

import ckptfix
from ckptfix.forward import attention, prompts
from ckptfix.forward.prompts import _DEPTHS as DEFAULT_DEPTHS
from ckptfix.live.expected import read_expected
from ckptfix.operations.loading import load
from ckptfix.storage.locating import locate
from tests.loopback import replaying
from tests.models.small import randomized
from tests.models.survey import small_config
from tests.support import TRAINED_REFERENCE, codes, editing_json

DEPTHS = (375, 750)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "expected.json"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(prompts, "_DEPTHS", DEPTHS)
        assert ckptfix.probe(ckpt=TRAINED_REFERENCE, save=path, device="cpu").ok
    return path


@cache
def model():
    return AutoModelForCausalLM.from_pretrained(TRAINED_REFERENCE, dtype=torch.bfloat16, experts_implementation="eager")


@cache
@torch.no_grad()
def predictions(ids):
    values, tokens = model()(torch.tensor([ids])).logits[0].float().log_softmax(-1).topk(20)
    return [dict(zip(*pair, strict=True)) for pair in zip(tokens.tolist(), values.tolist(), strict=True)]


def serving(saved, context, takes=10_000, sees=10_000):
    """A server that says `context`, refuses more than it `takes`, and forgets all but the last that it `sees`."""
    long = tuple(read_expected(saved).long_prompt.ids)

    def after(ids):
        is_of_the_long = len(ids) <= sees and ids == long[: len(ids)]
        return predictions(long)[len(ids) - 1] if is_of_the_long else predictions(ids[-sees:])[-1]

    def answer(request):
        if not request.body:
            return request.answer(200, json.dumps({"data": [{"id": "model", "max_model_len": context}]}))
        ids = tuple(request.body["prompt"])
        if len(ids) > takes:
            return request.answer(400, "The prompt is too long.")
        if "prompt_logprobs" in request.body:
            tops = ({own: -99.0} | top for own, top in zip(ids[1:], predictions(ids), strict=False))
            choice = {"prompt_logprobs": [None, *({at: {"logprob": top[at]} for at in top} for top in tops)]}
        else:
            tops = []
            for _ in range(request.body["max_tokens"]):
                tops.append({f"token_id:{token}": value for token, value in after(ids).items()})
                ids += (next(iter(after(ids))),)
            choice = {"logprobs": {"tokens": [next(iter(top)) for top in tops], "top_logprobs": tops}}
        return request.answer(200, json.dumps({"choices": [choice]}))

    with replaying([], answer) as server:
        return ckptfix.probe(server.url, expected=saved, gpu="h100")


@pytest.mark.parametrize(("context", "takes", "longest"), [(4096, 4096, 749), (512, 9999, 374), (None, 512, 374)])
def test_it_goes_as_far_as_the_context_allows(context, takes, longest, saved):
    report = serving(saved, context, takes)
    assert report.ok and report.agreement.longest_prompt == longest and f"past {longest}" in report.not_checked[0]


def test_a_server_that_forgets_the_start_fails_there(saved):
    report = serving(saved, 4096, sees=400)
    assert codes(report) == {"server-differs"} and report.agreement.first_wrong_position == 742
    assert "right up to position 374" in report.findings[0].message and "ckptfix trial" in report.findings[0].fix


def test_by_default_it_has_thousands_of_tokens_and_repeats_its_start(monkeypatch):
    monkeypatch.setattr(prompts, "_DEPTHS", DEFAULT_DEPTHS)
    ids, lengths = prompts.long_prompt(prompts.Prompts((tuple(range(300)),), "built-in"), 131072)
    assert len(ids) == 3000 == lengths[-1][-1] + 1 and ids[-16:] == ids[49:65]
    assert prompts.long_prompt(prompts.Prompts((tuple(range(300)),), "built-in"), 256) == ([], [])


def test_a_damaged_long_prompt_is_refused(saved, tmp_path):
    (tmp_path / "damaged.json").write_bytes(saved.read_bytes())
    with editing_json(tmp_path / "damaged.json") as document:
        document["long_prompt"]["lengths"][0].pop()
    with pytest.raises(ckptfix.CkptfixError, match="is damaged"):
        read_expected(tmp_path / "damaged.json")


def test_where_it_takes_too_much_memory_the_rest_of_the_probe_is_kept(monkeypatch, tmp_path):
    def attend(eager, module, query, *rest, **named):
        if query.shape[2] > 256:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return eager(module, query, *rest, **named)

    monkeypatch.setattr(attention, "_attend", attend)
    monkeypatch.setattr(prompts, "_DEPTHS", DEPTHS)
    assert ckptfix.probe(ckpt=TRAINED_REFERENCE, save=tmp_path / "short.json").ok
    expected = read_expected(tmp_path / "short.json")
    assert expected.predictions and expected.long_prompt is None


@pytest.mark.parametrize(("model_type", "longest"), [("mpt", 2048), ("deepseek_v32", 512), ("qwen3_next", 512)])
def test_it_stays_within_what_the_model_takes_and_transformers_can_hold(model_type, longest, tmp_path):
    randomized(small_config(model_type, ())).save_pretrained(tmp_path)
    assert prompts.longest_prompt(load(locate(tmp_path)).model.architecture) == longest
