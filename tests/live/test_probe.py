"""`ckptfix probe` against replies recorded from the real `vllm serve`, as they were and with faults put in."""

import json
import random
import socket
import subprocess
import sys
import threading

import pytest

import ckptfix
from ckptfix.findings import EnvironmentFailure, UsageError
from ckptfix.live import clients
from ckptfix.live.connection import KEY_VARIABLES
from ckptfix.live.expected import distance
from tests import support
from tests.gpu.test_probe import DEEP, SERVERS, prepare
from tests.loopback import RECORDINGS, recording, replaying, saved_values
from tests.support import GPTQ, codes, editing_json, editing_tensors

RIGHT = "gptoss-int4"
PROMPT_REPLIES, GENERATED = slice(2, 5), 5
RECORDED = [server for server in SERVERS if (RECORDINGS / f"{server.name}.json.xz").exists()]
KEY = "sk-a-secret"


@pytest.fixture(autouse=True)
def _no_key_from_outside(monkeypatch):
    for variable in KEY_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def expected(tmp_path):
    return saved_values(RIGHT, tmp_path)


def probe(exchanges, expected, intercept=None, **options):
    with replaying(exchanges, intercept) as server:
        return ckptfix.probe(server.url, expected=expected, **{"gpu": "h100"} | options)


def failure(*arguments, **options):
    with pytest.raises(EnvironmentFailure) as caught:
        probe(*arguments, **options)
    return caught.value.findings[0]


def altered(change):
    """A correct server's recording, with `change(position, log-probabilities)` applied to those of its prompts."""
    exchanges = recording(RIGHT)
    for exchange in exchanges[PROMPT_REPLIES]:
        reply = json.loads(exchange["reply"])
        positions = reply["choices"][0]["prompt_logprobs"]
        for index in range(1, len(positions)):
            changed = change(index, {token: entry["logprob"] for token, entry in positions[index].items()})
            positions[index] = {token: {"logprob": value} for token, value in changed.items()}
        exchange["reply"] = json.dumps(reply)
    return exchanges


def noisy(size, applies=lambda position: True):
    draw = random.Random(0).gauss
    return lambda position, top: {token: value + applies(position) * draw(0, size) for token, value in top.items()}


QUICK_TO_COMPUTE = [server for server in RECORDED if server.source not in DEEP and server.to != "nan"]


@pytest.mark.parametrize(
    ("server", "from_weights"),
    [*((server, False) for server in RECORDED), *support.sample(((server, True) for server in QUICK_TO_COMPUTE), 0, 3)],
    ids=lambda value: getattr(value, "name", None),
)
def test_real_servers_are_told_apart(server, from_weights, tmp_path):
    """From the weights too, so that the forward pass and the noise that it measures are tested."""
    expected = saved_values(server.name, tmp_path)
    if from_weights:
        checkpoint, _ = prepare(server, tmp_path, "0.34.0", "sm90")
        (tmp_path / "prompts.json").write_text(json.dumps(json.loads(expected.read_text())["prompts"]))
        assert ckptfix.probe(ckpt=checkpoint, save=expected, prompts=tmp_path / "prompts.json", device="cpu").ok
    report = probe(recording(server.name), expected, moe_backend=server.backend)
    assert codes(report) == ({server.fails_with} if server.fails_with else set())
    assert report.ok == (server.fails_with is None)
    if report.ok:
        assert report.agreement.decode_distance is not None


@pytest.mark.parametrize("name", [server.name for server in RECORDED if server.to == "unpadded"])
def test_dropped_biases_are_named_and_the_remedy_is_a_trial(name, tmp_path):
    (item,) = probe(recording(name), saved_values(name, tmp_path)).findings
    assert "without its expert biases" in item.message and "first wrong position is 0" in item.message
    assert item.fix.endswith("ckptfix trial CKPT --search")


def test_a_server_of_other_weights_fails(tmp_path):
    """Two quantizations of one model, whose logits have a cosine of 0.98."""
    assert ckptfix.probe(ckpt=support.EXAMPLE, save=tmp_path / "other.json", device="cpu").ok
    assert codes(probe(recording(RIGHT), tmp_path / "other.json")) == {"server-differs"}


