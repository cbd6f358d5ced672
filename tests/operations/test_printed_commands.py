"""Every command that ckptfix prints is run as printed, and must clear the finding that printed it."""

import json
import shlex
import shutil
from itertools import count

import pytest

from ckptfix.cli.app import _dispatch
from tests.engines.sources import make_source
from tests.support import EXAMPLE, GPTQ, NEMOTRON, REFERENCE, run_cli
from tests.validators.planting import FAULTS
from tests.validators.victim import Victim

# One of each way to mend a fault: by itself, with consent, with an option, with the reference, or not at all.
IN_NVFP4 = """
    index_entry_deleted unknown_tensor nan_block_scale tiny_input_scale input_scale_copied fused_global_scales_differ
    kv_scale_zero kilobyte_overwritten gate_and_up_swapped bias_zeroed weight_only_labelled_w4a4
    stop_tokens_gone float16"""
PLANTED = [(EXAMPLE, fault) for fault in IN_NVFP4.split()]
PLANTED += [(GPTQ, fault) for fault in ("act_order", "zero_points_under_the_other_label")]


class Terminal:
    """The command line, in this process: starting one for each command would take minutes."""

    def __init__(self, folder, capsys):
        self.outputs, self.capsys = (str(folder / f"output-{number}") for number in count()), capsys

    def run(self, *arguments):
        self.capsys.readouterr()
        _, failures = _dispatch([arguments[0], "--json", *map(str, arguments[1:])])
        assert not failures, (arguments, failures)
        return json.loads(self.capsys.readouterr().out)

    def follow(self, command, checks=()):
        """Run a printed command, and return the verdict on what it leads to."""
        assert command[0] == "ckptfix" and not {"SRC", "CKPT", "REF"} & set(command), command
        report = self.run(*(next(self.outputs) if word == "DST" else word for word in command[1:]))
        if command[1] != "convert":
            return report
        assert report["ok"], (command, report["findings"])
        flags = ["--", *report["serve"]] if "--" in command else []
        verdict = self.run("verify", report["destination"], "--no-forward", *checks, *flags)
        shutil.rmtree(report["destination"], ignore_errors=True)  # The next command may name it too.
        return verdict

    def follow_all(self, report, checks=()):
        """Return how many commands there were."""
        commands = {}
        for item in report["findings"]:
            if item["command"]:
                commands.setdefault(tuple(item["command"]), set()).add(identity(item))
        for command, printed_by in commands.items():
            alarms = [item for item in self.follow(command, checks)["findings"] if item["severity"] != "info"]
            guesses = [item for item in alarms if item["fix"] == "convert repaired it by a guess."]
            assert not guesses or "--allow-lossy" in command
            assert not printed_by & {identity(item) for item in alarms if item not in guesses}, command
        return len(commands)


def identity(item):
    return item["code"], item["rule"], tuple(item["where"]) if item["code"] == "side-file-missing" else ()


def failures(report):
    return {item["code"] for item in report["findings"] if item["severity"] == "error"}


@pytest.fixture
def terminal(tmp_path, capsys):
    return Terminal(tmp_path, capsys)


def assert_one_remedy_mends(terminal, report, deployment=(), checks=()):
    command, env = report["remedy"]["command"], report["remedy"]["env"]
    if command[0] == "ckptfix":
        assert failures(terminal.follow(command, checks)) <= set(report["remedy"]["unmended"])
        return
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        assert terminal.run("verify", command[2], *checks, *deployment, "--", *command)["ok"]


@pytest.mark.parametrize(("healthy", "fault"), PLANTED, ids=[fault for _, fault in PLANTED])
def test_after_a_planted_fault(healthy, fault, copy, terminal):
    source, entry = copy(healthy), FAULTS[fault]
    reference = copy(REFERENCE, "reference") if entry.needs_reference else None
    entry.plant(Victim(source, reference, 0))
    checks = ["--reference", reference] if reference else []
    report = terminal.run("verify", source, *checks)
    assert not report["ok"]
    terminal.follow_all(report, checks)
    if report["remedy"]:
        assert_one_remedy_mends(terminal, report, checks=checks)
    converted = terminal.run("convert", source, next(terminal.outputs), *checks)
    assert not converted["ok"] or report["remedy"], "convert mends it, and verify did not say so"
    if not converted["ok"]:
        terminal.follow_all(converted, checks)


