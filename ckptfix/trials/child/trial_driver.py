"""Send a trial's requests to an engine, and say how far that has come.

The folder in TRIAL_FOLDER holds job.json. Its `inputs` name a file, which may appear while the engine starts.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open

FOLDER = Path(os.environ["TRIAL_FOLDER"])
JOB = json.loads((FOLDER / "job.json").read_text())
CHUNK = 2048
"""The most tokens in a step, so that the long prompt also meets the kernels that continue one."""
_OTHER_MAKERS = ("aiter", "amx", "ascend", "cpu", "flydsl", "intel", "npu", "rdna", "rocm", "wave", "xpu", "zen")


def record_in_this_process() -> None:
    """Call this at the top of the script. A worker is then forked with it, or runs it again as it is spawned."""
    from trial_recorder import Recorder

    Recorder(FOLDER, Path(JOB["inputs"])).install()


def announce(stage: str, **facts: Any) -> None:
    """Tell the parent that a stage is over."""
    with (FOLDER / "stages.jsonl").open("a") as stages:
        stages.write(json.dumps({"stage": stage, "time": time.time(), **facts}) + "\n")


def for_this_gpu(backends: Any) -> list[str]:
    """Leave out `auto`, and on an NVIDIA GPU the backends that are named for another."""
    import torch

    others = _OTHER_MAKERS if torch.version.cuda else ()
    return [name for name in backends if name != "auto" and not any(word in name.lower() for word in others)]


def send_requests(generate: Callable[[list[int], int], None]) -> None:
    """`generate` takes a prompt and a number of new tokens."""
    announce("started")
    while not Path(JOB["inputs"]).exists():
        time.sleep(0.2)
    with safe_open(JOB["inputs"], "np") as inputs:
        requests = json.loads(inputs.metadata()["requests"])
    for request in requests:
        (FOLDER / "request.part").write_text(json.dumps(request))
        (FOLDER / "request.part").replace(FOLDER / "request.json")
        with Path(JOB["inputs"]).open("rb") as turn:
            if request["purpose"] == "time":  # A search runs several engines, which are timed one at a time.
                fcntl.flock(turn, fcntl.LOCK_EX)
            generate(request["prompt"], request["steps"] + 1)
        announce("answered")
    announce("finished")
