"""`trial --search`, and the trial in `serve`."""

import re
import shlex
from pathlib import Path

import pytest

import ckptfix
from ckptfix.trials.recording import EngineFailure
from tests.pretending import Engine
from tests.support import EXAMPLE, GPTQ, REFERENCE, ROOT, codes, config_of, run_cli

SECONDS = {"auto": 1, "triton": 2, "marlin": 4, "cutlass": 3}
REFUSED = EngineFailure("refused", "ValueError: no kernel takes these sizes", ("moe",))


def too_large(engine):
    for layer in engine.layers:
        layer.mlp.experts.down_proj.mul_(1.2)


def too_small_attention(engine):
    engine.layers[0].self_attn.o_proj.weight.mul_(0.8)


@pytest.fixture
def backends(engines):
    """Sets what each MoE backend does. Any other is right."""

    def timed(recording, flags):
        for module in recording.modules.values():
            module.seconds = SECONDS[flags.get("--moe-backend", "auto")]

    def install(**behaviours):
        engines.behaviour = lambda flags, job: behaviours.get(flags.get("--moe-backend", "auto"))
        engines.edit = timed

    return install


@pytest.fixture
def engine(tmp_path, monkeypatch):
    return Engine(tmp_path, monkeypatch)


def outcomes(report):
    return {" ".join(kernel.flags[-1:]) or kernel.target: kernel.outcome for kernel in report.kernels}


def test_it_ends_with_the_command_of_the_fastest_that_is_right(backends, tmp_path):
    backends(auto=too_large, triton=EngineFailure("hung", "It did nothing"))
    page = tmp_path / "trial.html"
    report = ckptfix.trial(REFERENCE, layers=1, search=True, report=page, engine_flags="--api-key secret")
    assert outcomes(report) == {None: "wrong", "triton": "crashed", "marlin": "right", "cutlass": "right"}
    assert not report.ok and shlex.join(report.serve).endswith("--moe-backend cutlass")
    assert "--moe-backend cutlass" in page.read_text() and "secret" not in page.read_text() + str(report.to_dict())
    assert {path.suffix for path in Path(report.log).parents[1].rglob("*") if not path.is_dir()} == {".log"}


def test_each_json_field_in_the_docs_is_printed(backends):
    backends(auto=too_large, triton=REFUSED, cutlass=REFUSED)
    printed = ckptfix.trial(REFERENCE, layers=1, search=True).to_dict()
    table = (ROOT / "docs" / "commands.md").read_text().split("\n## JSON of a trial\n")[1].split("\n## ")[0]
    fields = {*printed, *printed["modules"][0], *printed["chosen"], "trial"}
    assert len(fields) > len(documented := set(re.findall(r"`(\w+)`", table))) > 20 and documented <= fields


def test_the_terminal_shows_both_tables_under_the_command(backends):
    backends(auto=too_large, triton=REFUSED, cutlass=REFUSED)
    done = run_cli("trial", REFERENCE, "--layers", "1", "--search")
    assert done.returncode == 1 and done.stdout.splitlines()[1].endswith("--moe-backend marlin")
    assert all(words in done.stdout for words in ("0.self_attn", "your flags", "refused", "kernel-wrong"))


def test_without_a_search_the_remedy_is_one_and_a_pass_leaves_nothing(backends, tmp_path):
    assert ckptfix.trial(REFERENCE, layers=1, search=True).ok and not any((tmp_path / "temporary").iterdir())
    backends(auto=too_large)
    (item,) = ckptfix.trial(REFERENCE, layers=1, engine_flags="--port 1").findings
    assert item.command == ["ckptfix", "trial", str(REFERENCE), "--search", "--", "--port", "1"]


def test_two_wrong_kinds_of_module_each_get_a_backend(engines):
    def behaviour(flags, job):
        faults = [too_small_attention] * (flags.get("--attention-backend") != "b")
        faults += [too_large] * (flags.get("--moe-backend") != "marlin")
        return lambda engine: [fault(engine) for fault in faults]

    engines.behaviour = behaviour
    assert ckptfix.trial(REFERENCE, layers=1, search=True).chosen.flags == [
        "--attention-backend",
        "b",
        "--moe-backend",
        "marlin",
    ]


