"""`ckptfix probe` against replies recorded from the real SGLang, held to the values that were saved for vLLM."""

import json

import pytest

import ckptfix
from ckptfix.findings import EnvironmentFailure
from ckptfix.live import clients
from tests.loopback import recording, replaying, saved_values
from tests.support import TRAINED_EXAMPLE, codes

RIGHT, NAN = "sglang-gptoss-bf16", "sglang-gptoss-int4"
FIRST_PROMPT = 3


@pytest.fixture
def expected(tmp_path):
    return saved_values("trained-nvfp4", tmp_path)


def probe(exchanges, intercept=None, **options):
    with replaying(exchanges, intercept) as server:
        return ckptfix.probe(server.url + options.pop("path", ""), gpu="h100", **options)


def with_first_reply(change):
    exchanges = recording(RIGHT)
    reply = json.loads(exchanges[FIRST_PROMPT]["reply"])
    change(reply["meta_info"])
    exchanges[FIRST_PROMPT]["reply"] = json.dumps(reply)
    return exchanges


@pytest.mark.parametrize("path", ["", "/v1", "/generate"])
def test_a_correct_server_is_recognized_and_passes(expected, path):
    report = probe(recording(RIGHT), expected=expected, path=path)
    assert (report.ok, report.engine, report.server_version) == (True, "sglang", "1.0.1")
    assert report.agreement.decode_distance is not None


def test_the_server_that_dropped_its_experts_fails(tmp_path):
    (found,) = probe(recording(NAN), expected=saved_values("gptoss-int4", tmp_path)).findings
    assert found.code == "server-not-finite"


def test_a_wrong_server_fails_with_a_remedy_for_its_engine():
    exchanges = with_first_reply(lambda found: found["input_top_logprobs"].append(found["input_top_logprobs"].pop(1)))
    report = probe(exchanges, ckpt=TRAINED_EXAMPLE)
    (found,) = (item for item in report.findings if item.severity == "error")
    assert found.code == "server-differs" and "--sglang 1.0.1" in " ".join(found.command)


def test_it_may_report_a_token_as_zero_but_as_no_other(expected):
    def reporting(token):
        return with_first_reply(lambda found: found["input_token_logprobs"][5].__setitem__(1, token))

    assert probe(reporting(0), expected=expected).ok
    with pytest.raises(EnvironmentFailure, match="other tokens than those sent"):
        probe(reporting(1), expected=expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda found: found.pop("input_top_logprobs"),
        lambda found: found["input_top_logprobs"].pop(),
        lambda found: found["input_top_logprobs"][3].pop(),
    ],
)
def test_a_reply_that_lacks_part_of_the_answer_is_named(expected, change):
    with pytest.raises(EnvironmentFailure) as caught:
        probe(with_first_reply(change), expected=expected)
    assert codes(caught.value) == {"server-reply-invalid"}


@pytest.mark.parametrize("statuses", [[503, 503], [404]])
def test_wait_lasts_until_it_has_warmed_up(expected, monkeypatch, statuses):
    def starting(request):
        assert request.path != "/generate" or not statuses
        return request.path == "/health" and statuses and request.answer(statuses.pop(), "")

    monkeypatch.setattr(clients, "_SECONDS_BETWEEN_TRIES", 0.01)
    statuses = list(statuses)
    assert probe(recording(RIGHT), starting, expected=expected, wait=30).ok and not statuses
