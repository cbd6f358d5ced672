"""A finding's command has the real paths and the deployment, and its rule can be explained and ignored."""

import json
import shlex

import pytest

import ckptfix
from ckptfix.codes import CODES
from ckptfix.engines.registry import ENGINES, RULES, describe_rules
from tests.engines.sources import make_source
from tests.support import EXAMPLE, NEMOTRON, codes, corpus, editing_tensors, run_cli, run_json, verify_files


def one(report, code):
    return next(item for item in report.findings if item.code == code)


def run(command, out):
    assert command[0] == "ckptfix"
    done = run_cli(*(out if word == "DST" else word for word in command[1:]))
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_remedy_whose_prose_mentions_tp_keeps_the_tp(tmp_path, out):
    source = make_source("nemotron", "asymmetric", tmp_path / "a source", mamba_num_heads=32)
    item = next(item for item in verify_files(source, tp=8).findings if item.rule == "vllm-mamba-zero-points")
    assert item.command == ["ckptfix", "convert", str(source), "DST", "--tp", "8", "--to", "int8"]
    assert item.fix == f"Use a smaller --tp, or run: {shlex.join(item.command)}"
    run(item.command, out)
    assert verify_files(out, tp=8).ok


def test_the_deployment_reaches_the_command_from_flags_variables_and_the_manifest(out, monkeypatch):
    monkeypatch.setenv("CKPTFIX_GPU", "a100")
    assert one(verify_files(EXAMPLE, ep=True), "keys-skipped").command[4:] == ["--gpu", "a100", "--ep"]
    ckptfix.convert(EXAMPLE, out, tp=2)
    monkeypatch.delenv("CKPTFIX_GPU")
    command = one(verify_files(out, no_plugin=True), "plugin-missing").command
    assert command[2:] == [str(out), "DST", "--gpu", "a100", "--tp", "2", "--no-plugin"]


def test_a_remedy_can_leave_a_flag_out(out):
    report = verify_files(NEMOTRON, moe_backend="flashinfer_trtllm", tp=2)
    (item,) = (item for item in report.findings if item.rule == "vllm-backend-unfit")
    assert item.command[4:] == ["--tp", "2"]
    printed = run_cli("verify", NEMOTRON, "--moe-backend", "flashinfer_trtllm", "--tp", 2).stdout
    assert shlex.join(item.command) in printed


def test_a_refusal_of_convert_repeats_its_options(out):
    (item,) = ckptfix.convert(EXAMPLE, out, to="int4", pad_hidden=256, gpu="b200").findings
    assert item.command[2:] == [str(EXAMPLE), str(out), "--gpu", "b200", "--pad-hidden", "256", "--to", "nvfp4"]
    run(item.command, out)
    stale = one(ckptfix.convert(EXAMPLE, out, to="bf16"), "destination-stale")
    run(stale.command, out)
    assert ckptfix.inspect(out).dialect == "dense"


def test_a_current_output_gives_its_remedies_the_paths_of_this_run(out, tmp_path):
    source = corpus("gptoss-square-modelopt042-nvfp4")
    first = one(ckptfix.convert(source, out), "input-scale-copied")
    assert first.command[2:] == [str(source), str(out), "--force", "--recalibrate"]
    assert str(tmp_path) not in (out / "ckptfix.json").read_text()
    moved = out.rename(tmp_path / "moved")
    again = ckptfix.convert(source, moved)
    assert again.current and one(again, "input-scale-copied").command[3] == str(moved)


def test_a_command_that_would_need_an_unknown_path_is_null(out):
    ckptfix.convert(NEMOTRON, out)
    with editing_tensors(out) as tensors:
        tensors["lm_head.weight"] += 1
    printed = run_json("verify", out)[1]["findings"]
    commands = {item["code"]: item["command"] for item in printed}
    assert commands["hash-mismatch"] is None and commands["side-file-missing"] is None
    assert all((item["rule"] is None) == (item["evidence"] is None) and "remedy" not in item for item in printed)


def test_a_path_that_looks_like_an_option_stays_a_path(copy, tmp_path, monkeypatch):
    copy(EXAMPLE, "-x")
    monkeypatch.chdir(tmp_path)
    assert one(verify_files("-x"), "keys-skipped").command[2] == "./-x"


def test_ignoring_a_rule_leaves_the_others_of_its_code():
    found = {item.rule for item in verify_files(EXAMPLE, tp=8).findings if item.code == "parallel-impossible"}
    assert found == {"vllm-attention-heads", "vllm-kv-heads"}
    report = verify_files(EXAMPLE, tp=8, ignore="vllm-kv-heads")
    assert {item.rule for item in report.findings if item.code == "parallel-impossible"} == {"vllm-attention-heads"}
    assert "vllm-kv-heads: found, and ignored as asked" in report.not_checked


def test_convert_ignores_a_rule(out):
    assert "parallel-impossible" in codes(ckptfix.convert(EXAMPLE, out, to="nvfp4", tp=4))
    assert ckptfix.convert(EXAMPLE, out, to="nvfp4", tp=4, ignore="vllm-kv-heads").ok


def test_every_rule_has_an_id_of_its_own_and_words_that_need_no_case():
    described = [rule for engine in ENGINES.values() for rule in describe_rules(engine)]
    assert len(described) == len(RULES) and not RULES.keys() & CODES.keys()
    assert [rule.name for rule in described if "{" in rule.summary + rule.fix] == []


@pytest.mark.parametrize("name", ["vllm-triton-drops-biases", "kernel-drops-bias"])
def test_explain_takes_a_rule_and_lists_a_codes_rules(name):
    assert "vllm-triton-drops-biases" in run_cli("explain", name).stdout
    printed = json.loads(run_cli("explain", name, "--json").stdout)
    assert [code["name"] for code in printed["codes"]] == ["kernel-drops-bias"]
    assert printed["rules"][0]["releases"].startswith("vLLM 0.25 to ")
