"""The command line as a person or a script meets it: widths, colours, JSON, exit codes and hostile names."""

import os
import pty
import re
import shutil
import subprocess
import sys
import time
from datetime import datetime
from html.parser import HTMLParser

import pytest
import torch
from typer.main import get_command

import ckptfix
from ckptfix.cli.app import app
from ckptfix.cli.help import MOST_USED
from tests.support import EXAMPLE, GPTQ, NEMOTRON, REFERENCE, ROOT, cli_command, editing_tensors, run_cli, run_json

HOSTILE = "[bold red]\x1b]0;owned\x07\x1b[2J\n<script>document.title='owned'</script>"
HOSTILE += "<img src=x onerror=alert(1)>\u202e:smile:"


def on_a_terminal(*arguments, env=None):
    reader, terminal = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {
        "TERM": "xterm",
        "COLUMNS": "80",
    }
    with subprocess.Popen(cli_command(*arguments), stdout=terminal, stderr=terminal, env=environment | (env or {})):
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(reader, 65536):
                shown += chunk
        except OSError:  # Linux reports a closed terminal so.
            pass
    os.close(reader)
    return shown.decode()


@pytest.fixture
def hostile(copy):
    folder = copy(EXAMPLE)
    with editing_tensors(folder) as tensors:
        tensors[HOSTILE] = torch.ones(1)
        tensors["model.layers.1.mlp.experts.down_proj"][2] ^= 0x88
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        ("--help",),
        ("explain",),
        ("explain", "scale-not-finite"),
        ("inspect", NEMOTRON.relative_to(ROOT)),
        ("verify", "examples/gptoss-nvfp4", "--reference", "examples/gptoss-bf16", "--vllm", "none"),
        ("convert", GPTQ.relative_to(ROOT), "build/out", "--dry-run"),
        *((command, "--help") for command in ("serve", "convert", "verify", "trial", "inspect", "probe", "explain")),
    ],
    ids=str,
)
def test_a_log_is_plain_and_fits_80_columns(arguments):
    done = run_cli(*arguments, cwd=ROOT)
    assert done.returncode == 0 and "\x1b" not in done.stdout + done.stderr
    too_long = [line for line in done.stdout.splitlines() if len(line) > 80]
    assert [line for line in too_long if not line.startswith("       ckptfix ")] == []  # A remedy is never broken.
    assert "--help" not in arguments or "Examples:" in done.stdout


@pytest.mark.parametrize("name", MOST_USED)
def test_help_lists_every_option_once_and_the_most_used_first(name):
    shown = run_cli(name, "--help").stdout
    listed = re.findall(r"^  (?:-\w, )?(--[a-z-]+)", shown, re.MULTILINE)
    options = {item.name: item.opts[0] for item in get_command(app).commands[name].params if item.opts[0][0] == "-"}
    assert sorted(listed) == sorted([*options.values(), "--help"])
    assert listed[: len(MOST_USED[name])] == [options[option] for option in MOST_USED[name]]


