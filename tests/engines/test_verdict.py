"""The verdict against what was measured on a GPU, what was reported, and what vLLM's source says. Needs no vLLM."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

import ckptfix
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.gpus import GENERATIONS
from ckptfix.engines.prediction import judge, working_tp_degrees
from ckptfix.engines.registry import ENGINES
from ckptfix.mappers.dialects import compressed_tensors, plugin_nvfp4
from ckptfix.mappers.reading import read_model
from ckptfix.storage.checkpoint import open_checkpoint
from ckptfix.storage.locating import locate
from ckptfix.storage.plan import headers_of
from ckptfix.transforms.recoding import regrouped
from tests.engines.sources import make_source

SOURCES = {
    "nvfp4": ("gpt-oss", "nvfp4", {}),
    "gptq": ("gpt-oss", "gptq", {}),
    "gptq-asymmetric": ("gpt-oss", "asymmetric", {}),
    "gptq-256": ("gpt-oss", "gptq", {"hidden_size": 256}),
    "mxfp4": ("gpt-oss", "mxfp4", {}),
    "bf16": ("gpt-oss", "bf16", {}),
    "nemotron": ("nemotron", "nvfp4", {}),
    "nemotron-gptq": ("nemotron", "gptq", {}),
    "nemotron-asymmetric": ("nemotron", "asymmetric", {"mamba_num_heads": 32}),
    "nano-width": ("nemotron", "nvfp4", {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 256}),
}
OUTPUTS = {
    "plugin": ("nvfp4", {"to": "nvfp4"}),
    "humming": ("nvfp4", {"to": "humming"}),
    "int4": ("gptq", {"to": "int4"}),
    "int4-asymmetric": ("gptq-asymmetric", {"to": "int4"}),
    "int8": ("nvfp4", {"to": "int8"}),
    "mxfp4-256": ("mxfp4", {"pad_hidden": 256}),
    "nemotron-512": ("nemotron", {"pad_hidden": 512}),
    "nemotron-int4": ("nemotron-gptq", {"to": "int4"}),
}


def read(folder):
    return read_model(open_checkpoint(locate(folder))).model


def as_compressed_tensors(model):
    """With none of the padding or regrouping that convert would add."""
    return read_model(headers_of(compressed_tensors.write(model))).model


def edited(source, folder, rename=str, **config):
    shutil.copytree(source, folder)
    (folder / "model.safetensors.index.json").unlink()
    for shard in folder.glob("*.safetensors"):
        save_file({rename(name): tensor.clone() for name, tensor in load_file(shard).items()}, shard)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def engine_spelling(name):
    name = name.replace("gate_up_proj", "w13").replace("down_proj", "w2")
    return f"{name}_weight" if name.endswith(("w13", "w2")) else name


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("verdict")
    made = {name: make_source(family, scheme, root / name, **more) for name, (family, scheme, more) in SOURCES.items()}
    for name, (source, options) in OUTPUTS.items():
        assert ckptfix.convert(made[source], root / name, vllm="0.34.0", gpu="h200", **options).ok
        made[name] = root / name
    onecomp = {"quant_method": "mixed_gptq", "bits": 4, "group_size": 64, "sym": True}
    made["onecomp"] = edited(made["gptq"], root / "onecomp", quantization_config=onecomp)
    made["renamed"] = edited(made["nvfp4"], root / "renamed", engine_spelling)
    return made


@pytest.fixture(scope="module")
def models(folders):
    models = {name: read(folder) for name, folder in folders.items()}
    in_32s = models["gptq-256"].mapped(lambda matrix: matrix if matrix.is_dense else regrouped(matrix, 32))
    return models | {
        "plugin-unpadded": read_model(headers_of(plugin_nvfp4.write(models["nvfp4"], "interleaved", 1))).model,
        "int4-unpadded": as_compressed_tensors(models["gptq"]),
        "int4-g32": as_compressed_tensors(in_32s),
        "nemotron-int4-asymmetric": as_compressed_tensors(models["nemotron-asymmetric"]),
    }


def on(release, sm=90, **settings):
    return Deployment(f"0.{release}.0", f"sm{sm}", **settings)


def errors(verdict):
    return {item.code: item for item in verdict.findings if item.severity == "error"}


# Each row ran on an H200. A backend is named where the kernel that ran is not the default of a full install.
MEASURED_FAILURES = [
    ("nvfp4", (25, 34, 35), None, "keys-skipped"),
    ("renamed", (25, 34), None, "keys-skipped"),
    ("onecomp", (25, 34), None, "engine-cannot-load"),
    ("humming", (25,), None, "engine-cannot-load"),
    ("int4", (25,), None, "engine-cannot-load"),
    ("int4-unpadded", (34, 35), "triton", "kernel-drops-bias"),
]
MEASURED_SUCCESSES = [
    ("plugin", (25, 34), None, "marlin"),
    ("humming", (34, 35), None, "humming"),
    ("int4-unpadded", (34,), None, "humming"),
    ("int4", (34,), "marlin", "marlin"),
    ("int4", (34, 35), None, "humming"),
    ("int4-g32", (34,), "marlin", "marlin"),
    ("int4-asymmetric", (34,), None, "marlin"),
    ("int8", (34,), "marlin", "marlin"),
    ("mxfp4", (25, 34, 35), None, "triton"),
    ("nemotron", (25,), None, "marlin"),
    ("nemotron", (34,), "marlin", "marlin"),
    ("nemotron", (35,), None, "humming"),
    ("nemotron-512", (34,), "marlin", "marlin"),
]


@pytest.mark.parametrize(("name", "releases", "backend", "code"), MEASURED_FAILURES)
def test_what_failed_on_the_gpu_is_a_measured_error(models, name, releases, backend, code):
    for release in releases:
        findings = judge(models[name], on(release, moe_backend=backend)).findings
        assert (code, "error", "measured") in [(item.code, item.severity, item.evidence) for item in findings]


@pytest.mark.parametrize(("name", "releases", "backend", "kernel"), MEASURED_SUCCESSES)
def test_what_served_on_the_gpu_passes(models, name, releases, backend, kernel):
    for release in releases:
        verdict = judge(models[name], on(release, moe_backend=backend))
        assert (verdict.findings, verdict.kernel) == ((), kernel)


def test_marlin_is_not_left_to_pad_interleaved_rows(models):
    assert errors(judge(models["plugin-unpadded"], on(34))).keys() == {"kernel-size"}
    assert errors(judge(models["int4-g32"], on(34, 80, tp=2))).keys() == {"kernel-size"}


def test_skipped_keys_are_named_as_stored(models):
    found = errors(judge(models["nvfp4"], on(30)))
    assert "model.layers.0.mlp.experts.down_proj_bias" in found["keys-skipped"].where
    assert "model.layers.0.mlp.experts.gate_up_proj_weight_scale_2" in found["parameters-unfilled"].where
    assert found["keys-skipped"].evidence == "source"


@pytest.mark.parametrize("sm", [80, 86, 89, 100, 103, 120])
def test_unpadded_integers_lose_their_biases_off_hopper(models, sm):
    verdict = judge(models["int4-unpadded"], on(34, sm))
    assert (verdict.kernel, errors(verdict).keys()) == ("triton", {"kernel-drops-bias"})
    assert verdict.workaround.moe_backend == "humming"
    assert "engine-cannot-load" in errors(judge(models["int4-unpadded"], on(34, sm, moe_backend="marlin")))


@pytest.mark.parametrize("release", [26, 27])
def test_nemotron_on_blackwell_s_default_kernel(models, release):
    verdict = judge(models["nemotron"], on(release, 100))
    fault = errors(verdict)["engine-fault"]
    assert (verdict.kernel, fault.evidence) == ("flashinfer_trtllm", "reported")
    assert "--moe-backend flashinfer_cutlass" in fault.fix
    for elsewhere in (verdict.workaround, on(release, 90), on(release, 120)):
        assert not judge(models["nemotron"], elsewhere).findings
    assert not judge(models["nemotron-512"], on(release, 100)).findings


@pytest.mark.parametrize("vllm", ["0.27.1", "0.35.0"])
def test_convert_adds_the_workaround_and_records_it(folders, tmp_path, vllm):
    report = ckptfix.convert(folders["nemotron"], tmp_path / "out", vllm=vllm, gpu="b200")
    assert report.ok
    assert "--moe-backend flashinfer_cutlass" in " ".join(report.serve)
    assert "engine-fault" not in [item.code for item in ckptfix.verify(tmp_path / "out").findings]


def test_a_report_on_other_releases_is_a_warning(models):
    assert [(item.code, item.severity) for item in judge(models["nemotron"], on(35, 100)).findings] == [
        ("engine-fault", "warning")
    ]


def test_mxfp4_with_dp_and_ep_on_blackwell(models):
    reported = on(26, 100, dp=2, ep=True)
    verdict = judge(models["mxfp4"], reported)
    assert errors(verdict)["engine-fault"].evidence == "reported"
    assert errors(judge(models["mxfp4"], replace(reported, vllm="0.32.0")))["engine-fault"].evidence == "source"
    for change in ({"gpu": "sm90"}, {"ep": False}, {"dp": 1, "tp": 2}, {"vllm": "0.35.0"}):
        assert not judge(models["mxfp4"], replace(reported, **change)).findings
    assert not judge(models["mxfp4"], verdict.workaround).findings
    assert not judge(models["mxfp4-256"], reported).findings


def test_nano_splits_a_group_at_tp_8(models):
    assert "moe_intermediate_size" in errors(judge(models["nano-width"], on(34, tp=8)))["kernel-size"].where
    assert not judge(models["nano-width"], on(34, tp=8, ep=True)).findings
    assert working_tp_degrees(models["nano-width"], on(34)) == [1, 2, 4]


@pytest.mark.parametrize(
    ("name", "faulty", "code", "sound"),
    [
        ("bf16", on(34, tp=16), "parallel-impossible", on(34, tp=8)),
        ("bf16", on(34, dp=5, ep=True), "parallel-impossible", on(34, dp=5)),
        ("bf16", on(34, 75), "engine-cannot-load", on(34, 86)),
        ("humming", on(31), "engine-cannot-load", on(32)),
        ("humming", on(34, tp=8), "kernel-size", on(34, tp=4)),
        ("int4", on(30), "engine-cannot-load", on(31)),
        ("int4-asymmetric", on(34, dp=5), "engine-cannot-load", on(34, tp=2, ep=True)),
        ("plugin", on(34, no_plugin=True), "plugin-missing", on(34, 100)),
        ("plugin", on(24), "engine-cannot-load", on(25)),
        ("plugin", on(34, tp=2), "kernel-size", on(34, tp=2, ep=True)),
        ("nemotron", on(34, moe_backend="cutlass"), "engine-cannot-load", on(34, 120, moe_backend="cutlass")),
        ("nemotron-gptq", on(27), "parameters-unfilled", on(28)),
        ("nemotron-int4-asymmetric", on(34, tp=8, ep=True), "parameters-unfilled", on(34)),
    ],
)
def test_each_side_of_a_rule_read_from_source(models, name, faulty, code, sound):
    assert code in errors(judge(models[name], faulty))
    assert not judge(models[name], sound).findings


@pytest.mark.parametrize(
    "setting", [{"rms_norm_eps": 1e-6}, {"swiglu_limit": 10.0}, {"layer_types": ["full_attention"]}]
)
def test_settings_that_vllm_ignores(folders, tmp_path, setting):
    verdict = judge(read(edited(folders["bf16"], tmp_path / "edited", **setting)), on(34))
    assert errors(verdict)["setting-ignored"].where == tuple(setting)


def test_a_label_only_in_the_side_file(models):
    """vLLM reads every ModelOpt algorithm from hf_quant_config.json but the weight-only one."""
    model = replace(models["nemotron"], quantization_config={})
    experts = [slot.name for slot in model.slots("experts")]
    mixed, weight_only = (model.mapped(lambda m: replace(m, input_scale=None), names) for names in (experts, None))
    assert not judge(model, on(34)).findings
    assert not judge(mixed, on(34)).findings
    assert "engine-cannot-load" in errors(judge(mixed, on(23, 80)))
    assert "engine-cannot-load" in errors(judge(weight_only, on(34)))


def test_a_guessed_gpu_warns_of_the_others(models):
    (warning,) = Fleet.judge(models["int4-unpadded"], on(34, origins={"gpu": "assumed"})).findings_to_report()
    assert (warning.code, warning.severity) == ("kernel-drops-bias", "warning")
    assert "sm80, sm89, sm100, sm110, sm120" in warning.message


def test_every_claim_has_evidence_and_every_workaround_works(models):
    deployments = [on(release, sm) for release in ENGINES["vllm"].releases for sm in GENERATIONS]
    deployments += [on(release, 100, tp=2, dp=2, ep=True) for release in ENGINES["vllm"].releases]
    deployments += [on(34, 100, moe_backend=backend) for backend in (*ENGINES["vllm"].backends, "unheard_of")]
    for model in models.values():
        for deployment in deployments:
            verdict = judge(model, deployment)
            claims = [item for item in verdict.findings if item.code != "backend-unknown"]
            assert all(item.evidence and item.where and item.fix for item in claims)
            if verdict.workaround:
                assert len(judge(model, verdict.workaround).findings) < len(verdict.findings)
