"""What SGLang's parser refuses of the flags that users bring from vLLM, or from SGLang's older releases."""

import json
from collections.abc import Iterator

from ckptfix.engines.deployment import Deployment, EngineFlag
from ckptfix.engines.sglang.flags import EP_SIZE, OVERRIDES, RUNNER
from ckptfix.engines.sglang.rule import RELEASE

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
    replacements = FROM_VLLM | (REMOVED if deployment.release >= RELEASE else {})
    for flag in deployment.engine_flags:
        typed = flag.words[0].partition("=")[0][:60] if flag.words else flag.name
        if flag.name in replacements:
            yield f"{typed} (use {replacements[flag.name]})"
        elif "_" in typed:
            yield f"{typed} (use {typed.replace('_', '-')})"
        elif better := _better_value(flag):
            yield f"{typed} {(flag.value or '')[:60]} (use {better})"
