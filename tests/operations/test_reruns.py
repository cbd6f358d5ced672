"""Whatever has happened to DST: a dry run foresees the run, "current" means verified, and the user loses nothing."""

import json
import os
import shutil
import stat
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import ckptfix
from ckptfix.operations import rerun
from ckptfix.storage import limits
from ckptfix.validators import checks, hashes
from tests.support import (
    EXAMPLE,
    GPTQ,
    REFERENCE,
    codes,
    editing_json,
    editing_tensors,
    files_of,
    named,
    verify_files,
    writable_copy,
)

MINE = "my own words"


def overwrite_16_kb(out):
    shard = next(out.glob("*.safetensors"))
    before = shard.stat()
    with shard.open("r+b") as stream:
        stream.seek(before.st_size // 2)
        stream.write(b"\x11" * 16_000)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def copied(out, how=shutil.copyfile):
    out.rename(aside := out.with_name("aside"))
    shutil.copytree(aside, out, copy_function=how)


def set_in_config(out, key, value):
    with editing_json(out / "config.json") as config:
        config[key] = value


def noise_in(folder):
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("down_proj")]:
            noise = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0))
            tensors[name] = (noise * tensors[name].float().std()).to(tensors[name].dtype)
    return folder


def both_gain(source, out, name):
    (source / name).write_text("the source's")
    return out / name


@dataclass(frozen=True)
class Case:
    """What happens after a first conversion, and the errors of the rerun without and with --force."""

    change: object
    error: str | None = "destination-stale"
    forced_error: str | None = None
    source: object = EXAMPLE
    first: dict = field(default_factory=dict)
    again: dict = field(default_factory=dict)


def harmless(change, **others):
    return Case(change, None, **others)


STRAY = json.dumps({"quantization": {"quant_algo": "NVFP4"}, "note": MINE})
CASES = {
    "nothing": harmless(lambda source, out: None),
    "copied": harmless(lambda source, out: copied(out)),
    "manifest touched": harmless(lambda source, out: (out / "ckptfix.json").touch()),
    "notes added": harmless(lambda source, out: (out / "notes.txt").write_text(MINE)),
    "sampling edited": harmless(
        lambda source, out: (out / "generation_config.json").write_text(
            (out / "generation_config.json").read_text().replace("{", f'{{"note": "{MINE}",', 1)
        )
    ),
    "overwritten": Case(lambda source, out: overwrite_16_kb(out)),
    "overwritten, manifest touched": Case(lambda source, out: (overwrite_16_kb(out), (out / "ckptfix.json").touch())),
    "overwritten, cp -r": Case(lambda source, out: (overwrite_16_kb(out), copied(out))),
    "overwritten, cp -a": Case(lambda source, out: (overwrite_16_kb(out), copied(out, shutil.copy2))),
    "shard gone": Case(lambda source, out: next(out.glob("*.safetensors")).unlink()),
    "stray quantization file": Case(
        lambda source, out: (out / "hf_quant_config.json").write_text(STRAY), first={"to": "bf16"}
    ),
    "corrupt generation config": Case(lambda source, out: (out / "generation_config.json").write_text("{")),
    "emptied tokenizer": Case(lambda source, out: (out / "tokenizer.json").write_text(""), source=GPTQ),
    "top-k edited": Case(lambda source, out: set_in_config(out, "num_experts_per_tok", 1)),
    "other options": Case(lambda source, out: None, again={"to": "bf16"}),
    "another source": Case(lambda source, out: (shutil.rmtree(source), writable_copy(GPTQ, source))),
    "source gains my file's name": Case(
        lambda source, out: both_gain(source, out, "LICENSE").write_text(MINE), forced_error="destination-occupied"
    ),
    "source gains my folder's name": Case(
        lambda source, out: (both_gain(source, out, "LICENSE").mkdir(), (out / "LICENSE" / "a").write_text(MINE)),
        forced_error="destination-occupied",
    ),
    "manifest damaged": Case(
        lambda source, out: (out / "ckptfix.json").write_text("[]"), "manifest-invalid", "manifest-invalid"
    ),
    "a good reference": harmless(lambda source, out: None, again={"reference": REFERENCE}),
}


def outcome(report):
    return report.ok, report.current, codes(report), report.target, report.files


