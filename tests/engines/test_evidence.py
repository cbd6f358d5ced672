"""A GPU serves only where evidence says so, and says which. Anything else is not judged, and is no error."""

import json

import pytest

import ckptfix
from ckptfix.engines import evidence
from ckptfix.engines.deployment import NEWEST_VERSIONS, known_releases
from ckptfix.engines.evidence import AUTO, ON_ONE_GPU, Cell, Table
from ckptfix.engines.registry import ENGINES
from tests.engines.rule_checkpoints import edited, in_groups_of, maker, rewritten, weight_only_fp8
from tests.evidence import page, rows, survey
from tests.support import EXAMPLE, ROOT, codes, run_cli


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return maker(tmp_path_factory.mktemp("evidence"))


def verify(checkpoint, **options):
    return ckptfix.verify(checkpoint, quick=True, **{"vllm": "0.36.0", "gpu": "h100"} | options)


def verdicts(report):
    return [(launch["ok"], launch["basis"]) for launch in report.to_dict()["fleet"]]


def test_each_gpu_says_what_its_verdict_rests_on(made):
    fleet = verify(made("plugin"), vllm="0.35.0", gpu="h100,a100,sm130")
    assert (fleet.ok, verdicts(fleet)) == (True, [(True, "measured"), (True, "source"), (None, None)])
    assert verdicts(verify(made("plugin"), tp=2, ep=True)) == [(True, "source")]
    assert verdicts(verify(made("export"), vllm="0.35.0", gpu="h100,a100")) == [(False, "measured"), (False, "source")]
    assert verdicts(verify(made("nemotron"), vllm="0.27.0", gpu="b200")) == [(False, "reported")]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"vllm": "0.99.0"}, "vllm-unknown"),
        ({"vllm": "0.24.0"}, "vllm-unknown"),
        ({"vllm": None, "sglang": "0.5.17"}, "sglang-unknown"),
        ({"gpu": "sm130"}, "gpu-unknown"),
        ({"gpu": "mi300x"}, "gpu-unknown"),
        ({"moe_backend": "deep_gemm"}, "backend-unknown"),
        ({"engine_flags": "--linear-backend cutlass"}, "engine-not-judged"),
        ({"engine_flags": "--kv-cache-dtype nvfp4"}, "engine-not-judged"),
        ({"engine_flags": "--mamba-ssm-cache-dtype int8"}, "engine-not-judged"),
        ({"engine_flags": "--model-impl transformers"}, "engine-not-judged"),
        ({"engine_flags": "-q humming"}, "engine-not-judged"),
    ],
    ids=str,
)
def test_what_no_evidence_covers_is_not_judged_and_is_still_converted(options, code, made, out):
    report = verify(made("nemotron"), **options)
    (item,) = (item for item in report.findings if item.code == code)
    assert (report.ok, verdicts(report)) == (True, [(None, None)]) and "ckptfix trial" in item.fix
    converted = ckptfix.convert(made("nemotron"), out, **{"gpu": "h100"} | options)
    assert (converted.ok, converted.target, verdicts(converted)) == (True, "modelopt", [(None, None)])


def test_a_layout_that_no_engine_was_given_is_named_and_auto_takes_one_with_evidence(made, tmp_path, out):
    in_8s = rewritten("nemotron-gptq", change=in_groups_of(8))(made, tmp_path / "in-8s")
    done = run_cli("verify", in_8s, "--quick", "--gpu", "h100")
    assert done.returncode == 0 and "NOT JUDGED on h100: run ckptfix trial" in done.stdout
    assert "experts int4 g8" in " ".join(done.stdout.split())

    def with_dynamic_inputs(tensors, config):
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}

    unusual = edited("nemotron-fp8", with_dynamic_inputs)(made, tmp_path / "dynamic")
    (unusual / "hf_quant_config.json").unlink()
    assert verdicts(verify(unusual)) == [(None, None)]
    assert ckptfix.convert(unusual, out, gpu="h100").target == "same"


def test_a_known_refusal_stands_on_a_later_release_and_names_the_release_that_ends_it(made):
    assert verdicts(verify(made("export"), vllm="0.99.0")) == [(False, "source")]
    refusals = [item for item in verify(made("int4"), vllm="0.27.0").findings if item.severity == "error"]
    assert refusals and all("Upgrade to vLLM 0.31" in item.fix for item in refusals)


def test_from_0_36_the_kernel_that_drops_the_biases_is_refused_and_no_longer_silent(made):
    assert codes(verify(made("int4"), moe_backend="triton", vllm="0.35.0")) == {"kernel-drops-bias"}
    assert codes(verify(made("int4"), moe_backend="triton")) == {"engine-cannot-load"}


