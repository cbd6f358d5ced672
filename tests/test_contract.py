"""What has been released keeps working: its names, and the checkpoints that it wrote."""

import hashlib
import json

import pytest

import ckptfix
from ckptfix.live.expected import read_expected
from ckptfix.targets import TARGETS
from tests import contract
from tests.support import DATA, EXAMPLE, REFERENCE, codes, decoded, run_json

RELEASED = json.loads(contract.RECORD.read_text())
STORED = DATA / "stored"
# Written once by the release or recipe revision that each folder names, and never again. The digests are of the
# source's own values, or, where the conversion rounded, of what that release read back.
DIGESTS = json.loads((STORED / "digests.json").read_text())


@pytest.mark.parametrize("kind", RELEASED)
def test_nothing_released_is_gone_and_nothing_new_is_unrecorded(kind):
    assert set(RELEASED[kind]) - set(contract.current()[kind]) == set()
    assert set(contract.current()[kind]) - set(RELEASED[kind]) == set(), "run: python -m tests.contract"


def test_the_json_is_the_report_with_every_released_field(out):
    commands = {
        "convert": (EXAMPLE, out, "--reference", REFERENCE),
        "verify": (out, "--reference", REFERENCE),
        "inspect": (out,),
    }
    for command, arguments in commands.items():
        _, printed = run_json(command, *arguments)
        assert printed.keys() == {
            field.split(".")[1] for field in RELEASED["fields"] if field.startswith(f"{command}.")
        }
    _, printed = run_json("verify", *commands["verify"])
    assert printed == ckptfix.verify(out, reference=REFERENCE).to_dict()
    assert printed["comparison"].keys() >= {"matrices", "min_cosine", "max_relative_error", "worst"}
    assert printed["findings"][0].keys() >= {"code", "severity", "where", "message", "fix"}
    assert printed["serve"] == ["vllm", "serve", str(out)]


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


def test_a_newer_format_is_refused_by_name(copy):
    folder = copy(STORED / "0.1.0" / "gpt-oss-nvfp4")
    for file, key in (("ckptfix.json", "format_version"), ("config.json", "layout_version")):
        (folder / file).write_text((folder / file).read_text().replace(f'"{key}": 1', f'"{key}": 2'))
    assert codes(ckptfix.verify(folder)) == {"manifest-invalid", "format-unsupported"}