def count_of_mine(out):
    return sum(MINE.encode() in data for data in files_of(out).values())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_dry_run_foresees_the_run_and_what_is_current_passes_verify(case, copy, out):
    source = copy(case.source)
    assert ckptfix.convert(source, out, **case.first).ok
    case.change(source, out)
    mine = count_of_mine(out)
    for force, error in ((False, case.error), (True, case.forced_error)):
        before, options = files_of(out), {**case.first, **case.again, "force": force}
        foreseen = ckptfix.convert(source, out, dry_run=True, **options)
        assert files_of(out) == before
        report = ckptfix.convert(source, out, **options)
        assert outcome(foreseen) == outcome(report)
        assert (codes(report), report.current) == ({error} - {None}, case.error is None)
        assert verify_files(out).ok if report.ok else files_of(out) == before
        assert count_of_mine(out) == mine


def test_a_rerun_hashes_the_weights_only_where_they_may_have_changed(out, monkeypatch):
    ckptfix.convert(EXAMPLE, out)
    monkeypatch.setattr(hashes, "hash_file", hash_file := mock.Mock(wraps=hashes.hash_file))

    def hashes_weights():
        hash_file.reset_mock()
        assert ckptfix.convert(EXAMPLE, out).current
        return any(call.args[0].suffix == ".safetensors" for call in hash_file.call_args_list)

    assert not hashes_weights()
    copied(out)
    assert [hashes_weights(), hashes_weights()] == [True, False]


@pytest.mark.parametrize(("change", "is_current"), [({}, True), ({"use_cache": False}, False)])
def test_an_earlier_recipes_config_is_compared_by_what_it_says(change, is_current, out):
    ckptfix.convert(GPTQ, out, tp=2)
    config = out / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change, sort_keys=True))
    with editing_json(out / "ckptfix.json") as manifest:
        manifest["recipe_revision"] = 1
        manifest["files"]["config.json"] = {"size": config.stat().st_size, "xxh3_128": hashes.hash_file(config)}
    assert ckptfix.convert(GPTQ, out, tp=2).current == is_current


def test_a_read_only_destination_is_current_and_compared(out):
    ckptfix.convert(EXAMPLE, out)
    for path in (*out.iterdir(), out):
        path.chmod(path.stat().st_mode & ~0o222)
    before = files_of(out)
    report = ckptfix.convert(EXAMPLE, out, reference=REFERENCE)
    assert report.current and report.comparison and files_of(out) == before
    out.chmod(0o755)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("was_compared", [False, True])
def test_a_rerun_compares_with_a_reference_that_is_new_or_has_changed(was_compared, dry_run, copy, out):
    reference = copy(REFERENCE)
    ckptfix.convert(EXAMPLE, out, reference=reference if was_compared else None)
    report = ckptfix.convert(EXAMPLE, out, reference=noise_in(reference), dry_run=dry_run)
    assert codes(report) == {"weights-differ"} and not report.current


def test_the_last_comparison_is_kept_and_not_made_again(out, monkeypatch):
    ckptfix.convert(EXAMPLE, out)
    compared = ckptfix.convert(EXAMPLE, out, reference=REFERENCE).comparison
    assert compared.matrices and not ckptfix.convert(EXAMPLE, out, reference=REFERENCE, min_cosine=0.99999).ok
    monkeypatch.setattr(rerun, "compare_output", pytest.fail)
    kept = ckptfix.convert(EXAMPLE, out, reference=REFERENCE).comparison
    assert (kept.matrices, kept.worst) == (compared.matrices, compared.worst)
    assert kept.min_cosine == pytest.approx(compared.min_cosine, abs=1e-5)


def test_a_guessed_repair_is_reported_from_then_on(copy, out, tmp_path):
    source = copy(EXAMPLE)
    with editing_tensors(source) as tensors:
        tensors["model.layers.0.mlp.experts.down_proj_weight_scale"].view(torch.uint8)[0, 0, 0] = 0x7F
    first = ckptfix.convert(source, out, allow_lossy=True)
    (guess,) = [item.code for item in first.findings if "guess" in item.fix]
    ckptfix.convert(out, tmp_path / "next", to="bf16")
    for report in (ckptfix.convert(source, out, allow_lossy=True), *map(ckptfix.verify, (out, tmp_path / "next"))):
        assert report.ok and guess in codes(report, "warning")


