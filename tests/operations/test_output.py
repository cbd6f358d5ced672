"""DST appears whole or not at all, whatever happens on the way, and the source is never touched."""

import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from itertools import product

import pytest

import ckptfix
from ckptfix.storage import staging
from ckptfix.storage.header import encode_entries
from tests.sabotage import sabotage
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    ROOT,
    cli_command,
    codes,
    editing_tensors,
    files_of,
    run_cli,
    run_forked,
    run_json,
    sample,
    verify_files,
)

SHARDED = ("--max-shard-size", "500kB", "--workers", "1")
AFTER_A_SHARD = "3:replace"  # The first two name a shard and its receipt.


def sabotaged(how, at, *arguments):
    return [sys.executable, "-m", "tests.sabotage", how, str(at), "convert", *map(str, arguments)]


def run_sabotaged(how, at, *arguments):
    return run_forked("convert", *arguments, before=lambda: sabotage(how, str(at)))


def visible(folder):
    return (
        {name: data for name, data in files_of(folder).items() if not name.startswith(".")} if folder.exists() else {}
    )


def leftovers(folder):
    return [*folder.parent.glob(".*"), *folder.glob(".*")]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """An earlier conversion, and the one that the tests ask for."""
    folder = tmp_path_factory.mktemp("outputs")
    ckptfix.convert(EXAMPLE, folder / "old", to="cutlass", max_shard_size="700kB")
    ckptfix.convert(EXAMPLE, folder / "new", max_shard_size="500kB")
    return folder / "old", files_of(folder / "new")


def prepare(situation, out, old):
    shutil.rmtree(out.parent, ignore_errors=True)
    out.parent.mkdir()
    if "force" in situation:
        shutil.copytree(old, out)
    if "volume" in situation:
        (out / "lost+found").mkdir(parents=True)
    return visible(out)


@pytest.mark.parametrize(
    ("how", "situation"), sample(product(["kill", "ENOSPC"], ["fresh", "force", "volume", "volume, force"]), 1, 3, 4, 6)
)
def test_a_failure_at_any_stage_leaves_nothing_half_done_and_a_rerun_gives_the_same_bytes(
    how, situation, outputs, tmp_path
):
    (old, wanted), out = outputs, tmp_path / "parent" / "out"
    arguments = (EXAMPLE, out, "--force", *SHARDED)
    prepare(situation, out, old)
    calls = run_sabotaged("count", 0, *arguments).stderr.count("call ")
    chooser = random.Random(how + situation)
    every = os.environ.get("CKPTFIX_EVERY_CALL")
    for at in (
        range(1, calls + 1)
        if every
        else [*chooser.sample(range(1, calls - 14), 2), *chooser.sample(range(calls - 14, calls), 3)]
    ):
        before = prepare(situation, out, old)
        failed, after = run_sabotaged(how, at, *arguments), visible(out)
        assert "Traceback" not in failed.stderr
        assert failed.returncode in ((-signal.SIGKILL,) if how == "kill" else (3, 0))
        assert after == wanted or failed.returncode != 0
        # On a volume the files move one by one, and until config.json has, nothing can load them.
        assert after in (before, wanted) or ("volume" in situation and "config.json" not in after), at
        assert ckptfix.convert(EXAMPLE, out, max_shard_size="500kB", force=True).ok
        assert visible(out) == wanted, at
        assert leftovers(out) == [], at


@pytest.mark.parametrize(("how", "code"), [("TERM", 143), ("INT", 130), ("EIO", 3)])
def test_a_stop_says_how_to_go_on_and_the_rerun_resumes(how, code, outputs, out):
    stopped = run_sabotaged(how, AFTER_A_SHARD, EXAMPLE, out, *SHARDED, "--json")
    assert stopped.returncode == code and not out.exists()
    assert "again" in json.loads(stopped.stdout)["findings"][0]["fix"]
    finished = {path.name: path.stat().st_ino for path in out.parent.glob(".*/files/*.safetensors")}
    assert finished and "Resuming" in run_cli("convert", EXAMPLE, out, *SHARDED).stderr
    assert files_of(out) == outputs[1]
    assert finished == {name: (out / name).stat().st_ino for name in finished}


