import json
import os
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptfix
from tests.support import (
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    codes,
    editing_json,
    editing_tensors,
    named,
    reshard,
    shared,
    tensors_of,
    verify_files,
)
from tests.validators.checking import assert_found, assert_refused, assert_repaired

INDEX, FIRST, LAST = (
    "model.safetensors.index.json",
    "model-00001-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4792272488\n"


@pytest.fixture
def sharded(copy):
    return reshard(copy(NEMOTRON))


@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("lfs-pointer", lambda data: POINTER),
        ("shard-invalid", lambda data: b"<!DOCTYPE html><html>401 Unauthorized</html>"),
        ("shard-invalid", lambda data: bytes(len(data))),
        ("shard-invalid", lambda data: data + b"more"),
        ("shard-truncated", lambda data: b""),
        ("shard-truncated", lambda data: data[:-100]),
        ("shard-truncated", lambda data: data[:500]),
    ],
)
def test_a_file_that_is_not_the_shard(code, damage, sharded, out):
    (sharded / FIRST).write_bytes(damage((sharded / FIRST).read_bytes()))
    assert_found(sharded, code, FIRST)
    assert_refused(sharded, out, code, allow_lossy=True)


def test_published_lfs_pointers():
    report = assert_found(shared("published/gpt-oss-20b"), "lfs-pointer", "model-00000-of-00002.safetensors")
    assert len(named(report, "lfs-pointer")) == 3


@pytest.mark.parametrize("link", [False, True])
def test_a_shard_that_is_absent_or_a_dangling_link(link, sharded, out):
    (sharded / FIRST).unlink()
    if link:
        (sharded / FIRST).symlink_to("../blobs/gone")
    assert_found(sharded, "shard-missing", FIRST)
    assert_refused(sharded, out, "shard-missing")


@pytest.mark.parametrize("edit", ["omit", "misplace", "omit a shard"])
def test_an_index_that_is_wrong_is_rebuilt(edit, sharded, out):
    name = next(iter(load_file(sharded / FIRST)))
    with editing_json(sharded / INDEX) as index:
        gone = [
            key
            for key, file in index["weight_map"].items()
            if key == name or (edit == "omit a shard" and file == FIRST)
        ]
        index["weight_map"] = {key: file for key, file in index["weight_map"].items() if key not in gone}
        index["weight_map"] |= {name: LAST} if edit == "misplace" else {}
    assert_found(sharded, "index-mismatch", name)
    assert_repaired(sharded, NEMOTRON, out)


def test_a_tensor_that_only_the_index_has(sharded, out):
    tensors = load_file(sharded / FIRST)
    name = next(name for name in tensors if name.endswith("proj.weight"))
    save_file({key: tensor.clone() for key, tensor in tensors.items() if key != name}, sharded / FIRST)
    assert_found(sharded, "index-mismatch", name)
    assert_refused(sharded, out, "tensor-missing")


def test_one_name_in_two_shards(sharded, out):
    name, tensor = next(iter(load_file(sharded / FIRST).items()))
    save_file(
        {**{k: v.clone() for k, v in load_file(sharded / LAST).items()}, name: torch.zeros_like(tensor)}, sharded / LAST
    )
    assert_found(sharded, "tensor-duplicate", name)
    assert_repaired(sharded, NEMOTRON, out)


@pytest.mark.parametrize(("filler", "code"), [(b"\0", "tensor-duplicate"), (b"\1", "tensor-ambiguous")])
def test_one_name_twice_in_a_header(filler, code, copy, out):
    shard, name = copy(EXAMPLE) / "model.safetensors", "model.norm.weight"
    data = shard.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    again = {name: {"dtype": "BF16", "shape": [192], "data_offsets": [len(data) - end, len(data) - end + 384]}}
    header = data[8:end].rstrip()[:-1] + b"," + json.dumps(again).encode()[1:]
    shard.write_bytes(struct.pack("<Q", len(header)) + header + data[end:] + filler * 384)
    assert_found(shard.parent, code, name)
    if code == "tensor-duplicate":
        assert_repaired(shard.parent, EXAMPLE, out)
    else:
        assert_refused(shard.parent, out, code)


