"""The header, index and config readers on damaged input, and the lazy arrays against numpy."""

import json
import os
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptfix
from ckptfix.context import available_cpus
from ckptfix.findings import Refusal
from ckptfix.storage import limits
from ckptfix.storage.arrays import Shard, Stored, join_rows, pad, stack
from ckptfix.storage.documents import parse_document
from tests import fuzz
from tests.support import (
    EXAMPLE,
    NEMOTRON,
    assert_same_model,
    codes,
    editing_json,
    editing_tensors,
    reshard,
    sample,
    verify_files,
)

seeded = settings(derandomize=True, deadline=None, database=None)
ENTRY = '"t":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}'


def shard(header, data=bytes(8)):
    header = header if isinstance(header, bytes) else header.encode("utf-8", "surrogatepass")
    return struct.pack("<Q", len(header)) + header + data


MALFORMED = {
    "no object": shard("[]"),
    "not JSON": shard("{" + ENTRY),
    "not UTF-8": shard(b'{"\xff":1}'),
    "lone surrogate": shard("{" + ENTRY.replace('"t"', r'"\ud800"') + "}"),
    "no object after many spaces": shard(" " * 80 + "[]"),
    "half a byte": shard("{" + ENTRY.replace("F32", "F4").replace("[2]", "[17]") + "}"),
    "trailing NUL": shard("{" + ENTRY + "}\0"),
    "unknown dtype": shard("{" + ENTRY.replace("F32", "F31") + "}"),
    "negative size": shard("{" + ENTRY.replace("[2]", "[-2,-1]") + "}"),
    "minus zero": shard("{" + ENTRY.replace("[0,", "[-0,") + "}"),
    "fractional size": shard("{" + ENTRY.replace("[2]", "[2.0]") + "}"),
    "boolean size": shard("{" + ENTRY.replace("[2]", "[2,true]") + "}"),
    "overflowing size": shard("{" + ENTRY.replace("[2]", "[4294967296,4294967296,0]").replace("8]", "0]") + "}", b""),
    "range and shape differ": shard("{" + ENTRY.replace("[2]", "[3]") + "}"),
    "gap": shard("{" + ENTRY.replace("[0,8]", "[4,12]") + "}", bytes(12)),
    "overlap": shard("{" + ENTRY + "," + ENTRY.replace('"t"', '"u"') + "}"),
    "repeated field": shard("{" + ENTRY.replace('"shape"', '"dtype":"F32","shape"') + "}"),
    "metadata not text": shard('{"__metadata__":{"a":1},' + ENTRY + "}"),
    "metadata twice": shard('{"__metadata__":{},"__metadata__":{},' + ENTRY + "}"),
    "header past the end": struct.pack("<Q", 1000) + b"{}",
    "header of an exabyte": struct.pack("<Q", 1 << 60) + b"{}",
    "deep nesting": shard('{"a":' + "[" * 100_000 + "]" * 100_000 + "}"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_header_is_refused_with_the_files_name(name):
    with pytest.raises(Refusal) as refusal:
        fuzz.parse_shard(MALFORMED[name])
    assert refusal.value.findings[0].where[0] == "fuzz.safetensors"


@pytest.mark.parametrize("padding", ["", " ", "\n" + " " * 80])
def test_the_header_that_they_were_made_from_is_read(padding):
    assert [tensor.shape for tensor in fuzz.parse_shard(shard(padding + "{" + ENTRY + "}  "))] == [(2,)]


def test_codes_stored_as_f4_are_read_as_their_bytes(copy):
    folder = copy(NEMOTRON)
    with editing_tensors(folder) as tensors:
        packed = [name for name, tensor in tensors.items() if tensor.dtype == torch.uint8]
        tensors |= {name: tensors[name].view(torch.float4_e2m1fn_x2) for name in packed}
    assert packed and verify_files(folder, vllm="none").ok
    assert_same_model(folder, NEMOTRON)


@settings(seeded, max_examples=1500)
@given(st.binary(max_size=12))
def test_no_shard_is_accepted_that_safetensors_rejects(data):
    fuzz.check_header(data)


@pytest.mark.parametrize("source", sample(range(len(fuzz.SOURCES)), 0, 3))
def test_any_config_or_index_gives_a_report(source, tmp_path):
    target = fuzz.DocumentTarget(tmp_path, source)
    outcomes = {target.check(np.random.default_rng(seed).bytes(12)) for seed in range(16 * source, 16 * source + 16)}
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "file", ["../outside.safetensors", "/etc/passwd", "sub/../../x.safetensors", "..\\x.safetensors"]
)
def test_an_index_cannot_point_outside(file, copy):
    folder = reshard(copy(EXAMPLE))
    with editing_json(folder / "model.safetensors.index.json") as index:
        index["weight_map"]["lm_head.weight"] = file
    assert codes(verify_files(folder)) == {"index-unsafe"}


def test_a_config_cannot_make_us_read_or_write_outside(copy, tmp_path, out):
    folder = copy(EXAMPLE)
    (tmp_path / "secret.py").write_text("secret")
    with editing_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "../secret.Config", "AutoModel": f"{tmp_path}/secret.Model"}
    assert ckptfix.convert(folder, out, reference=copy(EXAMPLE, "reference")).ok
    assert [path.name for path in tmp_path.rglob("*.py")] == ["secret.py"]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_hidden_layers": 10**9},
        {"num_local_experts": 10**7},
        {"hidden_size": 10**30},
        {"num_hidden_layers": 1000, "num_local_experts": 10**6},
    ],
)
def test_absurd_sizes_are_refused(settings, copy):
    folder = copy(EXAMPLE)
    with editing_json(folder / "config.json") as config:
        config |= settings
    assert codes(verify_files(folder)) == {"limit-exceeded"}