def _change_one_weight(folder):
    shard = folder / "model.safetensors"
    before, data = shard.stat(), bytearray(shard.read_bytes())
    data[data.index(b"}}") + 60_000] ^= 1
    shard.write_bytes(data)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_source_that_changed_between_runs_is_not_resumed(copy, out, tmp_path):
    source = copy(EXAMPLE)
    run_sabotaged("kill", AFTER_A_SHARD, source, out, *SHARDED)
    _change_one_weight(source)
    assert "Resuming" not in run_cli("convert", source, out, *SHARDED).stderr
    ckptfix.convert(source, tmp_path / "clean", max_shard_size="500kB")
    assert files_of(out) == files_of(tmp_path / "clean")


def test_a_source_that_changes_during_the_run_is_not_committed(copy, out, monkeypatch):
    source, write = copy(EXAMPLE), staging.write_file
    monkeypatch.setattr(staging, "write_file", lambda *arguments: (_change_one_weight(source), write(*arguments))[1])
    with pytest.raises(ckptfix.CkptfixError, match="source-changed"):
        ckptfix.convert(source, out)
    assert not out.exists() and leftovers(out) == []


def test_data_is_synced_before_it_is_committed(out):
    calls = [
        line.split()[2]
        for line in run_sabotaged("count", 0, EXAMPLE, out).stderr.splitlines()
        if line.startswith("call")
    ]
    renames = [place for place, call in enumerate(calls) if call in ("rename", "replace")]
    assert len(renames) > 4 and all(calls[place - 1] == calls[place + 1] == "fsync" for place in renames)


def test_free_space_is_checked_before_the_first_write(out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 10**9, 1000))
    monkeypatch.setattr(os, "pwrite", pytest.fail)
    with pytest.raises(ckptfix.CkptfixError, match=r"disk-full.*1,000 are free") as failure:
        ckptfix.convert(EXAMPLE, out)
    assert failure.value.exit_code == 3 and list(out.parent.iterdir()) == []


