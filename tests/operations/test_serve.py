"""`ckptfix serve` takes the place of `vllm serve`: what it loads, and how. A stand-in plays the engine."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import ckptfix
from tests import layouts
from tests.support import EXAMPLE, GPTQ, NEMOTRON, REFERENCE, cli_command, codes, editing_tensors, files_of, fixture


def test_it_converts_once_and_becomes_the_engine(engine):
    engine.acts_as("5")
    with engine.start(
        EXAMPLE, "--no-probe", "--no-forward", "--json", "--", "--port=9000", "-q", "modelopt"
    ) as process:
        printed, log = process.communicate()
    report, notes = json.loads(printed), engine.notes()
    assert (process.returncode, notes["pid"], report["converted"]) == (5, process.pid, True)
    assert notes["arguments"] == ["serve", report["checkpoint"], "--port=9000", "--served-model-name", str(EXAMPLE)]
    assert "the engine's log" in log and ckptfix.verify(report["checkpoint"]).ok
    written = {path: path.stat().st_mtime_ns for path in engine.cache.rglob("*")}
    for options in ({"engine_flags": "--port 9001"}, {"gpu": "a100"}):
        again = engine.serve_unchecked(EXAMPLE, **options)
        assert (again.converted, again.checkpoint, again.exit_code) == (False, report["checkpoint"], 5)
    assert written == {path: path.stat().st_mtime_ns for path in engine.cache.rglob("*")}


def test_a_source_that_would_start_and_never_stop_writing_is_converted(engine, copy):
    source, reference = copy(REFERENCE), copy(REFERENCE, "reference")
    assert engine.serve_unchecked(source, reference=reference).target is None
    for folder, tokens in ((source, [1]), (reference, [1, 2])):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens}))
    report = engine.serve_unchecked(source, reference=reference)
    assert json.loads(Path(report.checkpoint, "generation_config.json").read_text())["eos_token_id"] == [1, 2]


def test_it_starts_sglang_where_that_is_the_engine(engine, tmp_path):
    (tmp_path / "vllm").rename(tmp_path / "sglang")
    report = engine.serve_unchecked(NEMOTRON, sglang="1.0.1", engine_flags="--tp 2")
    assert (report.ok, report.target) == (True, "modelopt")
    assert engine.notes()["arguments"] == [
        "serve",
        report.checkpoint,
        "--tp",
        "2",
        "--served-model-name",
        str(NEMOTRON),
    ]


def test_another_deployment_never_replaces_what_a_server_may_be_loading(engine):
    first = engine.serve_unchecked(EXAMPLE)
    before = files_of(Path(first.checkpoint))
    second = engine.serve_unchecked(EXAMPLE, no_plugin=True)
    assert (first.target, second.target) == ("nvfp4", "humming") and files_of(Path(first.checkpoint)) == before


def test_two_sources_of_one_name_do_not_share_a_folder(engine, copy):
    served = [engine.serve_unchecked(copy(source, f"{place}/model")) for place, source in enumerate((EXAMPLE, GPTQ))]
    assert served[0].checkpoint != served[1].checkpoint


def test_a_source_that_serves_under_other_flags_is_not_converted(engine, synthetic):
    source = synthetic("nemotron", "nvfp4", hidden_size=384, moe_shared_expert_intermediate_size=384)
    report = engine.serve_unchecked(source, vllm="0.34.0", gpu="h100", engine_flags="-tp 2")
    assert report.ok and report.target is None
    assert {path.suffix for path in engine.cache.rglob("*") if path.name != ".records"} == {".content", ".values"}
    assert engine.notes()["arguments"] == ["serve", str(source), "-tp", "2"]
    assert engine.notes()["env"]["VLLM_DISABLED_KERNELS"] == "HummingNvFp4LinearKernel"


def test_a_fault_that_only_the_values_show_is_repaired_or_refused(engine, copy):
    source = copy(NEMOTRON)
    with editing_tensors(source) as tensors:
        tensors["backbone.layers.1.mixer.experts.0.up_proj.weight_scale"][0, 0] = float("nan")
    refused = engine.serve_unchecked(source, engine_flags="--port 9000")
    assert not refused.ok and refused.exit_code is None and not engine.notes_file.exists()
    command = refused.findings[0].command
    assert command[:3] == ["ckptfix", "serve", str(source)] and command[-3:] == ["--", "--port", "9000"]
    assert subprocess.run(cli_command(*command[1:]), capture_output=True).returncode == 0
    assert engine.notes()["arguments"][1].startswith(str(engine.cache))


def test_a_missing_tokenizer_is_taken_from_the_reference(engine, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    shutil.copy(GPTQ / "tokenizer.json", tmp_path / "tokenizer")
    assert engine.serve_unchecked(NEMOTRON).needs_tokenizer
    report = engine.serve_unchecked(NEMOTRON, reference=tmp_path / "tokenizer")
    assert not report.needs_tokenizer and Path(report.checkpoint, "tokenizer.json").exists()


def test_a_family_that_is_not_judged_is_served_with_the_users_flags(engine):
    source = fixture("llama-llmcompressor015-fp8-dynamic")
    assert engine.serve_unchecked(source, tp=2, engine_flags="--dtype half").ok
    assert engine.notes()["arguments"] == ["serve", str(source), "--dtype", "half", "--tensor-parallel-size", "2"]


def test_a_fleet_starts_the_command_of_the_gpu_that_is_here(engine, on_machine):
    on_machine("NVIDIA B200, 10.0, 183359 MiB")
    assert "flashinfer_cutlass" in engine.serve_unchecked(NEMOTRON, gpu="h100,b200", vllm="0.27.0").serve
    with pytest.raises(ckptfix.CkptfixError, match="b200"):
        engine.serve_unchecked(NEMOTRON, gpu="h100,a100")


def test_the_checkpoints_own_code_runs_only_if_the_user_allows_it(engine, exported, tmp_path):
    sources = [exported("nemotron", "bf16", **sizes) for sizes in layouts.UNEVEN_SIZES["puzzle"]]
    source = layouts.uneven(sources, tmp_path / "puzzle")
    assert codes(engine.serve_unchecked(source)) == {"remote-code-needed"} and not engine.notes_file.exists()
    assert engine.serve_unchecked(source, engine_flags="--trust-remote-code").ok


def test_with_no_engine_nothing_is_converted(engine, monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    (tmp_path / "vllm").unlink()
    with pytest.raises(ckptfix.CkptfixError, match="engine-missing") as failure:
        engine.serve_unchecked(EXAMPLE)
    assert failure.value.exit_code == 3
    assert engine.serve_unchecked(EXAMPLE, dry_run=True).serve[:2] == ["vllm", "serve"] and not engine.cache.exists()


@pytest.mark.parametrize("flags", ["--model other", "--model=org/other", "vllm serve other", "--config {config}"])
def test_flags_that_name_another_model_are_refused_by_serve_and_named_by_verify(engine, flags, tmp_path):
    (tmp_path / "config.yaml").write_text("model: other\n")
    flags = flags.format(config=tmp_path / "config.yaml")
    with pytest.raises(ckptfix.CkptfixError, match="another model") as failure:
        engine.serve(NEMOTRON, engine_flags=flags)
    assert failure.value.exit_code == 2 and not engine.notes_file.exists()
    assert "other, the model" in " ".join(ckptfix.verify(NEMOTRON, quick=True, engine_flags=flags).not_checked)


def test_a_whole_command_line_may_name_the_source(engine):
    assert engine.serve_unchecked(NEMOTRON, engine_flags=["vllm", "serve", f"{NEMOTRON}/"]).ok
    assert engine.notes()["arguments"][:2] == ["serve", str(NEMOTRON)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json", "generation_config.json"])
def test_the_engine_gets_a_clean_copy_of_json_that_it_could_not_read(engine, copy, file, encoding):
    path = copy(NEMOTRON) / file
    path.write_text(path.read_text(), encoding)
    assert codes(ckptfix.verify(path.parent, quick=True)) == {"json-encoding"}
    served = Path(engine.serve_unchecked(path.parent).checkpoint)
    assert served != path.parent and all(json.loads(own.read_text("utf-8")) for own in served.glob("*.json"))