@pytest.mark.parametrize(
    "text", ['{"a":' * 65 + "1" + "}" * 65, '{"a":[' + "[]," * limits.JSON_CONTAINERS + "[]]}"], ids=["deep", "wide"]
)
def test_json_past_the_limits_is_refused(text):
    with pytest.raises(Refusal, match="limit-exceeded"):
        parse_document(text.encode(), "config.json")


def test_brackets_in_strings_are_not_nesting():
    document = {"template": '{{ "[" * \\ ' * 200, "empty": ""}
    assert parse_document(json.dumps(document).encode("utf-16"), "tokenizer_config.json") == document


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    values, path = np.arange(12 * 10, dtype=np.int32).reshape(12, 10), tmp_path_factory.mktemp("arrays") / "bytes"
    path.write_bytes(values.tobytes())
    return Stored("t", Shard("bytes", path), 0, "I32", values.shape), values


cuts = st.builds(slice, st.integers(0, 1), st.none() | st.integers(2, 14), st.integers(1, 2))


@seeded
@given(st.lists(st.sampled_from(["T", "pad", "interleave", "concatenate"]) | st.tuples(cuts, cuts), max_size=5))
def test_lazy_arrays_agree_with_numpy(stored, steps):
    array, values = stored
    for step in steps:
        half = len(values) // 2
        if min(values.shape) < 2:
            break
        if step == "T":
            array, values = array.T, values.T
        elif step == "pad":
            array, values = (
                pad(array, (len(values) + 4, values.shape[1] + 1), 7),
                np.pad(values, ((0, 4), (0, 1)), constant_values=7),
            )
        elif step == "interleave":
            array, values = join_rows(array[0 : 2 * half : 2], array[1 : 2 * half : 2], True), values[: 2 * half]
        elif step == "concatenate":
            array, values = (
                join_rows(array[half : 2 * half], array[:half], False),
                np.concatenate([values[half : 2 * half], values[:half]]),
            )
        else:
            array, values = array[step], values[step]
    np.testing.assert_array_equal(array.read(), values)
    assert b"".join(piece.read().tobytes() for piece in array.pieces(50)) == values.tobytes()


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("added", [0, 3])
def test_interleaved_rows_are_parted_in_either_order(stored, first, added):
    array, values = stored
    halves = [pad(array.T[start::2], (5 + added, 12), 7) for start in (first, 1 - first)]
    wanted = [np.pad(values.T[start::2], ((0, added), (0, 0)), constant_values=7) for start in (first, 1 - first)]
    np.testing.assert_array_equal(join_rows(*halves, interleave=False).read(), np.concatenate(wanted))


@pytest.mark.parametrize("shard_size", ["5GB", "1MB"])
def test_the_index_is_the_json_that_earlier_releases_wrote(out, shard_size):
    """Or a rerun would find their outputs stale."""
    assert ckptfix.convert(NEMOTRON, out, max_shard_size=shard_size).ok
    text = (out / "model.safetensors.index.json").read_text()
    assert text == json.dumps(json.loads(text), indent=2) + "\n"
    assert (len(set(json.loads(text)["weight_map"].values())) > 1) == (shard_size == "1MB")


def test_undoing_a_split_gives_the_stored_bytes_back(stored):
    array, _ = stored
    assert join_rows(array.T[0::2], array.T[1::2], interleave=True).T is array
    assert isinstance(stack([array[row] for row in range(12)]), Stored)


@pytest.mark.skipif(not hasattr(os, "copy_file_range"), reason="this Python was built without copy_file_range")
def test_unchanged_bytes_keep_their_place_in_a_block_and_are_copied_by_the_kernel(out, monkeypatch):
    copied, real = [], os.copy_file_range
    monkeypatch.setattr(os, "copy_file_range", lambda *arguments: copied.append(arguments[2:]) or real(*arguments))
    assert not ckptfix.convert(NEMOTRON, out).changed
    assert sum(count for count, _, _ in copied) > 0.95 * (NEMOTRON / "model.safetensors").stat().st_size
    assert all(source % 4096 == target % 4096 == 0 for _, source, target in copied)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_default_workers_follow_the_cpu_quota(files, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    for name, text in {**files, "membership": "0::/pod/box\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path, tmp_path / "membership") == cpus