@pytest.mark.parametrize("volume", [False, True])
@pytest.mark.processes
def test_replicas_wait_for_the_holder_and_outlive_it(volume, outputs, out):
    if volume:
        (out / "lost+found").mkdir(parents=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen(sabotaged("hang", AFTER_A_SHARD, EXAMPLE, out, *SHARDED), **pipes) as holder:
        try:
            assert holder.stderr.readline() == "hanging\n"
            replicas = [
                subprocess.Popen(cli_command("convert", EXAMPLE, out, *SHARDED, "--json"), **pipes) for _ in range(3)
            ]
            assert all("Waiting" in replica.stderr.readline() for replica in replicas)
        finally:
            holder.kill()
    reports = [json.loads(replica.communicate(timeout=120)[0]) for replica in replicas]
    assert sorted((report["ok"], report["current"]) for report in reports) == [
        (True, False),
        (True, True),
        (True, True),
    ]
    assert visible(out) == outputs[1] and leftovers(out) == []


@pytest.mark.parametrize(("source", "target"), [(EXAMPLE, "marlin"), (GPTQ, "int4"), (NEMOTRON, "int8")])
def test_the_bytes_do_not_depend_on_the_workers(source, target, tmp_path):
    for workers in (1, 5):
        ckptfix.convert(source, tmp_path / str(workers), to=target, workers=workers, max_shard_size="1MB")
    assert files_of(tmp_path / "1") == files_of(tmp_path / "5")


def test_a_current_destination_is_left_alone(copy, out):
    source = copy(EXAMPLE)
    first = ckptfix.convert(source, out, tp=2)
    written = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    again = [
        ckptfix.convert(source, out, tp=2, force=True),
        ckptfix.convert(copy(EXAMPLE, "downloaded again"), out, tp=2),
    ]
    for report in again:
        assert report.current and (report.serve, report.steps) == (first.serve, first.steps)
        assert [(item.message, item.how_to_fix) for item in report.findings] == [
            (item.message, item.how_to_fix) for item in first.findings
        ]
    assert written == {path: path.stat().st_mtime_ns for path in out.iterdir()}


def revise_recipe(monkeypatch, revision):
    for module in ("destination", "request"):
        monkeypatch.setattr(f"ckptfix.operations.{module}.RECIPE_REVISION", revision)


@pytest.mark.parametrize("change", ["options", "deployment", "source", "output", "recipe"])
def test_a_stale_destination_needs_force(change, copy, out, monkeypatch):
    source = copy(EXAMPLE)
    ckptfix.convert(source, out)
    options = {"options": {"gate_up": "up-first"}, "deployment": {"no_plugin": True}}.get(change, {})
    if change in ("source", "output"):
        (out / "ckptfix.json").touch()
        _change_one_weight(source if change == "source" else out)
    if change == "recipe":
        revise_recipe(monkeypatch, 1000)
        assert ckptfix.convert(source, out).current  # A new recipe that gives the same bytes makes nothing stale.
        revise_recipe(monkeypatch, 1001)
        monkeypatch.setattr("ckptfix.storage.plan.encode_entries", lambda tensors: encode_entries(tensors) + b"\n")
    (out / "notes.txt").write_text("mine")
    before = files_of(out)
    assert codes(ckptfix.convert(source, out, **options)) == {"destination-stale"}
    assert files_of(out) == before
    assert not ckptfix.convert(source, out, force=True, **options).current
    assert verify_files(out).ok and (out / "notes.txt").read_text() == "mine"


def test_a_refused_replacement_keeps_the_old_output(copy, out):
    source = copy(EXAMPLE)
    ckptfix.convert(source, out)
    before = files_of(out)
    with editing_tensors(source) as tensors:
        tensors["model.layers.0.mlp.experts.down_proj_weight_scale_2"] *= 2
    assert codes(ckptfix.convert(source, out, force=True, reference=EXAMPLE)) == {"scale-factor"}
    assert files_of(out) == before and leftovers(out) == []


def test_a_folder_that_ckptfix_did_not_write_is_never_replaced(copy):
    precious = copy(NEMOTRON, "precious")
    assert codes(ckptfix.convert(EXAMPLE, precious, force=True)) == {"destination-occupied"}
    assert files_of(precious) == files_of(NEMOTRON) and leftovers(precious) == []


@pytest.mark.parametrize("place", ["source", "source/inner", ".", "link/inner", "source/config.json"])
def test_dst_may_not_overlap_the_source(place, copy, tmp_path):
    source = copy(EXAMPLE)
    (tmp_path / "link").symlink_to(source)
    code, report = run_json("convert", source, tmp_path / place, "--force")
    assert (code, report["findings"][0]["code"]) == (2, "usage")
    assert files_of(source) == files_of(EXAMPLE)


def test_permissions_follow_the_umask_and_side_files_come_along(out):
    assert run_forked("convert", GPTQ, out, before=lambda: os.umask(0o027)).returncode == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o640}
    assert stat.S_IMODE(out.stat().st_mode) == 0o750
    assert (out / "tokenizer.json").read_bytes() == (GPTQ / "tokenizer.json").read_bytes()


def test_a_dry_run_writes_nothing_and_knows_the_sizes(out):
    plan = ckptfix.convert(GPTQ, out, dry_run=True, max_shard_size="500kB")
    assert list(out.parent.iterdir()) == []
    ckptfix.convert(GPTQ, out, max_shard_size="500kB")
    sizes = {path.name: path.stat().st_size for path in out.iterdir() if path.name != "ckptfix.json"}
    assert {file.name: file.size for file in plan.files} == sizes and plan.output_bytes == sum(sizes.values())