@pytest.mark.parametrize(
    ("source", "deployment", "flags"),
    [
        (EXAMPLE, "--vllm 0.20.2 --gpu b200", ""),
        (EXAMPLE, "--gpu a100,b200 --no-plugin", "-tp 2 -q modelopt --dtype half"),
        (EXAMPLE, "--gpu b200", "--moe-backend flashinfer_trtllm"),
        (GPTQ, "--vllm 0.25.1 --gpu h100", "--dtype float16"),
        (GPTQ, "--gpu a100", "--moe-backend triton -dp 2"),
        (REFERENCE, "--vllm 0.22.0 --gpu h100", ""),
        (NEMOTRON, "--vllm 0.27.0 --gpu b200", "--kv-cache-dtype fp8_e5m2"),
        (NEMOTRON, "--vllm 0.20.0 --gpu a100", "-tp 2"),
        (("nemotron", "nvfp4"), "--vllm 0.34.0 --gpu h100", "-tp 8"),
        (("nemotron", "asymmetric"), "--gpu h100", "-tp 8"),
        (("gpt-oss", "mxfp4"), "--vllm 0.26.0 --gpu b200", "-dp 8 -ep"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_on_a_deployment_that_fails(source, deployment, flags, terminal, tmp_path):
    source = make_source(*source, tmp_path / "source") if isinstance(source, tuple) else source
    report = terminal.run("verify", source, *deployment.split(), "--", *flags.split())
    assert not report["ok"]
    terminal.follow_all(report)
    assert_one_remedy_mends(terminal, report, deployment.split())


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (EXAMPLE, "--to int4"),
        (EXAMPLE, "--to marlin --vllm 0.22.0"),
        (EXAMPLE, "--to humming --gate-up up-first"),
        (GPTQ, "--to int4 --gpu a100 --moe-backend flashinfer_trtllm"),
        (NEMOTRON, "--to mxfp4 --no-plugin"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_every_choice_that_is_said_to_work_does(source, options, terminal):
    refusal = terminal.run("convert", source, next(terminal.outputs), *options.split())["findings"][0]
    kept = refusal["command"][: refusal["command"].index("--to")]
    choices = [choice.partition(" (")[0].split() for choice in refusal["fix"].partition("work: ")[2].split("; ")]
    assert refusal["command"] == [*kept, *choices[0]]
    for choice in choices:
        assert terminal.follow([*kept, *choice])["ok"]


def test_a_failed_verify_leads_and_ends_with_its_one_command(copy, tmp_path):
    source = copy(EXAMPLE)
    for fault in ("fused_global_scales_differ", "tiny_input_scale", "float16"):
        FAULTS[fault].plant(Victim(source, None, 0))
    lines = run_cli("verify", source, "--gpu", "b200").stdout.splitlines()
    assert lines[0].startswith("FAILED") and lines[: lines.index("")] == lines[-lines.index("") :]
    last = shlex.split(lines[-1])
    assert last[:2] == ["ckptfix", "convert"] and run_cli(*last[1:], cwd=tmp_path).returncode == 0
    assert run_cli("verify", tmp_path / "DST").returncode == 0


def test_a_folder_with_only_a_tokenizer_supplies_it(terminal, tmp_path, out):
    (tmp_path / "tokenizer").mkdir()
    shutil.copy(GPTQ / "tokenizer.json", tmp_path / "tokenizer")
    printed = run_cli("convert", NEMOTRON, out).stdout
    assert "Serve it" not in printed and "--tokenizer" in printed
    report = terminal.run("verify", out, "--reference", tmp_path / "tokenizer")
    assert report["needs_tokenizer"] and terminal.follow_all(report) == 1
    assert not any("pass --reference" in item["fix"].lower() for item in report["findings"])
    assert not terminal.run("verify", out, "--", "--tokenizer", "org/name")["needs_tokenizer"]
