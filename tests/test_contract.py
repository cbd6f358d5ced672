"""A program that follows the docs keeps working, and what a release stored still opens. See also test_docs.py."""

import hashlib
import inspect
import json
import re
from itertools import product

import pytest
from typer.main import get_command

import ckptfix
from ckptfix.cli.app import app
from ckptfix.codes import CODES
from ckptfix.engines.registry import ENGINES
from ckptfix.live.expected import read_expected
from ckptfix.manifest import read_manifest
from ckptfix.options import TARGET_NAMES
from ckptfix.remedies import Invocation, Remedy
from ckptfix.storage.sources import Folder
from ckptfix.targets import TARGETS
from tests.support import DATA, EXAMPLE, REFERENCE, ROOT, codes, decoded, editing_json, run_json

STORED = DATA / "stored"
# Written once by the release or recipe revision that each folder names, and never again. The digests are of the
# source's own values, or, where the conversion rounded, of what that release read back.
DIGESTS = json.loads((STORED / "digests.json").read_text())


def table_under(heading):
    section = (ROOT / "docs" / "commands.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| `")]


@pytest.mark.parametrize("command", ["serve", "convert", "verify", "trial"])
def test_each_option_in_the_docs_is_a_flag_and_a_keyword(command):
    documented = {flag for row in table_under(command) for flag in re.findall(r"--[a-z-]+", row[0])}
    flags = {
        flag for option in get_command(app).commands[command].params for flag in option.opts + option.secondary_opts
    }
    assert len(documented) > 5 and documented <= flags
    keywords = {flag.removeprefix("--no-").removeprefix("--").replace("-", "_") for flag in documented}
    assert keywords <= set(inspect.signature(getattr(ckptfix, command)).parameters)


def test_each_json_field_in_the_docs_is_printed(out):
    printed = {
        "convert": run_json("convert", EXAMPLE, out, "--reference", REFERENCE)[1],
        "verify": run_json("verify", out, "--reference", REFERENCE, "--no-forward")[1],
        "inspect": run_json("inspect", out)[1],
        "serve": run_json("serve", out, "--dry-run")[1],
    }
    commands = []
    for fields, where, _ in table_under("JSON"):
        if where != "The same":
            commands = list(printed) if where == "All" else re.findall(r"`(\w+)`", where)
        for command, field in product(commands, re.findall(r"`(\w+)`", fields)):
            assert field in printed[command], (command, field)
    verdict = printed["verify"]
    assert verdict == ckptfix.verify(out, reference=REFERENCE, forward=False).to_dict()
    assert verdict["comparison"].keys() >= {"matrices", "min_cosine", "max_relative_error", "worst"}
    assert verdict["findings"][0].keys() == {
        "code",
        "severity",
        "where",
        "message",
        "fix",
        "evidence",
        "rule",
        "command",
    }
    assert verdict["serve"] == ["vllm", "serve", str(out)]


def test_each_remedy_changes_only_options_that_its_command_has():
    rules = [
        rule for engine in ENGINES.values() for profile in engine.profiles.values() for rule in engine.rules(profile)
    ]
    remedies = [*(code.remedy for code in CODES.values()), *(rule.fix for rule in rules)]
    commands = [remedy.command for remedy in remedies if isinstance(remedy, Remedy) and remedy.command]
    assert len(commands) > 50
    for command in commands:
        assert command.changes.keys() <= inspect.signature(getattr(ckptfix, command.verb)).parameters.keys()


def digest(folder):
    values = decoded(folder)
    return hashlib.sha256(
        b"".join(name.encode() + (values[name] + 0).numpy().tobytes() for name in sorted(values))
    ).hexdigest()


@pytest.mark.parametrize("name", DIGESTS)
def test_a_stored_output_opens_whole(name, out):
    assert codes(ckptfix.verify(STORED / name)) == set()
    assert digest(STORED / name) == DIGESTS[name]
    assert ckptfix.convert(STORED / name, out, to="bf16").ok


def test_saved_probe_values_open_whole():
    saved = read_expected(STORED / "0.2.0" / "gpt-oss-trained.expected.json")
    assert [len(prompt) for prompt in saved.prompts] == [26] and len(saved.predictions) == 25
    assert saved.traits.family == "gpt_oss" and set(saved.noise) == {"bf16", "fp8", "fp4"}


def test_every_target_has_a_stored_output():
    assert {json.loads((STORED / name / "ckptfix.json").read_text())["result"]["target"] for name in DIGESTS} == set(
        TARGETS
    )
    assert ("auto", *TARGETS) == TARGET_NAMES


def test_a_newer_format_is_refused_by_name(copy):
    folder = copy(STORED / "0.1.0" / "gpt-oss-nvfp4")
    for file, key in (("ckptfix.json", "format_version"), ("config.json", "layout_version")):
        (folder / file).write_text((folder / file).read_text().replace(f'"{key}": 1', f'"{key}": 2'))
    assert codes(ckptfix.verify(folder)) == {"manifest-invalid", "format-unsupported"}


@pytest.mark.parametrize("name", DIGESTS)
def test_a_stored_manifest_is_upgraded_with_nothing_lost(name):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items() if key != "remedy")
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old

    stored = json.loads((STORED / name / "ckptfix.json").read_text())
    stored["result"] = {key: value for key, value in stored["result"].items() if not key.startswith("serve_")}
    assert holds(json.loads(read_manifest(Folder(STORED / name)).encode()), stored)


def test_a_remedy_that_was_stored_as_words_gives_the_same_command(copy):
    folder = copy(STORED / "0.1.0" / "gpt-oss-nvfp4")
    command = {"verb": "convert", "options": ["--allow-lossy", "--vllm", "0.26.0"], "without": ["--to"]}
    remedy = {"prose": "Run:", "command": command | {"needs_reference": False, "needs_original": False}, "choices": []}
    with editing_json(folder / "ckptfix.json") as manifest:
        manifest["result"]["findings"][0]["remedy"] = remedy
    item = read_manifest(Folder(folder)).result.findings[0]
    shown = item.for_invocation(
        Invocation(source="in", destination="out", convert_options={"to": "nvfp4", "link": True})
    )
    assert shown.fix == "Run: ckptfix convert in out --link --allow-lossy --vllm 0.26.0"


@pytest.mark.parametrize("edit", [{"tp": "x"}, {"vllm": 5}, {"cards": None}])
def test_a_recorded_deployment_that_is_damaged_is_not_guessed_at(edit, copy):
    folder = copy(STORED / "0.1.0" / "gpt-oss-nvfp4")
    with editing_json(folder / "ckptfix.json") as manifest:
        manifest["result"]["deployment"] |= edit
    assert codes(ckptfix.verify(folder, quick=True)) == {"manifest-invalid"}


@pytest.mark.parametrize("options", [{"wait": None}, {"min_cosine": "1"}, {"max_kl": -1}, {"device": ""}, {"to": None}])
def test_a_wrong_value_from_python_is_a_usage_error(options):
    with pytest.raises(ckptfix.CkptfixError) as failure:
        ckptfix.serve(EXAMPLE, dry_run=True, **options)
    assert failure.value.exit_code == 2
