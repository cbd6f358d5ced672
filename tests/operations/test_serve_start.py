"""What `serve` does side by side at a first start, and leaves out at a restart, changes no outcome."""

from contextlib import contextmanager
from dataclasses import replace
from threading import Event

import pytest

import ckptfix
from ckptfix.engines import evidence, installed
from ckptfix.engines.registry import ENGINES
from ckptfix.operations import serve, serve_source, token_jobs, verify
from tests.support import EXAMPLE, NEMOTRON, codes, editing_tensors

KEY = "sk-not-for-the-cache"


class Parser:
    """Reads the flags as ckptfix does, but for the values in `otherwise`."""

    def __init__(self):
        self.questions, self.otherwise, self.refusal = 0, {}, None
        self.may_answer = Event()
        self.may_answer.set()

    def __call__(self, engine, release, words, filed):
        self.questions += 1
        assert self.may_answer.wait(60)
        answer = {"flags": evidence.read("vllm-flags")}
        if self.refusal:
            return answer | {"error": self.refusal}
        read = ENGINES[engine].command_line.read(words)
        return answer | {"values": {flag.name: flag.value for flag in read} | self.otherwise}


@pytest.fixture
def parser(monkeypatch):
    monkeypatch.setattr(installed, "ask_parser", Parser())
    return installed.ask_parser


def conversions(engine):
    return list(engine.cache.glob("[!.]*"))


def test_the_conversion_does_not_wait_for_the_engines_parser(engine, parser, monkeypatch):
    convert = serve_source.convert_or_refuse

    def convert_and_let_it_answer(*arguments):
        report = convert(*arguments)
        parser.may_answer.set()
        return report

    parser.may_answer.clear()
    monkeypatch.setattr(serve_source, "convert_or_refuse", convert_and_let_it_answer)
    assert engine.serve_unchecked(EXAMPLE, engine_flags="--port 9000").converted and parser.questions == 1


def test_the_parser_has_the_last_word_on_a_first_start_and_on_a_restart(engine, parser):
    parser.otherwise = {"--max-model-len": "2000"}
    first, again = (engine.serve_unchecked(EXAMPLE, engine_flags="--max-model-len 1000") for _ in range(2))
    assert first.memory.context_length == again.memory.context_length == 2000 and parser.questions == 1
    assert (first.converted, again.converted, len(conversions(engine))) == (True, False, 1)


@pytest.mark.parametrize(("flags", "kept"), [("--enforce-eagre", 0), ("--uvicorn-log-level loud", 1)])
def test_what_the_parser_refuses_never_starts_and_an_unknown_flag_converts_nothing(flags, kept, engine, parser):
    parser.refusal = "no such thing"
    for _ in range(2):
        with pytest.raises(ckptfix.CkptfixError, match="no such thing"):
            engine.serve_unchecked(EXAMPLE, engine_flags=flags)
    assert len(conversions(engine)) == kept and not engine.notes_file.exists()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_restart_has_its_own_key_and_the_cache_has_none(in_a_file, engine, parser, tmp_path):
    for key in (KEY, f"{KEY}-rotated"):
        (tmp_path / "engine.yaml").write_text(f"api-key: {key}\n")
        flags = ["--config", tmp_path / "engine.yaml"] if in_a_file else ["--api-key", key]
        report = engine.serve_unchecked(NEMOTRON, engine_flags=flags)
        assert {flag.value for flag in report.deployment.engine_flags if flag.name == "--api-key"} == {key}
    assert parser.questions == 1
    assert not any(KEY.encode() in path.read_bytes() for path in engine.cache.rglob("*") if path.is_file())


def test_an_edited_config_file_or_another_installation_is_parsed_anew(engine, parser, tmp_path):
    for length in (1000, 2000):
        (tmp_path / "engine.yaml").write_text(f"max-model-len: {length}\n")
        report = engine.serve_unchecked(NEMOTRON, engine_flags=["--config", tmp_path / "engine.yaml"])
        assert report.memory.context_length == length
    (tmp_path / "vllm").touch()
    engine.serve_unchecked(NEMOTRON, engine_flags=["--config", tmp_path / "engine.yaml"])
    assert parser.questions == 3


@pytest.fixture
def scans(monkeypatch):
    """Lists each check of the files that read their values."""
    done, check_files = [], verify.check_files

    def counting(reading, *arguments):
        done.extend([reading] * reading.model.has_data)
        return check_files(reading, *arguments)

    monkeypatch.setattr(verify, "check_files", counting)
    return done


def test_a_restart_reads_no_weights_until_one_changes(engine, copy, scans):
    source = copy(NEMOTRON)
    first, again = (engine.serve_unchecked(source, reference=NEMOTRON) for _ in range(2))
    assert first == again and first.comparison and first.target is None and len(scans) == 1
    with editing_tensors(source) as tensors:
        tensors["backbone.layers.1.mixer.experts.0.up_proj.weight_scale"][0, 0] = float("nan")
    first, again = (engine.serve_unchecked(source) for _ in range(2))
    assert not first.ok and first == again and len(scans) == 2


def test_what_was_ignored_at_one_start_stops_the_next(engine, copy):
    source = copy(NEMOTRON)
    with editing_tensors(source) as tensors:
        tensors["backbone.layers.1.mixer.experts.0.up_proj.weight_scale"][0, 0] = float("nan")
    faults = codes(engine.serve_unchecked(source))
    assert engine.serve_unchecked(source, ignore=faults).ok and codes(engine.serve_unchecked(source)) == faults


def test_a_command_that_depends_on_the_values_is_the_same_at_a_restart(engine, monkeypatch):
    def with_a_variable(request, context):
        report, checked = verify.check_without_tokens(request, context)
        fleet = tuple(replace(launch, serve_env={} if request.quick else {"SEEN": "1"}) for launch in report.fleet)
        return replace(report, fleet=fleet), checked

    monkeypatch.setattr(serve_source, "check_without_tokens", with_a_variable)
    assert [engine.serve_unchecked(NEMOTRON).serve_env for _ in range(2)] == [{"SEEN": "1"}] * 2


@pytest.fixture
def events(monkeypatch):
    """Lists the trial, and what happens to the tokens' child."""
    happened, check_kernels = [], serve.check_kernels

    @contextmanager
    def in_child(job, context):
        happened.append("tokens started")
        yield lambda: happened.append("tokens read") or job(context)
        happened.append("tokens stopped")

    def trial(*arguments):
        happened.append("trial")
        return check_kernels(*arguments)

    monkeypatch.setattr(token_jobs, "started_in_child", in_child)
    monkeypatch.setattr(serve, "check_kernels", trial)
    return happened


@pytest.mark.parametrize(
    ("deployment", "start"),
    [
        ({"gpu": "h100"}, ["tokens started", "trial"]),
        ({"gpu": "h100", "engine_flags": "--gpu-memory-utilization 0.15"}, ["trial", "tokens started"]),
        ({"gpu": "sm90"}, ["trial", "tokens started"]),
    ],
)
def test_the_tokens_run_beside_the_trial_only_where_the_gpu_is_known_to_have_room(deployment, start, engine, events):
    assert engine.serve(EXAMPLE, probe=False, **deployment).forward
    assert events == [*start, "tokens read", "tokens stopped"]


def test_a_failed_trial_does_not_wait_for_the_tokens(engine, events):
    assert codes(engine.serve(EXAMPLE, probe=False, trial=True, gpu="h100")) == {"trial-incomplete"}
    assert events == ["tokens started", "trial", "tokens stopped"]
