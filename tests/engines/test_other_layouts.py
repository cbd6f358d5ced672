"""Wrapped and uneven Nemotrons, and the less usual formats, through vLLM's own loader."""

from importlib import metadata

import pytest

import ckptfix
from tests import layouts
from tests.engines.leftovers import leftovers, with_a_config_for_vllm
from tests.engines.rank_slices import outcome
from tests.support import GPTQ, codes

pytestmark = pytest.mark.vllm
pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
from tests.producers.modelopt import RECIPES  # noqa: E402


def converted(source, out, **options):
    report = ckptfix.convert(source, out, **{"vllm": metadata.version("vllm"), "gpu": "h100"} | options)
    assert report.ok, report.findings
    return out


CONVERSIONS = [
    ("nvfp4", {"tp": 1}),
    ("nvfp4", {"tp": 2}),
    ("nvfp4", {"tp": 1, "pad_hidden": 384, "pad_intermediate": 192}),
    ("nvfp4", {"tp": 2, "to": "bf16", "pad_intermediate": 64}),  # vLLM zeroes its own padding only after loading.
    ("fp8-channel", {"tp": 2}),
]


@pytest.mark.parametrize(("recipe", "options"), CONVERSIONS)
def test_a_wrapped_output_is_loaded_whole(recipe, options, exported, in_vllm, tmp_path, out):
    source = with_a_config_for_vllm(layouts.wrapped(exported("nemotron", recipe), tmp_path / "source"))
    tokenizer = {"tokenizer": str(GPTQ), "skip_tokenizer_init": False}
    unused, unfilled = in_vllm(leftovers, converted(source, out, **options), options["tp"], **tokenizer)
    if metadata.version("vllm").startswith("0.25."):  # It takes the vision tower's layer scales to be 1.
        unused = [name for name in unused if ".layer_scale" not in name]
        unfilled = [name for name in unfilled if not name.endswith((".ls1", ".ls2"))]
    # vLLM takes that buffer from the config.
    assert (unused, unfilled) == (["vision_model.radio_model.summary_idxs"], [])


@pytest.mark.parametrize(("recipe", "options"), CONVERSIONS)
@pytest.mark.parametrize("kind", layouts.UNEVEN_SIZES)
def test_an_uneven_output_is_loaded_whole(kind, recipe, options, exported, in_vllm, tmp_path, out):
    sources = [exported("nemotron", recipe, **sizes) for sizes in layouts.UNEVEN_SIZES[kind]]
    source = layouts.uneven(sources, tmp_path / "source", as_list=kind == "elastic")
    assert in_vllm(leftovers, converted(source, out, **options), options["tp"]) == ([], [])


@pytest.mark.parametrize("deployment", [{"sm": 80}, {"sm": 90}, {"sm": 90, "tp": 2}], ids=str)
@pytest.mark.parametrize("pattern", ["M*-", "ME*-"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_loads_as_the_verdict_says_and_its_output_always(recipe, pattern, deployment, exported, in_vllm, out):
    source = exported("nemotron", recipe, pattern=pattern)
    options = {"vllm": metadata.version("vllm"), "gpu": deployment["sm"], "tp": deployment.get("tp", 1)}
    failure, _ = in_vllm(outcome, source, **deployment)
    # Humming stops only once the weights are loaded. test_flags_against_vllm.py and the GPU suite hold that rule.
    verdict = ckptfix.verify(source, quick=True, ignore=["vllm-humming-linear-rows"], **options)
    assert bool(codes(verdict)) == bool(failure), failure
    assert in_vllm(leftovers, converted(source, out, **options), options["tp"], sm=deployment["sm"]) == ([], [])