def test_a_dry_run_does_not_scan_the_scales(out, monkeypatch):
    monkeypatch.setattr(checks, "scan_values", scan := mock.Mock(wraps=checks.scan_values))
    plan = ckptfix.convert(EXAMPLE, out, dry_run=True)
    assert plan.ok and not scan.called and any("scales" in text for text in plan.not_checked)
    assert ckptfix.convert(EXAMPLE, out).ok and scan.called


@pytest.mark.parametrize("has_my_file", [False, True])
def test_force_keeps_the_mode_of_dst(has_my_file, out):
    ckptfix.convert(EXAMPLE, out)
    out.chmod(0o700)
    if has_my_file:
        (out / "notes.txt").write_text(MINE)
    assert ckptfix.convert(EXAMPLE, out, to="bf16", force=True).ok and stat.S_IMODE(out.stat().st_mode) == 0o700


def test_force_keeps_a_side_file_that_was_edited(out):
    ckptfix.convert(EXAMPLE, out)
    CASES["sampling edited"].change(None, out)
    report = ckptfix.convert(EXAMPLE, out, to="bf16", force=True)
    assert named(report, "files-set-aside") == {"generation_config.json.yours"} and count_of_mine(out) == 1


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padded") / "out"
    assert ckptfix.convert(EXAMPLE, folder, pad_hidden=512, reference=REFERENCE).ok
    return folder


EDITS = {
    "top-k": lambda config: config.update(num_experts_per_tok=1),
    "rope": lambda config: (config.get("rope_parameters") or config).update(rope_theta=500.0),
    "epsilon": lambda config: config.update(rms_norm_eps=1e-5),
    "clamp": lambda c: [c.update(swiglu_limit=3.0), c["quantization_config"]["swiglu"].update(limit=3.0)],
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("quick", [False, True])
def test_an_edit_that_changes_the_output_is_an_error(edit, quick, padded, copy):
    with editing_json((folder := copy(padded)) / "config.json") as config:
        edit(config)
    assert "setting-edited" in codes(verify_files(folder, quick=quick))


def test_an_edit_that_does_not_is_a_warning(padded, copy):
    set_in_config(folder := copy(padded), "_name_or_path", "mine")
    report = verify_files(folder)
    assert report.ok and "side-file-changed" in codes(report, "warning")


@pytest.mark.parametrize("target", ["nvfp4", "bf16"])
def test_an_order_that_contradicts_the_record_is_refused(target, out, tmp_path):
    ckptfix.convert(EXAMPLE, out, to=target)
    assert codes(ckptfix.convert(out, tmp_path / "next", source_gate_up="up-first")) == {"order-contradicted"}
    assert ckptfix.convert(out, tmp_path / "next", source_gate_up="interleaved").ok


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_output_past_the_readers_limits_is_not_written(dry_run, out, monkeypatch):
    monkeypatch.setattr(limits, "SHARDS", 3)
    report = ckptfix.convert(EXAMPLE, out, max_shard_size="100kB", dry_run=dry_run)
    assert not report.ok and "--max-shard-size" in report.findings[0].fix and not out.exists()


def places(value, path=()):
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, child in children:
        yield from places(child, (*path, key))


def test_a_wrong_type_anywhere_in_the_manifest_is_no_crash(padded, copy):
    folder = copy(padded)
    text = (folder / "ckptfix.json").read_text()
    refused = 0
    for number, path in enumerate(list(places(json.loads(text)))[1:]):
        document = inner = json.loads(text)
        for key in path[:-1]:
            inner = inner[key]
        others = [value for value in ([[]], {"a": {}}, 7, "text", None) if type(value) is not type(inner[path[-1]])]
        inner[path[-1]] = others[number % len(others)]
        (folder / "ckptfix.json").write_text(json.dumps(document))
        is_refused = "manifest-invalid" in codes(verify_files(folder, quick=True))
        refused += is_refused
        again = ckptfix.convert(EXAMPLE, folder, pad_hidden=512, reference=REFERENCE, dry_run=True)
        assert ("manifest-invalid" in codes(again)) == is_refused, path
    assert refused > 50
