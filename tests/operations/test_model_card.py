"""An output can be published: its card says what it now is, above the source's own text."""

import shlex

import yaml

import ckptfix
from tests.support import EXAMPLE, NEMOTRON, alarms, editing_json

ORIGINAL = "---\nlicense: apache-2.0\ntags: [nvfp4]\n---\n\n# My model\n\nServe it with -q modelopt.\n"


def card_of(folder):
    return (folder / "README.md").read_text()


def test_the_card_says_what_it_is_and_keeps_the_metadata_on_top(copy, out, tmp_path):
    source = copy(EXAMPLE, "my-export")
    (source / "README.md").write_bytes(b"\xef\xbb\xbf" + ORIGINAL.replace("\n", "\r\n").encode())
    ckptfix.convert(source, out, tp=2, engine_flags="--port 9123")
    card = card_of(out)
    assert yaml.safe_load(card.split("---")[1]) == {"license": "apache-2.0", "tags": ["nvfp4"]}
    ours, theirs = card.split("# My model")
    assert all(fact in ours for fact in ("`my-export`", "`nvfp4`", "plugin", "vllm serve . --tensor-parallel-size 2"))
    assert theirs == ORIGINAL.split("# My model")[1] and str(tmp_path) not in card and "9123" not in card


def test_it_has_each_cards_command(out):
    report = ckptfix.convert(NEMOTRON, out, gpu="h100,b200", vllm="0.27.0")
    commands = [shlex.split(line, comments=True) for line in card_of(out).splitlines() if line.startswith("vllm ")]
    assert [command[3:] for command in commands] == [launch.serve[3:] for launch in report.fleet]


def test_editing_it_is_no_finding_and_the_edit_outlives_a_new_conversion(out):
    ckptfix.convert(EXAMPLE, out)
    (out / "README.md").write_text(card_of(out) + "\nMy benchmarks.\n")
    assert not alarms(ckptfix.verify(out)) and ckptfix.convert(EXAMPLE, out).current
    ckptfix.convert(EXAMPLE, out, to="bf16", force=True)
    assert "My benchmarks." in card_of(out) and "`bf16`" in card_of(out) and "plugin" not in card_of(out)


def test_a_second_conversion_replaces_the_section(out, tmp_path):
    ckptfix.convert(EXAMPLE, out)
    ckptfix.convert(out, tmp_path / "again", to="bf16")
    assert card_of(tmp_path / "again").count("## About this conversion") == 1


def test_a_name_does_not_become_markup(copy, out):
    source = copy(EXAMPLE, "a`<img src=x>")
    with editing_json(source / "config.json") as config:
        config["dtype"] = "float32"
    ckptfix.convert(source, out)
    assert "<img" not in card_of(out)
