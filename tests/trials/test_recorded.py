"""A trial of what vLLM 0.36's own kernels gave on an H200."""

from dataclasses import replace

import pytest

import ckptfix
from ckptfix.trials.inputs import key_of, make_inputs
from ckptfix.trials.recording import EngineFailure
from tests.manual import assert_shows, commands_on
from tests.support import NEMOTRON, ROOT, TRAINED_EXAMPLE, run_cli
from tests.trials.recordings import inputs_of, modules_of
from tests.trials.stand_in import BACKENDS

CONTEXT = ["--max-model-len", "72"]
FP4 = [*CONTEXT, "--moe-backend", "emulation", "--kv-cache-dtype", "fp8"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "nvfp4"
    assert ckptfix.convert(TRAINED_EXAMPLE, folder, to="nvfp4").ok
    return folder


@pytest.fixture
def replay(engines, monkeypatch):
    """Gives the trial the inputs of a recorded run, and that run's outputs."""

    def install(name):
        def recorded_inputs(*arguments):
            made, rows = make_inputs(*arguments), inputs_of(name)
            return replace(made, rows={module: rows[key_of(module)] for module in made.rows})

        monkeypatch.setattr("ckptfix.trials.inputs.make_inputs", recorded_inputs)
        engines.behaviour = lambda flags, job: modules_of(name)

    return install


def test_right_kernels_pass_with_room_to_spare(replay, served):
    replay("right")
    report = ckptfix.trial(served, layers=1, engine_flags=CONTEXT)
    assert report.ok and not report.findings and all(module.error < module.limit / 2 for module in report.modules)
    assert "Marlin" in report.modules[1].kernel and "TritonAttention" in report.modules[0].kernel


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("overflow", "It overflows"),
        ("no-down-bias", "leaves out the bias of down_proj"),
        ("exchanged", "gate and up exchanged"),
        ("expert", "tokens of expert 5 are wrong"),
    ],
)
def test_each_fault_is_diagnosed(name, words, replay, served):
    replay(name)
    report = ckptfix.trial(served, layers=1, engine_flags=CONTEXT)
    (item,) = report.findings
    assert item.where == ("model.layers.0.mlp",) and words in item.message
    assert report.to_dict()["modules"][1]["error"] > report.modules[1].limit


def test_the_readme_shows_what_the_recorded_fault_prints(replay, served, tmp_path):
    replay("overflow")
    ((line, shown),) = (pair for pair in commands_on(ROOT / "README.md") if pair[0].startswith("trial"))
    (tmp_path / "build").mkdir()
    (tmp_path / "build" / "demo").symlink_to(served)
    assert_shows(shown, run_cli(*line.split(), cwd=tmp_path).stdout)


def test_fp4_and_fp8_activations_and_an_fp8_cache_pass_as_what_they_are(replay):
    replay("fp4")
    report = ckptfix.trial(NEMOTRON, engine_flags=FP4)
    assert report.ok and not report.findings
    arithmetic = {module.kind: module.arithmetic for module in report.modules}
    assert "fp4" in arithmetic["moe"] and "fp8 cache" in arithmetic["attention"] and arithmetic["head"] == "bf16"


@pytest.mark.parametrize(("layer", "factor"), [(0, 1.02), (1, 1.05)], ids=["fp8", "fp4"])
def test_a_factor_smaller_than_a_roundings_limit_is_found_through_its_noise(layer, factor, replay, engines):
    replay("fp4")
    modules = modules_of("fp4")
    for by_rank in modules[f"{layer}.mixer"].outputs.values():
        by_rank[0] = by_rank[0].float() * factor
    engines.behaviour = lambda flags, job: modules
    (item,) = ckptfix.trial(NEMOTRON, engine_flags=FP4).findings
    assert item.where == (f"backbone.layers.{layer}.mixer",) and f"output is {factor} times" in item.message


def test_the_search_finds_the_right_run_and_takes_emulation_last(replay, engines, served, monkeypatch):
    monkeypatch.setitem(BACKENDS, "moe", {"--moe-backend": ["cutlass", "triton", "emulation", "marlin"]})
    replay("right")

    def behaviour(flags, job):
        backend = flags.get("--moe-backend")
        if backend == "cutlass":
            return EngineFailure("refused", "ValueError: moe_backend='cutlass' is not supported")
        modules = modules_of({None: "no-down-bias", "triton": "exchanged"}.get(backend, "right"))
        modules["0.mlp"].seconds /= 2 if backend == "emulation" else 1
        return modules

    engines.behaviour = behaviour
    report = ckptfix.trial(served, layers=1, search=True, engine_flags=CONTEXT)
    assert [kernel.outcome for kernel in report.kernels] == ["wrong", "refused", "wrong", "right", "right"]
    assert report.serve[-2:] == ["--moe-backend", "marlin"]
