"""An entry of serve's cache is named by its content, never changes, and is dropped only when no server holds it."""

import os
import shutil
from pathlib import Path

import pytest

import ckptfix
from ckptfix.storage.staging import locked_staging
from tests.support import EXAMPLE, GPTQ, editing_tensors, files_of


def export_anew(folder, value):
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"][0] = value


def test_a_new_export_at_the_same_path_gets_an_entry_of_its_own(engine, copy):
    source = copy(EXAMPLE)
    export_anew(source, 2)
    first = Path(engine.serve_unchecked(source, link=True).checkpoint)
    before = files_of(first)
    export_anew(source, 3)
    second = engine.serve_unchecked(source)
    assert second.converted and second.checkpoint != str(first) and files_of(first) == before
    export_anew(source, 2)
    (source / "train.log").write_text("not part of the model")
    again = engine.serve_unchecked(source)
    assert (again.converted, again.checkpoint) == (False, str(first))
    assert {file.stat().st_nlink for file in first.iterdir()} == {1}


def test_an_edit_that_keeps_the_size_and_time_is_seen(engine, copy):
    shard = copy(EXAMPLE) / "model.safetensors"
    first, status = engine.serve_unchecked(shard.parent), shard.stat()
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x11")
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert engine.serve_unchecked(shard.parent).checkpoint != first.checkpoint


def test_a_damaged_entry_is_passed_over_and_not_rewritten(engine):
    first = Path(engine.serve_unchecked(EXAMPLE).checkpoint)
    (first / "model.safetensors").write_bytes(b"damaged")
    second = engine.serve_unchecked(EXAMPLE)
    assert second.ok and second.checkpoint != str(first) and (first / "model.safetensors").read_bytes() == b"damaged"


def test_the_entry_used_longest_ago_goes_first(engine, copy):
    source, entries = copy(EXAMPLE), {}
    for value in (1, 2, 1, 3):
        export_anew(source, value)
        size = int(2.5 * (source / "model.safetensors").stat().st_size)
        entries[value] = Path(engine.serve_unchecked(source, cache_size=size).checkpoint)
    assert {value for value, entry in entries.items() if entry.exists()} == {1, 3}


def test_an_entry_is_kept_while_an_engine_that_took_over_the_process_runs(engine):
    (engine.cache / "mine").mkdir(parents=True)
    shutil.copy(GPTQ / "model.safetensors", engine.cache / "mine")
    engine.acts_as("silent")
    with engine.start(EXAMPLE, "--no-probe", "--no-forward") as process:
        held = Path(engine.notes()["arguments"][1])
        engine.acts_as("0")
        other = Path(engine.serve_unchecked(GPTQ, cache_size=1).checkpoint)
        assert held.exists() and other.exists()
        process.kill()
    engine.serve_unchecked(GPTQ, cache_size=1)
    assert {path.name for path in engine.cache.iterdir()} == {".records", "mine", other.name}


def test_wait_bounds_the_wait_for_another_replica(engine):
    entry = Path(engine.serve_unchecked(EXAMPLE, dry_run=True).checkpoint)
    with locked_staging(entry), pytest.raises(ckptfix.CkptfixError, match="--wait"):
        engine.serve_unchecked(EXAMPLE, wait=0.2)
    assert engine.serve_unchecked(EXAMPLE).checkpoint == str(entry)
