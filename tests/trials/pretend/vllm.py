"""As much of vLLM as a trial's child calls, around the stand-in engine.

PRETEND_BACKENDS maps each MoE backend to what it does: a factor for the experts' outputs, `refuse`, `crash`, `sleep` or
`spin`. Any other is right. With PRETEND_WORKER, it starts a worker and writes that one's process id there.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

SamplingParams = SimpleNamespace
FlexibleArgumentParser = argparse.ArgumentParser
AsyncEngineArgs = SimpleNamespace(from_cli_args=lambda arguments: arguments)
kernel = SimpleNamespace(MoEBackend=Literal["auto", "triton", "marlin", "cutlass"])
mamba = None


def make_arg_parser(parser):
    for name in ("--model", "--served-model-name", "--port", "--api-key", "--enable-chunked-prefill"):
        parser.add_argument(name)
    for name in ("--max-model-len", "--max-num-batched-tokens"):
        parser.add_argument(name, type=int)
    parser.add_argument("--moe-backend", default="auto")
    return parser


class AsyncLLM:
    @classmethod
    def from_engine_args(cls, arguments):
        self = cls()
        self.role = json.loads(os.environ.get("PRETEND_BACKENDS", "{}")).get(arguments.moe_backend, 1)
        if "PRETEND_WORKER" in os.environ:
            worker = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True)
            Path(os.environ["PRETEND_WORKER"]).write_text(str(worker.pid))
        if self.role == "refuse":
            print("(EngineCore pid=1) ERROR 12-31 10:00:00 [core.py:1] ValueError: no kernel takes these sizes")
            raise RuntimeError("Engine core initialization failed. See root cause above.")
        if not isinstance(self.role, str):
            from tests.trials.stand_in import StandIn

            self.engine = StandIn(arguments.model)
            for layer in self.engine.layers:
                layer.mlp.experts.register_forward_hook(lambda module, given, output: output * self.role)
        return self

    async def generate(self, prompt, sampling, name):
        if self.role == "crash":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        while isinstance(self.role, str):
            time.sleep(1 if self.role == "sleep" else 0)
        yield self.engine.generate(prompt["prompt_token_ids"], sampling.max_tokens)

    def shutdown(self):
        pass


for _name in (
    "config",
    "engine.arg_utils",
    "entrypoints.common.cli_args",
    "utils.argparse_utils",
    "v1.engine.async_llm",
):
    sys.modules[f"vllm.{_name}"] = sys.modules[__name__]
