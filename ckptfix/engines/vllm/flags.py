"""The flags of `vllm serve`."""

from ckptfix.engines.command_line import CommandLine, as_count
from ckptfix.engines.deployment import Workaround, choosing_backend
from ckptfix.engines.rules import config_key

_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}

CHOSEN_BY_VLLM = -1
"""As --max-model-len: the longest context that fits."""
AT_BACKEND = config_key("--moe-backend")

COMMAND_LINE = CommandLine(
    engine="vllm",
    programs=(("vllm", "serve"),),
    model_flag="--model",
    setting_flags={
        "tp": "--tensor-parallel-size",
        "dp": "--data-parallel-size",
        "ep": "--enable-expert-parallel",
        "moe_backend": "--moe-backend",
    },
    not_judged=(
        *("--hf-overrides", "--hf-config-path", "--quantization-config", "--speculative-config", "--enable-lora"),
        *("--enable-eplb", "--decode-context-parallel-size", "--prefill-context-parallel-size", "--model-impl"),
        *("--config-format", "--runner", "--convert", "--generation-config", "--override-generation-config"),
        *("--tokenizer-mode", "--lora-modules", "--model-weights", "--disable-sliding-window"),
    ),
    counts=(
        *("--pipeline-parallel-size", "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"),
        *("--kv-cache-memory-bytes", "--max-logprobs", "--port"),
    ),
    read_count=lambda text: CHOSEN_BY_VLLM if text.lower() == "auto" else as_count(text, _SUFFIXES),
    numbers=("--cpu-offload-gb",),
    shares=("--gpu-memory-utilization",),
    kernel_flags=("--attention-backend", "--linear-backend", "--all2all-backend"),
    tokenizer_flag="--tokenizer",
    overrides_flag="--hf-overrides",
    tool_switches=("--enable-auto-tool-choice",),
    key_variable="VLLM_API_KEY",
    default_port=8000,
    unprobed_flags=("--uds", "--ssl-certfile", "--headless", "--grpc"),
    misspellings={"--tp": "-tp", "--dp": "-dp", "--ep": "-ep"},
    nested={
        ("--kernel-config", "moe_backend"): "--moe-backend",
        ("--kernel-config", "linear_backend"): "--linear-backend",
        ("--attention-config", "backend"): "--attention-backend",
    },
)


def on_backend(backend: str | None) -> Workaround:
    """Return the workaround that names the experts' kernel, or leaves it to vLLM."""
    return choosing_backend(COMMAND_LINE.setting_flags["moe_backend"], backend)