@pytest.mark.parametrize(
    ("source", "dropped", "name"),
    [
        (NEMOTRON, "layers.3.mixer.experts.5.", "backbone.layers.3.mixer.experts.5.up_proj.weight"),
        (NEMOTRON, ".experts.", "backbone.layers.1.mixer.experts.0.down_proj.weight"),
        (
            NEMOTRON,
            "1.mixer.experts.2.up_proj.weight_scale_2",
            "backbone.layers.1.mixer.experts.2.up_proj.weight_scale_2",
        ),
        (GPTQ, "layers.1.mlp.experts.2.", "model.layers.1.mlp.experts.2.gate_proj.qweight"),
        (EXAMPLE, ".experts.", "model.layers.0.mlp.experts.gate_up_proj"),
        (EXAMPLE, "1.mlp.experts.down_proj_bias", "model.layers.1.mlp.experts.down_proj_bias"),
        (EXAMPLE, "0.self_attn.sinks", "model.layers.0.self_attn.sinks"),
    ],
)
def test_tensors_that_the_config_implies_are_absent(source, dropped, name, copy, out):
    folder = copy(source)
    with editing_tensors(folder) as tensors:
        for key in [key for key in tensors if dropped in key]:
            del tensors[key]
    assert_found(folder, "tensor-missing", name, quick=True)
    assert_refused(folder, out, "tensor-missing", allow_lossy=True)


def test_changed_bytes_are_found_by_hash(out, tmp_path):
    ckptfix.convert(EXAMPLE, out)
    with (out / "model.safetensors").open("r+b") as shard:
        shard.seek(-200_000, os.SEEK_END)
        shard.write(b"\x21" * 1024)
    (out / "generation_config.json").write_text("{}")
    report = assert_found(out, "hash-mismatch", "model.safetensors")
    assert "generation_config.json" in named(report, "side-file-changed")
    assert_refused(out, tmp_path / "again", "hash-mismatch", to="bf16")


def test_side_files_are_taken_from_the_reference(copy, out):
    source, reference = copy(NEMOTRON), copy(NEMOTRON, "reference")
    with editing_json(source / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}
    wanted = {
        "tokenizer.json": (GPTQ / "tokenizer.json").read_text(),
        "chat_template.jinja": "{{ messages }}",
        "configuration_nemotron_h.py": "raise SystemExit",
    }
    for name, text in wanted.items():
        assert_found(source, "side-file-missing", name, "warning")
        (reference / name).write_text(text)
    assert_repaired(source, NEMOTRON, out, reference=reference)
    assert {name: (out / name).read_text() for name in wanted} == wanted
    assert "side-file-missing" not in codes(verify_files(out), "warning")


def test_the_tool_call_stop_token_is_added(copy, out):
    folder = copy(EXAMPLE)
    (folder / "generation_config.json").write_text('{"eos_token_id": [200002, 199999], "do_sample": true}')
    assert_found(folder, "stop-token-missing", "generation_config.json", "warning")
    assert_repaired(folder, EXAMPLE, out)
    assert json.loads((out / "generation_config.json").read_text()) == {
        "eos_token_id": [200002, 199999, 200012],
        "do_sample": True,
    }


def _windows_json(folder):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1).replace(
            '{\n   "__float__": "Infinity"\n  }', "Infinity"
        )
        path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert b"__float__" not in (folder / "config.json").read_bytes()


def _hub_cache(folder):
    (folder.parent / "blobs").mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(folder.parent / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")


def _clutter(folder):
    for name in (
        "original/model.safetensors",
        "metal/model.bin",
        ".git/HEAD",
        ".cache/x.lock",
        f"._{FIRST}",
        "._config.json",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"\0\5\26\7")


def _numbered_from_zero(folder):
    (folder / LAST).rename(folder / "model-00000-of-00002.safetensors")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(LAST, "model-00000-of-00002.safetensors"))


def _older_config(folder):
    with editing_json(folder / "config.json") as config:
        del config["layers_block_type"]
        config |= {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4}


def _scalars_as_vectors(folder):
    with editing_tensors(folder) as tensors:
        tensors |= {name: tensor[None] for name, tensor in tensors.items() if not tensor.ndim}


def _read_only(folder):
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)


@pytest.mark.parametrize(
    "habit", [_windows_json, _hub_cache, _clutter, _numbered_from_zero, _older_config, _scalars_as_vectors, _read_only]
)
def test_what_is_no_fault(habit, copy, out):
    folder = reshard(copy(NEMOTRON, "мой [model] 模型"))
    habit(folder)
    assert verify_files(folder / "config.json").findings == verify_files(folder).findings
    assert {item.code for item in verify_files(folder, vllm="none").findings} == {"side-file-missing"}
    assert assert_repaired(folder, NEMOTRON, out).changed == (habit is _windows_json)
    assert tensors_of(out).keys() == tensors_of(NEMOTRON).keys()
    assert all(json.loads(path.read_text()) for path in out.glob("*.json"))
    assert not [path for path in out.iterdir() if path.is_dir() or path.is_symlink() or path.name.startswith(".")]