@pytest.mark.ranked
def test_a_report_that_passes_leads_with_its_command_and_fits_a_screen(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    source, reference = "examples/gptoss-trained-nvfp4", "examples/gptoss-trained-bf16"
    for command in (("convert", source, "out"), ("verify", "out"), ("serve", "out", "--dry-run")):
        lines = run_cli(*command, "--reference", reference, "--gpu", "h100", cwd=tmp_path).stdout.splitlines()
        assert lines[1] == "  vllm serve out" and len(lines) <= 24, lines
    shown = run_cli("verify", "out", "--reference", reference, "--verbose", cwd=tmp_path).stdout
    assert len(re.findall(r"\n  11 ", shown)) == 3 and "ModelOpt, to disable" in shown and "top-1" in shown


def test_a_failure_that_no_conversion_fixes_leads_with_what_to_do(copy):
    folder = copy(EXAMPLE)
    (folder / "config.json").unlink()
    lines = run_cli("verify", folder).stdout.splitlines()
    assert lines[0] == "FAILED: 1 error." and lines[1].startswith("Fix for config-missing: Name the model's own folder")
    assert lines.count(lines[0]) == 1


def test_a_terminal_gets_a_bar_and_colours_unless_no_color_is_set(tmp_path):
    colour = re.compile(r"\x1b\[[\d;]*3[1-7][;m]")
    shown = on_a_terminal("convert", EXAMPLE, tmp_path / "a")
    assert colour.search(shown) and re.search(r"Writing.*MB", shown)
    assert not colour.search(on_a_terminal("convert", EXAMPLE, tmp_path / "b", env={"NO_COLOR": "1"}))


def test_progress_goes_to_standard_error_and_the_serve_command_is_quoted(tmp_path):
    done = run_cli("convert", EXAMPLE, tmp_path / "it's; $(here)", "--tp", 2)
    assert re.search(r"Writing: [\d.]+ MB of [\d.]+ MB, [\d.]+ .?B/s, 0:00:00 left", done.stderr)
    assert f"""  vllm serve '{tmp_path}/it'"'"'s; $(here)' --tensor-parallel-size 2\n""" in done.stdout
    assert "--no-plugin" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "exit_code", "code"),
    [
        (("verify", NEMOTRON), 0, "side-file-missing"),
        (("verify", NEMOTRON, "--strict"), 1, "side-file-missing"),
        (("verify", EXAMPLE), 1, "keys-skipped"),
        (("verify", ROOT / "docs"), 1, "config-missing"),
        (("verify", ROOT / "docs", "--ignore", "config-missing"), 1, "config-missing"),
        (("inspect", ROOT / "docs"), 1, "config-missing"),
        (("convert", GPTQ, "out", "--to", "cutlass"), 1, "target-unsuitable"),
        (("convert", EXAMPLE), 2, "usage"),
        (("convert", EXAMPLE, "out", "--to", "gguf"), 2, "usage"),
        (("convert", EXAMPLE, "out", "--max-shard-size", "lots"), 2, "usage"),
        (("verify", EXAMPLE, "--tp", "0"), 2, "usage"),
        (("verify", EXAMPLE, "--gpu", "abacus"), 2, "usage"),
        (("verify", EXAMPLE, "--ignore", "no-such-code"), 2, "usage"),
        (("verify", "/no/such/folder"), 2, "usage"),
        (("explain", "no-such-code"), 2, "usage"),
        (("convert", EXAMPLE, "/dev/null/out"), 3, "io-failed"),
        (("verify", EXAMPLE, "--report", "no/such/folder/report.html"), 3, "io-failed"),
    ],
    ids=str,
)
def test_exit_codes_and_json_on_failure(arguments, exit_code, code, tmp_path):
    found, report = run_json(*arguments, cwd=tmp_path)
    assert (found, report["schema"], report["ok"]) == (exit_code, 1, exit_code == 0)
    assert report["findings"][0]["code"] == code and report["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("command", "flags", "fix"),
    [
        (("verify", NEMOTRON), ("--reference", REFERENCE), "Put it before --."),
        (("verify", NEMOTRON), ("--gpu=h100",), "Put it before --."),
        (("convert", EXAMPLE, "out"), ("--dry-run",), "Put it before --."),
        (("convert", EXAMPLE, "out"), ("--no-plugin",), "Put it before --."),
        (("serve", EXAMPLE, "--dry-run"), ("--probe",), "Put it before --."),
        (("verify", NEMOTRON), ("--tp", 2), "Write -tp, or put --tp before --."),
    ],
    ids=str,
)
def test_an_option_of_ours_is_not_handed_to_the_engine(command, flags, fix, tmp_path):
    status, report = run_json(*command, "--", "--port", 9000, *flags, cwd=tmp_path)
    assert (status, [item["fix"] for item in report["findings"]]) == (2, [fix])
    assert not list(tmp_path.iterdir())


def test_a_flag_that_the_engine_has_too_is_handed_to_it():
    status, report = run_json("verify", NEMOTRON, "--quick", "--", "--moe-backend", "marlin")
    assert status == 0 and report["serve"][3:5] == ["--moe-backend", "marlin"]


def test_convert_does_not_ask_for_the_reference_that_it_was_given(out):
    (note,) = (
        item for item in ckptfix.convert(GPTQ, out, reference=REFERENCE).findings if item.code == "gate-up-reading"
    )
    assert "pass --reference" not in note.fix and note.command is None


def test_a_bug_exits_4_without_a_traceback():
    script = "import ckptfix.cli.inspect as i, ckptfix.cli; i.run_inspect = lambda *a, **k: 1 / 0; ckptfix.cli.main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 4 and "ZeroDivisionError" in done.stderr and "Traceback" not in done.stderr


def test_ignored_findings_are_named_as_not_checked():
    report = ckptfix.verify(NEMOTRON, gpu="h100", strict=True, ignore=["side-file-missing"])
    assert report.ok and any("side-file-missing" in text for text in report.not_checked)


def test_the_deployment_comes_from_flags_then_variables_then_the_manifest(out, monkeypatch):
    ckptfix.convert(NEMOTRON, out, vllm="0.27.1", gpu="b200", tp=2)
    monkeypatch.setenv("CKPTFIX_GPU", "a100")
    monkeypatch.setenv("CKPTFIX_TP", "2")
    deployment = ckptfix.verify(out, tp=1).deployment
    assert (deployment.vllm, deployment.gpu, deployment.tp) == ("0.27.1", "sm80", 1)
    assert [deployment.origins[name] for name in ("vllm", "gpu", "tp")] == ["recorded", "environment", "flag"]


