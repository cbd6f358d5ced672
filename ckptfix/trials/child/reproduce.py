"""Run the engine on the random layers in model/, and compare one module with what float32 gives for the same inputs.

    python reproduce.py [MORE ENGINE FLAGS]

It exits with 1 if the module is wrong, and with 2 if the engine fails. trial_recorder.py gives the module its inputs.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

HERE = Path(__file__).resolve().parent
CASE = json.loads((HERE / "case.json").read_text())


def errors_of(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return each token's relative error."""
    misses = (found[:, : expected.shape[1]] - expected).double().norm(dim=1)
    errors: torch.Tensor = misses / expected.norm(dim=1).clamp_min(expected.norm(dim=1).median() / 4)
    return errors.nan_to_num(torch.inf, torch.inf)


def main(folder: Path) -> int:
    """Return the exit status."""
    paths = {"model": str(HERE / "model"), "inputs": str(HERE / "inputs.safetensors")}
    (folder / "job.json").write_text(json.dumps(CASE["job"] | paths | {"flags": CASE["job"]["flags"] + sys.argv[1:]}))
    path = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    env = CASE["env"] | dict(os.environ) | {"TRIAL_FOLDER": str(folder), "PYTHONPATH": path}
    if subprocess.run([sys.executable, HERE / CASE["script"]], env=env, stdout=sys.stderr).returncode:
        print("The engine failed; its error is above.")
        return 2

    expected = load_file(HERE / "expected.safetensors")
    ranks = [load_file(file)["outputs"].float() for file in folder.glob(f"long.{CASE['key']}.*.safetensors")]
    # Each rank has either the whole output, or a part that the engine adds up later.
    each = torch.stack([errors_of(own, expected["outputs"]) for own in ranks]).amax(0)
    errors = min(each, errors_of(torch.stack(ranks).sum(0), expected["outputs"]), key=lambda own: float(own.median()))
    is_over = errors > expected["limits"]
    print(f"{CASE['module']}: the median relative error is {errors.median():.3g}, the largest {errors.max():.3g}.")
    print(f"{is_over.sum()} of {len(errors)} tokens are over the limit, which is {expected['limits'].median():.3g}.")
    is_wrong = is_over.float().mean() > 0.02 or is_over[-CASE["steps"] :].float().mean() > 0.5
    return int(is_wrong or errors.isinf().any())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
