"""The verdict against vLLM's own kernel choice and loader, on other checkpoints and sizes than the table's samples."""

from importlib import metadata

import pytest

import ckptfix
from ckptfix.engines.deployment import Deployment, known_releases
from ckptfix.engines.gpus import GENERATIONS
from ckptfix.engines.registry import ENGINES
from tests.engines.sources import make_source
from tests.evidence import survey
from tests.evidence.asking import Vllm
from tests.evidence.rows import read_cells
from tests.support import EXAMPLE, GPTQ, REFERENCE, corpus

pytestmark = pytest.mark.vllm

# Family, source, and the target, or None for the producer's own files.
CHECKPOINTS = [
    ("gpt-oss", "bf16", None),
    ("gpt-oss", "mxfp4", None),
    ("gpt-oss", "nvfp4", None),
    ("gpt-oss", "gptq", None),
    ("gpt-oss", "gptq", "int4"),
    ("gpt-oss", "asymmetric", "int4"),
    ("gpt-oss", "nvfp4", "int8"),
    ("gpt-oss", "nvfp4", "humming"),
    ("nemotron", "nvfp4", None),
    ("nemotron", "gptq", "int4"),
]
DEPLOYMENTS = [
    *({"sm": sm} for sm in GENERATIONS),
    *({"sm": sm, "moe_backend": backend} for sm in (80, 100) for backend in ENGINES["vllm"].backends),
    {"sm": 100, "dp": 2, "ep": True},
    {"sm": 80, "tp": 2, "ep": True},
    {"sm": 80, "tp": 3},
]
LOADING_CODES = {"engine-cannot-load", "keys-skipped", "parameters-unfilled", "parallel-impossible"}


def ask(checkpoint, sm, moe_backend="auto", **sizes):
    return Vllm(sm).ask(checkpoint, moe_backend, **sizes)


@pytest.mark.parametrize(("family", "scheme", "target"), CHECKPOINTS)
def test_vllm_loads_and_chooses_as_the_verdict_says(family, scheme, target, in_vllm, tmp_path):
    checkpoint = make_source(family, scheme, tmp_path / "source")
    if target:
        assert ckptfix.convert(checkpoint, tmp_path / "output", to=target, vllm="0.34.0", gpu="h100").ok
        checkpoint = tmp_path / "output"
    for deployment in DEPLOYMENTS:
        answer = in_vllm(ask, checkpoint, **deployment)
        options = {key: value for key, value in deployment.items() if key != "sm"}
        report = ckptfix.verify(checkpoint, quick=True, vllm=metadata.version("vllm"), gpu=deployment["sm"], **options)
        errors = {item.code for item in report.findings if item.severity == "error"}
        assert report.fleet[0].basis, (deployment, report.findings)
        if survey.loads(answer):
            assert (errors & LOADING_CODES, report.kernel) == (set(), answer["kernel"]), deployment
        else:
            assert errors & {*LOADING_CODES, "kernel-size"}, (deployment, answer)


def test_asking_again_gives_the_table(in_vllm):
    """A part of what `make evidence` does: two layouts that load, and two that fail in different ways."""
    samples = [REFERENCE, corpus("gptoss-square-mxfp4-openai"), EXAMPLE, GPTQ]
    cells = survey.by_layout(in_vllm(survey.answers_on_gpu, "vllm", samples, 100), 100)
    table = read_cells("vllm", known_releases("vllm"))[Deployment(metadata.version("vllm")).release]
    assert sum(not survey.loads(outcome) for outcome in cells.values()) == 2 * len(survey.MODES)
    assert cells == {key: table.get(key) for key in cells}