def test_where_no_backend_can_help_it_tries_the_other_targets(engines):
    def behaviour(flags, job):
        is_converted = config_of(Path(job["model"]))["quantization_config"]["quant_method"] == "humming"
        return None if is_converted else EngineFailure("refused", "KeyError: 'w2_bias'", ())

    engines.behaviour = behaviour
    report = ckptfix.trial(EXAMPLE, layers=1, search=True)
    assert outcomes(report) == {None: "refused", "nvfp4": "refused", "marlin": "refused", "humming": "right"}
    (item,) = report.findings
    assert "KeyError: 'w2_bias'" in item.message and item.where == (report.log,) and not report.serve
    assert item.command == ["ckptfix", "convert", str(EXAMPLE), "DST", "--to", "humming"]


def test_serve_takes_what_the_search_found_and_keeps_it_until_something_changes(backends, engines, engine, copy):
    backends(auto=too_large, triton=REFUSED, cutlass=REFUSED)
    source = copy(REFERENCE)
    first = engine.serve_unchecked(
        source, strict=True, ignore="side-file-missing", engine_flags="--port 1 --api-key one"
    )
    assert first.ok and "backend-changed" in codes(first, "info") and not first.trial.cached
    assert "--moe-backend marlin" in " ".join(engine.notes()["arguments"]) and "marlin" in first.serve
    assert not any(b"one" in path.read_bytes().split(b'"') for path in engine.cache.rglob("*.trial"))

    starts = len(engines.jobs)
    again = engine.serve_unchecked(copy(REFERENCE, "replica"), engine_flags="--port 2 --api-key two")
    assert again.trial.cached and "marlin" in again.serve and len(engines.jobs) == starts

    backends()
    for change in (
        lambda: engines.installation.packages.update(triton="9"),
        lambda: engines.installation.gpus.append("H100, 595"),
        lambda: engines.installation.variables.update(VLLM_USE_X="1"),
    ):
        change()
        tried = engine.serve_unchecked(source)
        assert not tried.trial.cached and "marlin" not in tried.serve
    assert not engine.serve_unchecked(source, engine_flags="--block-size 32").trial.cached


@pytest.mark.parametrize("named", [{"moe_backend": "triton"}, {"engine_flags": "--moe-backend triton"}])
def test_a_backend_that_the_user_named_is_refused_and_never_replaced(named, backends, engines, engine):
    backends(triton=too_large)
    for _ in range(2):
        report = engine.serve_unchecked(REFERENCE, **named)
        assert codes(report) == {"kernel-wrong"} and "Leave out --moe-backend" in report.findings[0].fix
    assert not engine.notes_file.exists() and len(engines.jobs) == 1


def test_the_trial_outranks_a_rule_that_predicts_a_fault(backends, engine):
    triton = {"vllm": "0.34.0", "engine_flags": "--moe-backend triton"}
    assert not engine.serve_unchecked(GPTQ, trial=False, **triton).ok and not engine.notes_file.exists()
    report = engine.serve_unchecked(GPTQ, **triton)
    assert report.ok and "rule-overruled" in codes(report, "info") and "triton" in engine.notes()["arguments"]


@pytest.mark.parametrize("failure", [EngineFailure("unusable", "ImportError: libcuda"), None])
def test_a_trial_that_cannot_run_is_no_pass_and_overrules_nothing(failure, engines, engine):
    engines.behaviour = lambda flags, job: failure
    flags = [] if failure else ["--nnodes", "2"]
    assert codes(ckptfix.trial(REFERENCE, engine_flags=flags)) == {"trial-incomplete"}
    report = engine.serve_unchecked(REFERENCE, engine_flags=flags)
    assert report.ok and "check-not-run" in codes(report, "warning") and not report.trial.ok
    assert codes(engine.serve_unchecked(REFERENCE, trial=True, engine_flags=flags)) == {"trial-incomplete"}
    assert not engine.serve_unchecked(GPTQ, vllm="0.34.0", engine_flags=[*flags, "--moe-backend", "triton"]).ok


def test_a_crash_with_no_way_round_stops_the_start_and_is_not_kept(engines, engine):
    engines.break_with(EngineFailure("refused", "torch.OutOfMemoryError: CUDA out of memory"))
    assert codes(engine.serve_unchecked(REFERENCE)) == {"engine-refused"} and len(engines.jobs) == 1
    engines.break_with(None)
    assert engine.serve_unchecked(REFERENCE).trial.ok


def test_with_no_engine_installed_it_says_so():
    done = run_cli("trial", REFERENCE)
    assert done.returncode == 3 and "engine-missing" in done.stderr
