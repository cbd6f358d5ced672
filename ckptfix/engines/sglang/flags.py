"""The flags of `sglang serve`, and those that its parser refuses: vLLM's, and its own older ones."""

import json
from collections.abc import Iterator

from ckptfix.engines import flags
from ckptfix.engines.command_line import CommandLine, as_count
from ckptfix.engines.deployment import Deployment, Workaround, choosing_backend
from ckptfix.engines.flags import EngineFlag
from ckptfix.engines.rules import config_key
from ckptfix.storage.documents import Document

RUNNER, EP_SIZE, OVERRIDES = "--moe-runner-backend", "--ep-size", "--json-model-override-args"
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}

TRITON, MARLIN_RUNNER, CUTLASS, TRTLLM = "triton", "marlin", "flashinfer_cutlass", "flashinfer_trtllm"
FLASHINFER_MXFP4 = "flashinfer_mxfp4"
AT_RUNNER = config_key(RUNNER)

_NO_GRAPHS = "--disable-decode-cuda-graph and --disable-prefill-cuda-graph"
REMOVED = {"--disable-cuda-graph": _NO_GRAPHS, "--enable-dp-attention": "--attn-dp-size, also in place of --dp-size"}
"""The flags that 1.0 took out, each with what replaces it."""
FROM_VLLM = {
    "-tp": "--tp-size",
    "-dp": "--dp-size",
    "-pp": "--pp-size",
    "-ep": EP_SIZE,
    "-q": "--quantization",
    "--max-model-len": "--context-length",
    "--max-num-seqs": "--max-running-requests",
    "--max-num-batched-tokens": "--chunked-prefill-size",
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--kv-cache-memory-bytes": "--max-total-tokens",
    "--enable-expert-parallel": EP_SIZE,
    "--moe-backend": RUNNER,
    "--all2all-backend": "--moe-a2a-backend",
    "--mamba-ssm-cache-dtype": "--mamba-ssm-dtype",
    "--hf-overrides": OVERRIDES,
    "--enforce-eager": _NO_GRAPHS,
    "--no-enable-prefix-caching": "--disable-radix-cache",
    "--enable-prefix-caching": "no flag",
    "--enable-chunked-prefill": "no flag",
    "--enable-auto-tool-choice": "no flag",
    "--async-scheduling": "no flag",
}
_CHOICES = {
    "--dtype": ("auto", "half", "float16", "bfloat16", "float", "float32"),
    "--mamba-ssm-dtype": ("float32", "bfloat16", "float16"),
}
_VALUES_OF_VLLM = {("--attention-backend", "triton_attn"): "triton"}
_LOWER_CASE = (RUNNER, "--attention-backend", "--kv-cache-dtype")

COMMAND_LINE = CommandLine(
    engine="sglang",
    programs=(("sglang", "serve"), ("python", "-m", "sglang.launch_server")),
    model_flag="--model-path",
    setting_flags={"tp": "--tp-size", "dp": "--dp-size", "ep": EP_SIZE, "moe_backend": RUNNER},
    not_judged=(
        *(OVERRIDES, "--model-impl", "--speculative-algorithm", "--enable-lora", "--lora-paths", "--enable-eplb"),
        *("--attn-cp-size", "--moe-dp-size", "--enable-unified-memory", "--enable-paged-experts"),
    ),
    counts=(
        *(EP_SIZE, "--pipeline-parallel-size", "--attn-dp-size", "--context-length", "--max-running-requests"),
        *("--max-total-tokens", "--chunked-prefill-size", "--max-mamba-cache-size", "--port", "--node-rank"),
    ),
    read_count=lambda text: as_count(text, _SUFFIXES),
    numbers=("--cpu-offload-gb", "--mamba-full-memory-ratio"),
    shares=("--mem-fraction-static", "--swa-full-tokens-ratio"),
    kernel_flags=("--attention-backend", "--fp4-gemm-backend", "--moe-a2a-backend"),
    tokenizer_flag="--tokenizer-path",
    overrides_flag=OVERRIDES,
    default_port=30000,
    unprobed_flags=("--ssl-certfile", "--grpc-mode"),
    explained=(*(*FROM_VLLM, *REMOVED, *_CHOICES, *_LOWER_CASE, "--reasoning-parser", "--tool-call-parser"),),
)


def on_runner(runner: str | None) -> Workaround:
    """Return the workaround that names the experts' runner, or leaves it to SGLang."""
    return choosing_backend(RUNNER, runner)


def attention_replicas(deployment: Deployment) -> int:
    """Return how many copies of attention there are among the ranks."""
    return max(1, flags.count(deployment.engine_flags, "--attn-dp-size") or 1)


def attention_backends(deployment: Deployment) -> dict[str, str]:
    """Return those that the command names, for either phase, by their flags."""
    names = ("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend")
    return {name: backend for name in names if (backend := flags.choice(deployment.engine_flags, name))}


def config_dtype(config: Document) -> str | None:
    """Return the dtype that SGLang reads from a config."""
    dtype = config.get("dtype") or config.get("torch_dtype")
    return str(dtype)[:20] if dtype else None


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _better_value(flag: EngineFlag) -> str | None:
    value = flag.value or ""
    plain = value.lower().replace("-", "_") if flag.name in _LOWER_CASE else value
    if flag.name == OVERRIDES:
        return None if _is_json_object(value) else "a JSON object"
    if value not in _CHOICES.get(flag.name, (value,)):
        return " or ".join(_CHOICES[flag.name])
    better = _VALUES_OF_VLLM.get((flag.name, plain), plain)
    return None if better == value else better[:60]


def refused_flags(deployment: Deployment) -> Iterator[str]:
    """Name each such flag, with what to use in its place."""
    replacements = FROM_VLLM | (REMOVED if deployment.release >= 100 else {})
    for flag in deployment.engine_flags:
        typed = flag.words[0].partition("=")[0][:60] if flag.words else flag.name
        if flag.name in replacements:
            yield f"{typed} (use {replacements[flag.name]})"
        elif "_" in typed:
            yield f"{typed} (use {typed.replace('_', '-')})"
        elif better := _better_value(flag):
            yield f"{typed} {(flag.value or '')[:60]} (use {better})"