def test_routing_flips_are_no_fault(expected):
    assert probe(altered(noisy(1, lambda position: position % 12 == 0)), expected).ok


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (noisy(0.1), "server-differs", "half of the positions"),
        (noisy(0.3, lambda position: position % 4 == 0), "server-differs", "15% of the positions"),
        (noisy(0.3, lambda position: position > 132), "server-differs", "stretch"),
        (noisy(0.3, lambda position: position > 132), "server-differs", "first wrong position is 132, in prompt 1"),
        (lambda position, top: dict.fromkeys(top, -6.238), "server-uniform", "equally likely"),
        (lambda position, top: top | {"0": -0.01}, "server-repeats-token", "token 0"),
        *(
            (
                lambda position, top, value=value: dict.fromkeys(top, value) if position == 9 else top,
                "server-not-finite",
                "NaN",
            )
            for value in (float("nan"), None, -9999.0)
        ),
    ],
)
def test_faults_in_the_numbers(change, code, words, expected):
    report = probe(altered(change), expected)
    assert not report.ok and codes(report) == {code} and words in report.findings[0].message
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_fault_in_generating_alone(expected):
    exchanges = recording(RIGHT)
    reply = json.loads(exchanges[GENERATED]["reply"])
    steps, change = reply["choices"][0]["logprobs"]["top_logprobs"], noisy(0.2)
    steps[1:] = [change(0, top) for top in steps[1:]]
    exchanges[GENERATED]["reply"] = json.dumps(reply)
    assert codes(probe(exchanges, expected)) == {"server-decode-differs"}


def as_w4a4_nemotron(expected, **traits):
    with editing_json(expected) as document:
        document["traits"] |= {"family": "nemotron_h", "expert_format": "nvfp4", "hidden_size": 2688}
        document["traits"] |= {"fp4_linears": True} | traits
        document["noise"]["fp4"] = [0.1] * len(document["predictions"])
    return expected


