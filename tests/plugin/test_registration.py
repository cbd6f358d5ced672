"""vLLM imports the plugin in every process and for every model, so registering must be cheap and must not fail."""

import os
import subprocess
import sys
from pathlib import Path

from ckptfix.plugin import releases
from tests.support import ROOT

# Stands for the two names that registration takes from vLLM, and for torch, which vLLM has loaded by then.
STAND_INS = """
import sys, types
registered = {}
name = "vllm.model_executor.layers.quantization"
for module in ("torch", name, name + ".base_config"):
    sys.modules[module] = types.ModuleType(module)
sys.modules[name].register_quantization_config = lambda method: lambda cls: registered.update({method: cls})
sys.modules[name + ".base_config"].QuantizationConfig = object
"""


def run(program):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True, check=True)


def test_registering_imports_nothing_heavy():
    program = "before = set(sys.modules)\nimport ckptfix.plugin as plugin\nplugin.register()\n"
    method, *imported = run(STAND_INS + program + "print(*registered, *set(sys.modules) - before)").stdout.split()
    assert method == "ckptfix"
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"ckptfix"}
    assert not [name for name in imported if name.startswith(("ckptfix.formats", "ckptfix.plugin.vllm_e"))]


def test_a_vllm_that_moved_the_interface_still_starts():
    result = run("import sys\nsys.modules['vllm'] = None\nfrom ckptfix.plugin import register\nregister()")
    assert "does not fit vLLM" in result.stderr


def test_ci_runs_the_oldest_and_the_newest_release_that_it_supports():
    printing = ["make", "-s", "--eval", "tested: ; @echo $(VLLM)", "tested"]
    tested = subprocess.check_output(printing, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True).split()
    assert [tuple(map(int, version.split(".")[:2])) for version in tested] == [releases.OLDEST, releases.NEWEST]