def test_the_gpu_present_overrules_one_that_convert_only_guessed(out, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    ckptfix.convert(NEMOTRON, out, vllm="0.27.1")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 10.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    report = ckptfix.verify(out)
    assert not report.ok and (report.deployment.gpu, report.deployment.origins["gpu"]) == ("sm100", "detected")


def test_a_backend_that_ckptfix_chose_is_not_called_assumed(out):
    converting = run_cli("convert", NEMOTRON, out, "--vllm", "0.27.1", "--gpu", "b200")
    for done in (converting, run_cli("verify", out)):
        assert "--moe-backend flashinfer_cutlass (chosen by ckptfix)" in " ".join(done.stdout.split())


def test_a_dry_run_sums_up_the_shards(out):
    shown = run_cli("convert", EXAMPLE, out, "--dry-run", "--max-shard-size", "100KB").stdout
    files = ckptfix.convert(EXAMPLE, out, dry_run=True, max_shard_size="100KB").files
    shards = [file.name for file in files if file.name.endswith(".safetensors")]
    assert len(shards) > 5 and f"{shards[0]} and {len(shards) - 1} more" in shown and shards[1] not in shown
    assert "config.json" in shown


def test_figures_that_are_not_finite_are_shown_as_nan_and_rows_apart(copy, tmp_path):
    folder = copy(EXAMPLE)
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.mlp.experts.down_proj_weight_scale_2"].fill_(torch.nan)
    shown = run_cli("verify", folder, "--reference", REFERENCE, "--report", tmp_path / "report.html").stdout
    assert re.search(r"\n  1 +experts.0.down_proj +NaN +NaN +NaN +- +4\n  0 .* \d+ and \d+ +0\n", shown)
    assert "e+09" not in shown + (tmp_path / "report.html").read_text()


def test_version_and_completion():
    assert run_cli("--version").stdout == f"ckptfix {ckptfix.__version__}\n"
    asking = {"_CKPTFIX_COMPLETE": "complete_bash", "COMP_WORDS": "ckptfix convert a b --to ma", "COMP_CWORD": "5"}
    assert run_cli(env=asking).stdout.split() == ["marlin"]


def test_names_stay_text_on_a_terminal(hostile):
    shown = on_a_terminal("verify", hostile, env={"NO_COLOR": "1", "COLUMNS": "200"})
    assert r"red]\x1b]0;owned\x07\x1b[2J\n<script>" in shown and r"\u202e:smile:" in shown and "[bold" in shown
    assert not {"\x07", "\u202e"} & set(shown) and "\x1b[2J" not in shown
    assert run_cli("verify", hostile, env={"PYTHONIOENCODING": "ascii"}).returncode == 1


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def assert_sound_page(text):
    page = Page(text)
    assert "FAILED" in page.text and "<script>document.title" in page.text
    assert not [
        tag
        for tag, attributes in page.elements
        if tag in ("script", "img", "link") or {"src", "href"} & attributes.keys()
    ]
    cells = [attributes for tag, attributes in page.elements if tag == "td" and "title" in attributes]
    assert len(cells) == 2 * (4 + 4)
    assert [cell["title"].split(":")[0] for cell in cells if cell["class"] == "failed"] == [
        "model.layers.1.mlp.experts.2.down_proj"
    ]


def test_the_html_report_opens_with_its_date_its_command_and_its_heat_map(tmp_path):
    page = tmp_path / "report.html"
    ckptfix.verify(EXAMPLE, reference=REFERENCE, no_plugin=False, report=page, engine_flags="--api-key sesame -tp 2")
    opening = Page(page.read_text().partition("<h2>")[0])
    command = f"ckptfix verify {EXAMPLE} --plugin --reference {REFERENCE} --report {page} -- --api-key '-***-' -tp 2"
    assert command in opening.text and "FAILED" in opening.text and "sesame" not in page.read_text()
    (date,) = (attributes["datetime"] for tag, attributes in opening.elements if tag == "time")
    assert abs(datetime.strptime(date, "%Y-%m-%dT%H:%M%z").timestamp() - time.time()) < 3600
    assert any(attributes.get("class") == "heat" for _, attributes in opening.elements)


def test_the_html_report(hostile, tmp_path):
    assert run_cli("verify", hostile, "--reference", REFERENCE, "--report", tmp_path / "report.html").returncode == 1
    assert_sound_page((tmp_path / "report.html").read_text())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_html_report_in_a_browser(hostile, tmp_path):
    ckptfix.verify(hostile, reference=REFERENCE, report=tmp_path / "report.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path}/profile",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", (tmp_path / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert_sound_page(shown.stdout)
    assert "<title>ckptfix: " in shown.stdout