def test_fp4_activations_are_allowed_for_only_where_a_kernel_has_them(expected, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # No nvidia-smi.
    exchanges, expected = altered(noisy(0.1)), as_w4a4_nemotron(expected)
    assert codes(probe(exchanges, expected, gpu="h100")) == {"server-differs"}
    assert codes(probe(exchanges, expected, gpu=None)) == {"server-gpu-unknown"}
    assert probe(recording(RIGHT), expected, gpu=None).ok
    for options in ({"gpu": "b200"}, {"gpu": "b200", "moe_backend": "marlin"}, {"moe_backend": "emulation"}):
        assert probe(exchanges, expected, **options).ok
    as_w4a4_nemotron(expected, fp4_linears=False)
    assert codes(probe(exchanges, expected, gpu="b200", moe_backend="marlin")) == {"server-differs"}


def test_a_clipping_scale_is_blamed_only_where_a_kernel_reads_it(expected):
    def fix(gpu, **traits):
        return probe(altered(noisy(1)), as_w4a4_nemotron(expected, **traits), gpu=gpu).findings[0].fix

    assert "ckptfix trial" in fix("b200")
    assert "ckptfix trial" in fix("h100", worst_input_scale="down_proj.input_scale")
    assert "--weight-only" in fix("b200", worst_input_scale="down_proj.input_scale")


def test_an_fp8_cache_that_the_checkpoint_does_not_imply_must_be_named(expected):
    exchanges = altered(noisy(0.025))
    assert "--kv-cache-dtype fp8" in probe(exchanges, expected).findings[0].fix
    assert probe(exchanges, expected, kv_cache_dtype="fp8").ok


def test_where_noise_is_near_to_garbage_no_server_passes(expected):
    with editing_json(expected) as document:
        document["noise"]["bf16"] = [0.5] * len(document["predictions"])
    assert codes(probe(recording(RIGHT), expected)) == {"probe-inconclusive"}


def test_vllm_failing_to_write_nan_as_json(expected):
    with pytest.raises(ValueError) as caught:
        json.dumps(float("nan"), allow_nan=False)
    reply = json.dumps({"error": {"message": str(caught.value)}})
    report = probe(recording(RIGHT), expected, lambda request: request.body and request.answer(400, reply))
    assert codes(report) == {"server-not-finite"}


def test_a_clipping_input_scale_is_noted_and_not_excused(copy, tmp_path):
    folder, name = copy(support.NEMOTRON), "backbone.layers.3.mixer.shared_experts.down_proj.input_scale"
    with editing_tensors(folder) as tensors:
        tensors[name] *= 0.01
    paths = [tmp_path / "sound.json", tmp_path / "clipping.json"]
    for source, path in zip((support.NEMOTRON, folder), paths, strict=True):
        assert ckptfix.probe(ckpt=source, save=path, device="cpu").ok
    sound, clipping = (json.loads(path.read_text()) for path in paths)
    assert (sound["traits"]["worst_input_scale"], clipping["traits"]["worst_input_scale"]) == ("", name)
    assert sound["noise"] == clipping["noise"]
    assert sum(sound["noise"]["fp4"]) > sum(sound["noise"]["fp8"]) > sum(sound["noise"]["bf16"]) > 0


def test_distance():
    assert distance({1: -1.0, 2: -3.0}, {1: -1.0, 3: -3.0}) == 0
    assert distance({1: -1.0, 2: -3.0}, {1: -1.5, 2: -2.5}) == 0.5
    assert distance({1: -1.0, 2: -3.0}, {3: -1.0, 2: -3.0}) == pytest.approx((8 / 3) ** 0.5)


def test_the_command_line_from_weights_to_a_readiness_check(tmp_path):
    saved = tmp_path / "expected.json"
    done = support.run_cli("probe", GPTQ, "--save", saved, "--device", "cpu")
    assert done.returncode == 0 and "253 positions" in done.stdout
    without_torch = (
        "import sys; sys.modules.update(torch=None, transformers=None); from ckptfix.cli import main; main()"
    )
    for name, code, words in ((RIGHT, 0, "OK: the server"), ("gptoss-unpadded", 1, "ckptfix trial")):
        with replaying(recording(name)) as server:
            command = [sys.executable, "-c", without_torch, "probe", f"{server.url}/v1/", "--expected", str(saved)]
            done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == code and words in done.stdout


def test_url_and_checkpoint_together():
    with replaying(recording(RIGHT)) as server:
        report = ckptfix.probe(server.url, GPTQ, device="cpu")
    assert isinstance(report, ckptfix.ProbeReport)
    assert report.ok and (report.model, report.server_version) == ("model", "0.34.0")


def test_a_faulty_checkpoint_has_no_expected_values(copy, out):
    folder = copy(support.REFERENCE)
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"][0] = float("nan")
    assert codes(ckptfix.probe(ckpt=folder, save=out, device="cpu")) == {"forward-not-finite"}
    assert not out.exists()


def test_wait_rides_out_a_start(expected, monkeypatch):
    monkeypatch.setattr(clients, "_SECONDS_BETWEEN_TRIES", 0.01)

    def starting(request):
        """First it hangs up, then a proxy answers for it."""
        count = len(request.server.requests)
        return count == 1 or (count < 4 and request.answer(503, "loading"))

    assert failure(recording(RIGHT), expected, starting).code == "server-unreachable"
    assert probe(recording(RIGHT), expected, starting, wait=60).ok
    assert "503" in failure([], expected, lambda request: request.answer(503, "loading"), wait=0.05).message


def test_a_closed_port_exits_3(expected):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        code, report = support.run_json("probe", f"http://127.0.0.1:{unheard.getsockname()[1]}", "--expected", expected)
    assert (code, report["ok"], report["findings"][0]["code"]) == (3, False, "server-unreachable")


def test_a_trickle_meets_the_time_limit(expected):
    def trickle(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while not threading.Event().wait(0.01):
            request.wfile.write(b" ")

    assert "did not answer within" in failure([], expected, trickle, timeout=0.2).message


def test_the_key_is_sent_and_never_shown(expected, monkeypatch):
    def guarded(request):
        given = request.headers["Authorization"]
        return given != f"Bearer {KEY}" and request.answer(401, json.dumps({"error": f"Refused: {given}"}))

    assert "CKPTFIX_API_KEY" in failure([], expected, guarded).fix
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert probe(recording(RIGHT), expected, guarded).ok
    for key in (f'{KEY}"wrong', f"{KEY}\nwrong"):
        with replaying([], guarded) as server:
            done = support.run_cli("probe", server.url, "--expected", expected, env={"CKPTFIX_API_KEY": key})
        assert done.returncode == (2 if "\n" in key else 3) and KEY not in done.stdout + done.stderr


def test_the_key_follows_no_redirect_and_no_proxy(expected, monkeypatch):
    monkeypatch.setenv("CKPTFIX_API_KEY", KEY)
    with replaying([]) as other:
        monkeypatch.setenv("http_proxy", other.url)
        assert "307" in failure([], expected, lambda request: request.answer(307, "", Location=other.url)).message
        assert other.requests == []


@pytest.mark.parametrize(("index", "words"), [(-3, "--max-logprobs"), (-2, "does not exist"), (-1, "512")])
def test_vllms_refusals_are_passed_on(index, words, expected):
    exchanges = recording(RIGHT)
    refusal = exchanges[index]
    item = failure(exchanges, expected, lambda ask: ask.body and ask.answer(refusal["status"], refusal["reply"]))
    assert item.code == "server-refused" and words in item.message + item.fix


@pytest.mark.parametrize(
    ("index", "reply"),
    [
        *((0, reply) for reply in ("<html>\x1b[2J", "[]", '{"data": []}', '{"data": [{"id": 1}]}', "[" * 100_000)),
        *(
            (2, json.dumps({"choices": choices}))
            for choices in ([], [{"text": "a"}], [{"prompt_logprobs": [None] * 160}])
        ),
        (GENERATED, '{"choices": [{"logprobs": {"tokens": ["a"], "top_logprobs": [{"a": -1}]}}]}'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_odd_replies(index, reply, expected):
    exchanges = recording(RIGHT)
    exchanges[index]["reply"] = reply
    item = failure(exchanges, expected)
    assert item.code == "server-reply-invalid" and item.message.isprintable()


@pytest.mark.parametrize(
    "change",
    [
        lambda position, top: dict(list(top.items())[:1]),
        lambda position, top: {str(int(token) + 1000): value for token, value in top.items()},
        lambda position, top: dict.fromkeys(top, "-1"),
    ],
)
def test_log_probabilities_that_cannot_be_judged(change, expected):
    assert failure(altered(change), expected).code == "server-reply-invalid"


def test_adapters_and_aliases_need_no_choice_but_other_models_do(expected):
    exchanges = recording(RIGHT)
    models = [{"id": "adapter", "parent": "model"}, {"id": "model", "root": "/a"}, {"id": "alias", "root": "/a"}]
    exchanges[0]["reply"] = json.dumps({"data": models})
    assert probe(exchanges, expected).ok
    exchanges[0]["reply"] = json.dumps({"data": [{"id": "other", "root": "/b"}, *models]})
    for model in (None, "absent"):
        with pytest.raises(UsageError, match="other, adapter, model"):
            probe(exchanges, expected, model=model)
    assert probe(exchanges, expected, model="model").ok


@pytest.mark.parametrize(
    "change",
    [
        {"format": "other"},
        {"version": 2},
        {"prompts": []},
        {"predictions": [[[1], [-1.0]]]},
        {"noise": {"bf16": [float("nan")] * 253, "fp8": [0.1] * 253}},
        {"traits": {}},
        {"without_expert_biases": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_damaged_file_of_expected_values(change, expected):
    with editing_json(expected) as document:
        document |= change
    with pytest.raises(UsageError, match="--save"):
        probe(recording(RIGHT), expected)


def test_wrong_usage_sends_and_writes_nothing(expected, copy):
    folder = copy(GPTQ)
    before = support.files_of(folder)
    with replaying([]) as server:
        url, address = server.url, server.url.removeprefix("http://")
        for options in (
            {},
            {"url": url},
            {"ckpt": folder},
            {"expected": expected},
            {"url": url, "ckpt": folder, "expected": expected},
            {"ckpt": folder, "save": folder / "config.json"},
            {"ckpt": folder, "save": folder / "absent" / "file"},
            *({"url": url, "expected": expected} | wrong for wrong in ({"wait": -1}, {"wait": float("nan")})),
            *({"url": url, "expected": expected} | wrong for wrong in ({"device": "cpu"}, {"kv_cache_dtype": "x"})),
            *({"url": wrong, "expected": expected} for wrong in (address, f"http://me:{KEY}@{address}", "http://[")),
        ):
            with pytest.raises(UsageError) as caught:
                ckptfix.probe(**options)
            assert KEY not in str(caught.value)
        assert server.requests == []
    assert support.files_of(folder) == before
