"""Secrets reach the engine, and nothing that is printed or stored. An output holds only the model."""

import os
import stat
from pathlib import Path

import pytest

import ckptfix
from ckptfix.secrecy import HIDDEN, shown_command
from tests.loopback import free_port
from tests.support import EXAMPLE, GPTQ, NEMOTRON, codes, editing_json, files_of, named, run_cli

SECRET = "hunter2"
FLAGS = [
    *("--api-key", f"{SECRET}a", f"{SECRET}b", f"--hf-token={SECRET}", "--api_ke", SECRET),
    *("--otlp-traces-endpoint", f"https://me:{SECRET}@x/y@localhost/v1"),
    *("--tokenizer", f"s3://bucket/tokenizer?X-Amz-Signature={SECRET}"),
    *("--model-loader-extra-config", f'{{"s3": {{"aws_secret_access_key": "a\\"{SECRET}"}}}}'),
    *(f"--kv-transfer-config.extra.password={SECRET}", "--port", "9000"),
    *(f"--seed 1 --api-key {SECRET}", "--additional-config", f'{{"sas_token": "{SECRET}"}}'),
]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_command_prints_or_stores_a_secret(engine, form, tmp_path, out):
    page, unchecked = tmp_path / "page.html", ("--no-forward", "--no-probe", "--cache", engine.cache)
    for command in (
        ["verify", EXAMPLE, "--no-forward", "--report", page],
        ["verify", NEMOTRON, "--no-forward", "--report", page, "--gpu", "a100,h100"],
        ["convert", EXAMPLE, out],
        ["serve", EXAMPLE, *unchecked, "--report", page],
    ):
        done = run_cli(*command, *form, "--", *FLAGS)
        assert HIDDEN in done.stdout and SECRET not in done.stdout + done.stderr + page.read_text()
    assert engine.notes()["arguments"][2 : 2 + len(FLAGS)] == FLAGS
    assert not any(SECRET.encode() in data for folder in (out, engine.cache) for data in files_of(folder).values())
    assert SECRET not in repr(ckptfix.verify(NEMOTRON, quick=True, engine_flags=FLAGS))


def test_other_flags_are_shown_as_typed():
    words = ["--ssl-keyfile", "key.pem", "--hf-token", "-tp", "2", "--api-server-count=2", "--tokenizer", "org/name@v1"]
    words += ["--override-generation-config", '{"eos_token": "</s>", "max_new_tokens": 5}', "--max-total-tokens", "9"]
    assert shown_command(words) == words


def test_a_pasted_command_does_not_serve_with_the_placeholder_as_its_key(engine):
    printed = ckptfix.verify(EXAMPLE, quick=True, engine_flags=["--api-key", SECRET]).remedy.command
    flags = printed[printed.index("--") + 1 :]
    assert ckptfix.verify(NEMOTRON, quick=True, engine_flags=flags).ok
    with pytest.raises(ckptfix.CkptfixError, match="back in its place"):
        engine.serve(NEMOTRON, engine_flags=flags)


