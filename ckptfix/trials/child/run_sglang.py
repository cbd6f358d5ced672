"""Start SGLang as `sglang serve` would with the job's flags, but eager, small and with no port; send the requests."""

import argparse
import re
from collections.abc import Iterator
from typing import Any

import sglang  # First, as it sets variables that torch reads on import.

# isort: split
import trial_driver
from trial_driver import CHUNK, JOB, announce, for_this_gpu

trial_driver.record_in_this_process()

# These concern other layers, other machines or the tokenizer, and choose no kernel.
_LEFT_OUT = re.compile(
    r"--(speculative-.*|disaggregation-.*|hicache-.*|enable-(hierarchical-cache|torch-compile|metrics|trace)|revision"
    r"|.*cuda-graph.*|kv-events-config|lora-paths|.*-parser|tokenizer-.*|chat-template|warmups|grpc-mode)"
)
_FLAGS = {
    "moe": ("--moe-runner-backend",),
    "attention": ("--attention-backend",),
    "mamba": ("--mamba-backend",),
    "linear": ("--fp8-gemm-backend", "--fp4-gemm-backend"),
}


def _users_flags() -> Iterator[str]:
    is_kept = True
    for word in JOB["flags"]:
        if word.startswith("--"):
            is_kept = not _LEFT_OUT.fullmatch(word.partition("=")[0])
        if is_kept:
            yield word


def _flags() -> list[str]:
    """Of two for one setting, the later holds."""
    own = {
        "--model-path": JOB["model"],
        "--context-length": JOB["context"],
        "--max-total-tokens": 4 * max(JOB["context"], CHUNK),
        "--max-running-requests": 8,
        "--max-mamba-cache-size": 64,
        "--pp-size": 1,
        "--cuda-graph-backend-decode": "disabled",
        "--cuda-graph-backend-prefill": "disabled",
        "--watchdog-timeout": 86400,
    }
    words = [str(word) for pair in own.items() for word in pair]
    return ["--chunked-prefill-size", str(CHUNK), *_users_flags(), *words, "--skip-tokenizer-init"]


def _backends(server_arguments: Any) -> dict[str, dict[str, list[str]]]:
    """For each kind of module, the flags that choose its kernels, and their values."""
    parser = argparse.ArgumentParser()
    server_arguments.add_cli_args(parser)
    choices = {flag: action.choices or () for action in parser._actions for flag in action.option_strings}
    return {kind: {flag: for_this_gpu(choices.get(flag, ())) for flag in flags} for kind, flags in _FLAGS.items()}


def main() -> None:
    """Be the child."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs, prepare_server_args

    load_plugins()
    announce("imported", backends=_backends(ServerArgs))
    engine = sglang.Engine(server_args=prepare_server_args(_flags()))

    def generate(prompt: list[int], count: int) -> None:
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        engine.generate(input_ids=prompt, sampling_params=sampling)

    try:
        trial_driver.send_requests(generate)
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main()
