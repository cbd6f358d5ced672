"""Which engine a run is for: by its option, its variable, the user's command, the manifest, or what is installed."""

import pytest

import ckptfix
from ckptfix.engines import fleet, resolution
from ckptfix.engines.deployment import known_releases, spell_release
from ckptfix.findings import UsageError
from tests.engines.sglang.sources import SPELLINGS
from tests.support import EXAMPLE, NEMOTRON, REFERENCE, codes


@pytest.fixture
def install(monkeypatch):
    def having(**versions):
        for module in (resolution, fleet):
            monkeypatch.setattr(module, "installed_version", versions.get)

    having()
    return having


def engine_of(checkpoint=REFERENCE, **options):
    deployment = ckptfix.verify(checkpoint, quick=True, **options).to_dict()["deployment"]
    return {name: deployment[name] for name in ("vllm", "sglang") if deployment[name]}


@pytest.mark.parametrize(
    ("installed", "variables", "options", "wanted"),
    [
        ({}, {}, {}, {"vllm": f"{spell_release(known_releases('vllm')[-1])}.0"}),
        ({"sglang": "1.0.0"}, {}, {}, {"sglang": "1.0.0"}),
        ({"sglang": "1.0.0", "vllm": "0.34.0"}, {}, {}, {"vllm": "0.34.0"}),
        ({"vllm": "0.34.0"}, {"CKPTFIX_SGLANG": "1.0"}, {}, {"sglang": "1.0.0"}),
        ({}, {"CKPTFIX_VLLM": "0.34"}, {"sglang": "v1.0.1"}, {"sglang": "1.0.1"}),
        ({}, {"CKPTFIX_SGLANG": "1.0"}, {"vllm": "0.34.0"}, {"vllm": "0.34.0"}),
        ({"sglang": "1.0.0"}, {}, {"vllm": "none"}, {}),
        ({}, {}, {"sglang": "none"}, {}),
        ({}, {}, {"vllm": "none", "sglang": "1.0.1"}, {"sglang": "1.0.1"}),
        ({"vllm": "0.34.0"}, {}, {"engine_flags": "sglang serve any --port 1"}, {"sglang": "1.0.1"}),
        ({}, {}, {"engine_flags": "/bin/python3 -m sglang.launch_server --model any"}, {"sglang": "1.0.1"}),
    ],
)
def test_the_engine_that_is_chosen(install, monkeypatch, installed, variables, options, wanted):
    install(**installed)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert engine_of(**options) == wanted


@pytest.mark.parametrize(
    "options",
    [{"vllm": "0.34", "sglang": "1.0"}, {"vllm": "0.34", "engine_flags": "sglang serve any"}, {"sglang": "x"}],
)
def test_two_engines_or_no_release_are_wrong_usage(options):
    with pytest.raises(UsageError, match="sglang"):
        engine_of(**options)


@pytest.mark.parametrize("version", ["0.5.17", "1.1.0", "nightly", "0.0.0.dev1"])
def test_another_release_is_judged_as_the_nearest_with_a_warning(version):
    report = ckptfix.verify(EXAMPLE, quick=True, sglang=version)
    assert "sglang-unknown" in codes(report, "warning") and "engine-cannot-load" in codes(report)


@pytest.mark.parametrize("flags", SPELLINGS)
def test_sglangs_flags_set_the_deployment_and_come_back_as_typed(flags):
    report = ckptfix.verify(NEMOTRON, quick=True, sglang="1.0.1", engine_flags=flags)
    deployment = report.deployment
    assert (deployment.tp, deployment.ep, deployment.moe_backend) == (2, True, "marlin")
    assert report.memory.context_length == 2048 and report.serve[3:] == flags.split()


def test_a_remedy_names_the_engine_that_only_the_command_did(install):
    command = ckptfix.verify(EXAMPLE, quick=True, engine_flags="sglang serve any --port 1").remedy.command
    assert command[4:] == ["--sglang", "1.0.1", "--", "--port", "1"]


def test_an_output_remembers_its_engine(install, out):
    assert ckptfix.convert(NEMOTRON, out, sglang="1.0.1", moe_backend="marlin").ok
    install(vllm="0.34.0")
    assert (
        engine_of(out) == {"sglang": "1.0.1"}
        and ckptfix.convert(NEMOTRON, out, sglang="1.0.1", moe_backend="marlin").current
    )
    assert ckptfix.verify(out, quick=True, vllm="0.34.0").deployment.moe_backend is None
    (stale,) = ckptfix.convert(NEMOTRON, out).findings
    assert "another engine (SGLang)" in stale.message


def test_an_output_for_vllm_is_warned_of_where_only_sglang_is_installed(install, out):
    assert ckptfix.convert(EXAMPLE, out, vllm="0.34.0").ok
    install(sglang="1.0.1")
    (differs,) = (item for item in ckptfix.verify(out, quick=True).findings if item.code == "deployment-differs")
    assert differs.command[3:] == ["--sglang", "1.0.1"]


def test_an_engine_that_convert_only_assumed_gives_way_to_the_installed_one(install, out):
    assert ckptfix.convert(EXAMPLE, out).ok
    install(sglang="1.0.1")
    assert engine_of(out) == {"sglang": "1.0.1"}


@pytest.mark.parametrize(
    "version", ["0.30", "v0.30.0", "0.30.x", "0.30.0.cu129", "0.30.0-cu129", "0.30.1rc1", "0.30.0+cpu"]
)
def test_a_version_is_read_as_images_and_builds_spell_it(version):
    assert resolution.resolve_deployment({"vllm": version}).release == 30
