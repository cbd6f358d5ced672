"""With the patch in upstream/, vLLM's loader fills every parameter from ModelOpt's gpt-oss. No kernel runs here."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from tests.engines.patched_vllm import RELEASE, patched_vllm, renamed
from tests.support import EXAMPLE, ROOT

pytestmark = pytest.mark.vllm
ASK = """
import json, sys
from pathlib import Path
from tests.evidence.asking import Vllm
splits = ({}, {"tp": 2}, {"tp": 2, "ep": True})
print(json.dumps([Vllm(90).ask(Path(folder), "auto", **split) for folder in sys.argv[1:] for split in splits]))
"""


def test_the_export_loads_whole_on_marlin_under_either_name(tmp_path):
    if not metadata.version("vllm").startswith(RELEASE):
        pytest.skip("the patch is for another release")
    path = os.pathsep.join([str(patched_vllm(tmp_path)), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-c", ASK, EXAMPLE, renamed(EXAMPLE, tmp_path / "renamed")]
    env = os.environ | {"PYTHONPATH": path, "VLLM_PLUGINS": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, check=True)
    answers = json.loads(done.stdout.splitlines()[-1])
    assert [answer | {"linear": None} for answer in answers] == 6 * [
        {"kernel": "marlin", "linear": None, "skips": [], "leaves": []}
    ]