def test_a_kernel_is_disabled_by_the_name_that_its_release_has_for_it(made, tmp_path):
    weight_only = rewritten("nemotron-8-heads", change=weight_only_fp8)(made, tmp_path / "fp8")
    for vllm, name in (("0.35.0", "HummingFP8ScaledMMLinearKernel"), ("0.36.0", "HummingFp8LinearKernel")):
        assert verify(weight_only, vllm=vllm, tp=2).remedy.env == {"VLLM_DISABLED_KERNELS": name}


def test_a_rule_that_is_gone_is_explained_and_ignoring_it_stops_nothing(made, out):
    gone = "vllm-experts-listed-singly"
    for report in (verify(made("plugin"), ignore=gone, strict=False), ckptfix.convert(EXAMPLE, out, ignore=gone)):
        assert report.ok and [item.where for item in report.findings if item.code == "rule-retired"] == [(gone,)]
    done = run_cli("explain", gone)
    assert done.returncode == 2 and "table of evidence" in " ".join(done.stderr.split())
    with pytest.raises(ckptfix.CkptfixError, match="not a finding code"):
        verify(made("plugin"), ignore="keys-skiped")


@pytest.mark.parametrize("name", [*ENGINES, *(f"{engine}-trials" for engine in ENGINES)])
def test_a_file_of_the_table_is_as_its_command_writes_it(name, tmp_path, monkeypatch):
    releases = known_releases(name.removesuffix("-trials"))
    cells = rows.read_cells(name, releases)
    monkeypatch.setattr(rows, "FOLDER", tmp_path)
    rows.write_cells(name, cells, releases)
    assert (tmp_path / f"{name}.json").read_text() == (evidence.FOLDER / f"{name}.json").read_text()


def test_a_release_that_changes_nothing_only_lengthens_the_rows(tmp_path, monkeypatch):
    releases = known_releases("vllm")
    cells = rows.read_cells("vllm", releases)
    newest, following = releases[-1], releases[-1] + 1
    monkeypatch.setattr(rows, "FOLDER", tmp_path)
    rows.write_cells("vllm", cells | {following: cells[newest]}, [*releases, following])
    written = (tmp_path / "vllm.json").read_text().replace(f",{following}],[", f",{newest}],[")
    assert json.loads(written) == evidence.read("vllm")
    assert list(rows.changes(cells[newest], cells[newest], newest)) == []
    changed = "\n".join(rows.changes(cells[35], cells[36], 35))
    assert "HummingFp8LinearKernel; in 0.35: HummingFP8ScaledMMLinearKernel" in changed


def test_a_failure_is_blamed_on_the_layout_that_loads_nowhere_else(monkeypatch, capsys, tmp_path):
    layouts = {"a": ["m: linear x", "m"], "b": ["m: experts y", "m: linear x", "m"], "c": ["m: linear x", "m"]}
    monkeypatch.setattr(survey, "layouts_in", lambda sample: ("family", layouts[sample.name]))
    fine, stops = {("single", "auto"): {"kernel": None}}, {("single", "auto"): {"stops": "KeyError"}}

    def outcomes(**answers):
        cells = survey.by_layout({tmp_path / name: answer for name, answer in answers.items()}, 90)
        return {key[1]: outcome for key, outcome in cells.items()}

    assert outcomes(a=fine, b=stops) == {"m": {}, "m: linear x": {}, "m: experts y": {"stops": "KeyError"}}
    assert outcomes(a=stops, b=stops) == {"m: linear x": {"stops": "KeyError"}}
    assert outcomes(a=fine, c=stops) == {"m": {}} and "In doubt" in capsys.readouterr().out


def test_the_page_and_the_image_follow_the_table():
    assert page.PAGE.read_text() == page.page(), "run: make docs"
    assert f"ARG VLLM_VERSION={NEWEST_VERSIONS['vllm']}\n" in (ROOT / "Dockerfile").read_text()


def test_the_plugins_experts_run_on_marlin_and_a_dense_layer_beside_them_does_not():
    for release in known_releases("vllm"):
        cell = Cell(release, 90, ON_ONE_GPU, AUTO)
        kernels = [
            Table("vllm", "gpt_oss").outcome(f"ckptfix nvfp4: experts {scheme}", cell).kernel
            for scheme in ("nvfp4 g16 with static nvfp4 inputs", "nvfp4 g16", "dense")
        ]
        assert kernels == ["marlin", "marlin", "triton"]
