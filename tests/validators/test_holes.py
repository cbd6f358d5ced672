"""Runs of zeros that a broken download leaves, and those that training and padding leave."""

import random

import pytest
import torch

import ckptfix
from tests.support import TRAINED_EXAMPLE, TRAINED_REFERENCE, codes, editing_json, editing_tensors
from tests.validators.checking import assert_found, assert_refused

TABLES = ["lm_head.weight", "model.embed_tokens.weight"]
EXPERTS, QUERY = "model.layers.5.mlp.experts.down_proj", "model.layers.5.self_attn.q_proj.weight"


def alarms_of(folder):
    report = ckptfix.verify(folder, vllm="none", forward=False)
    return codes(report) | codes(report, "warning")


@pytest.mark.parametrize("model", [TRAINED_EXAMPLE, TRAINED_REFERENCE])
@pytest.mark.parametrize("size", [1 << 16, 1 << 20])
def test_a_hole_anywhere_in_the_file_is_found_without_tokens(model, size, copy):
    shard = copy(model) / "model.safetensors"
    whole, draw = shard.read_bytes(), random.Random(0)
    for offset in (draw.randrange(1 << 17, len(whole) - size, 4096) for _ in range(8)):
        shard.write_bytes(whole[:offset] + bytes(size) + whole[offset + size :])
        assert not ckptfix.verify(shard.parent, vllm="none", forward=False).ok, offset


@pytest.mark.parametrize("name", [*TABLES, QUERY, EXPERTS])
@pytest.mark.parametrize(("start", "stop"), [(100 * 192 + 77, 103 * 192), (100 * 192, 108 * 192)])
def test_the_tensor_and_the_rows_are_named(name, start, stop, copy, out):
    with editing_tensors(folder := copy(TRAINED_REFERENCE)) as tensors:
        shift = 1800 * 192 * (name in TABLES)
        tensors[name].view(-1)[shift + start : shift + stop] = 0
    report = assert_found(folder, "zero-run", name)
    assert f"Rows {(shift + start) // 192} to {(shift + stop) // 192 - 1} " in report.findings[0].message
    assert_refused(folder, out, "zero-run")


def test_rows_of_tokens_that_are_never_used_are_no_fault(copy):
    folder = copy(TRAINED_REFERENCE)
    with editing_json(folder / "config.json") as config, editing_tensors(folder) as tensors:
        config["vocab_size"] += 64
        for name in TABLES:
            tensors[name] = torch.cat([tensors[name], torch.zeros_like(tensors[name][:64])])
            tensors[name][1500:1540] = 0
        tensors[TABLES[0]][2048:] = 0.01
        tensors[TABLES[1]][:20] = 0  # The special tokens, and single bytes.
        tensors[TABLES[1]][700::97] = 0
    assert alarms_of(folder) == set()


def test_dead_units_padding_and_pruning_are_no_fault(copy):
    generator = torch.Generator().manual_seed(0)
    with editing_tensors(folder := copy(TRAINED_REFERENCE)) as tensors:
        tensors[EXPERTS][0, torch.rand(128, generator=generator) < 0.8] = 0
        tensors[EXPERTS][1, 96:] = 0
        tensors[EXPERTS][1, :, 150:] = 0
        tensors[EXPERTS.replace("down", "gate_up")][1, :, 192:] = 0
        tensors[QUERY][torch.rand(256, 192, generator=generator) < 0.9] = 0
    assert alarms_of(folder) == set()


def test_the_last_rows_of_one_matrix_alone_are_not_padding(copy):
    with editing_tensors(folder := copy(TRAINED_REFERENCE)) as tensors:
        tensors[QUERY][128:] = 0
    assert_found(folder, "zero-run", QUERY)


def test_many_small_holes_in_the_head_are_not_a_pattern(copy):
    with editing_tensors(folder := copy(TRAINED_REFERENCE)) as tensors:
        tensors[TABLES[0]].view(-1, 6 * 64 * 4)[:, 250:550] = 0
    assert_found(folder, "zero-run", TABLES[0])


@pytest.mark.parametrize("target", ["nvfp4", "marlin", "cutlass", "humming", "mxfp4", "int8", "bf16"])
def test_a_padded_output_that_has_lost_its_manifest_is_sound(target, out):
    assert ckptfix.convert(TRAINED_EXAMPLE, out, to=target, pad_hidden=512, pad_intermediate=256, allow_lossy=True)
    (out / "ckptfix.json").unlink()
    assert alarms_of(out) == set()
