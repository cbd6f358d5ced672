"""Runs of the real vLLM, kept small enough to commit: python -m tests.trials.recordings RESULTS

RESULTS is the folder into which tests/gpu/test_trial.py has saved its `recorded-` cases.
"""

import json
import lzma
import sys
from pathlib import Path

import torch
from safetensors.torch import load, save

from ckptfix.trials.inputs import key_of
from ckptfix.trials.recording import Recorded
from tests.support import DATA

FOLDER = DATA / "trial"
PROMPTS = ("long", "short")
FIRST_LAYER = ("0.self_attn", "0.mlp", "head")
FAULTS = ("overflow", "no-down-bias", "exchanged", "expert")
"""These were put into the experts of the run `right`, and only their first layer's outputs are kept."""


def tensors_in(name):
    return load(lzma.decompress((FOLDER / f"{name}.safetensors.xz").read_bytes()))


def inputs_of(name):
    """By the recorder's name for a module, its rows for each prompt."""
    tensors = tensors_in("right" if name in FAULTS else name)
    keys = (key.removeprefix("inputs.long.") for key in tensors if key.startswith("inputs.long."))
    return {key: tuple(tensors[f"inputs.{prompt}.{key}"] for prompt in PROMPTS) for key in keys}


def modules_of(name):
    base = "right" if name in FAULTS else name
    tensors = tensors_in(base) | tensors_in(name)
    modules = {}
    for key, (kernels, seconds) in json.loads((FOLDER / "kernels.json").read_text())[base].items():
        modules[key] = Recorded(kernels=dict.fromkeys(kernels), seconds=seconds)
        for prompt in PROMPTS:
            modules[key].outputs[prompt][0] = tensors[f"outputs.{prompt}.{key}"]
    return modules


def main(results):
    FOLDER.mkdir(exist_ok=True)
    runs = {name: torch.load(results / f"recorded-{name}.pt", weights_only=False) for name in ("right", "fp4", *FAULTS)}
    kernels = {}
    for name, run in runs.items():
        rows = {key_of(module): own for module, own in run["inputs"].rows.items()}
        keys = ["0.mlp"] if name in FAULTS else FIRST_LAYER if name == "right" else list(rows)
        tensors = {f"outputs.{own}.{key}": run["modules"][key]["outputs"][own][0] for key in keys for own in PROMPTS}
        if name in FAULTS:
            assert all(map(torch.equal, rows["0.mlp"], inputs_of("right")["0.mlp"]))
        else:
            tensors |= {f"inputs.{own}.{key}": rows[key][place] for key in keys for place, own in enumerate(PROMPTS)}
            kernels[name] = {
                key: [list(run["modules"][key]["kernels"]), run["modules"][key]["seconds"]] for key in keys
            }
        (FOLDER / f"{name}.safetensors.xz").write_bytes(lzma.compress(save(tensors)))
    (FOLDER / "kernels.json").write_text(json.dumps(kernels) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