@pytest.mark.parametrize(
    "arguments",
    [
        ["acme/model"],
        [f"https://me:{SECRET}@localhost/model"],
        [EXAMPLE, "--", f"HF_TOKEN={SECRET}"],
        [EXAMPLE, "--", f"vllm serve x --api-key {SECRET}"],
        [EXAMPLE, "--", f"--port=1 --api-key {SECRET}"],
    ],
)
@pytest.mark.processes
def test_no_error_shows_a_secret(arguments, tmp_path):
    env = {"HF_ENDPOINT": f"http://me:{SECRET}@127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path), "CKPTFIX_DEBUG": "1"}
    done = run_cli("verify", *arguments, env=env | {"HF_HUB_OFFLINE": "0"})
    assert done.returncode in (2, 3) and SECRET not in done.stdout + done.stderr


def test_only_the_models_files_are_copied_and_the_rest_are_listed(copy, tmp_path, out):
    source = copy(GPTQ)
    with editing_json(source / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "own.Config"}
    kept = {"own.py": "from .helper import x", "helper.py": "x = 1", "LICENSE": "Apache", "chart.png": "png"}
    kept["README.md"] = "![](chart.png)"
    private = ["secrets.env", "hf_token.txt", "model.safetensors.part", "config.json.bak", "upload.py", "notes.md"]
    for name, text in (kept | dict.fromkeys(private, SECRET)).items():
        (source / name).write_text(text)
    (tmp_path / "id_rsa").write_text(SECRET)
    (source / ".git").mkdir()
    (source / ".git" / "config").write_text(SECRET)
    links = {"NOTICE": tmp_path / "id_rsa", "COPYING": source / ".git" / "config", "merges.txt": source / "secrets.env"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    report = ckptfix.convert(source, out)
    assert report.ok and named(report, "files-left-out") == {*private, *links}
    written = files_of(out)
    assert written.keys() >= {*kept, "tokenizer.json"}
    assert not any(SECRET.encode() in data or b"hf_token" in data for data in written.values())


def test_a_linked_template_is_served_and_its_absence_from_an_output_is_a_warning(engine, copy, tmp_path, out):
    source, entries = copy(EXAMPLE), set()
    (source / "chat_template.jinja").symlink_to(tmp_path / "fixed.jinja")
    for text in ("{{ messages }}", "{{ messages }}!"):
        (tmp_path / "fixed.jinja").write_text(text)
        entries.add(entry := Path(engine.serve_unchecked(source).checkpoint))
        assert (entry / "chat_template.jinja").read_text() == text
    assert len(entries) == 2 and "files-left-out" in codes(ckptfix.convert(source, out), "warning")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_nothing_becomes_more_readable_than_its_source(copy, out):
    source, mask = copy(GPTQ), os.umask(0o022)
    modes = {"model.safetensors": 0o640, "tokenizer.json": 0o600, "config.json": 0o600, "tokenizer_config.json": 0o644}
    for name, mode in modes.items():
        (source / name).chmod(mode)
    source.chmod(0o750)
    try:
        assert ckptfix.convert(source, out).ok
    finally:
        os.umask(mask)
    assert {name: mode_of(out / name) for name in modes} == modes
    assert (mode_of(out), mode_of(out / "ckptfix.json"), mode_of(out / "README.md")) == (0o750, 0o600, 0o600)


def test_a_hub_blob_is_never_linked(tmp_path, out):
    blobs, snapshot = tmp_path / "models--acme--model" / "blobs", tmp_path / "models--acme--model" / "snapshots" / "abc"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for number, (name, data) in enumerate(files_of(NEMOTRON).items()):
        (blobs / str(number)).write_bytes(data)
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    store = tmp_path / "blobs" / "7f"  # Where the client keeps the files that several repositories share.
    store.mkdir(parents=True)
    (store / "7f00").write_bytes((GPTQ / "tokenizer.json").read_bytes())
    (blobs / "shared").symlink_to(store / "7f00")
    (snapshot / "tokenizer.json").symlink_to("../../blobs/shared")
    report = ckptfix.convert(snapshot, out, link=True)
    assert "files-copied" in codes(report, "warning") and not named(report, "files-left-out")
    assert {file.stat().st_nlink for file in out.iterdir()} == {1}


@pytest.mark.parametrize(
    ("model", "file"), [(NEMOTRON, "model.safetensors"), (GPTQ, "model.safetensors"), (GPTQ, "tokenizer.json")]
)
def test_an_output_is_not_current_once_its_linked_source_is_edited(model, file, copy, out):
    path = copy(model) / file
    assert ckptfix.convert(path.parent, out, link=True).ok and ckptfix.convert(path.parent, out, link=True).current
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data.replace(b" ", b"\t", 1) if file.endswith(".json") else data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert codes(ckptfix.convert(path.parent, out, link=True)) == {"destination-stale"}
