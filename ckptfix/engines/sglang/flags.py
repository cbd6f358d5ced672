"""The flags of `sglang serve`."""

from ckptfix.engines.grammar import Grammar, as_count
from ckptfix.engines.workaround import Workaround, choosing_backend

RUNNER, EP_SIZE, OVERRIDES = "--moe-runner-backend", "--ep-size", "--json-model-override-args"
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}

GRAMMAR = Grammar(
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
    switches=(
        *("--trust-remote-code", "--skip-tokenizer-init", "--disable-radix-cache", "--disable-hybrid-swa-memory"),
        *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--enable-lora", "--enable-eplb"),
        *("--enable-unified-memory", "--enable-paged-experts", "--grpc-mode"),
    ),
    texts=(
        *("--dtype", "--kv-cache-dtype", "--quantization", "--mamba-ssm-dtype", "--moe-a2a-backend"),
        *("--attention-backend", "--prefill-attention-backend", "--decode-attention-backend", "--fp4-gemm-backend"),
        *("--cuda-graph-backend-decode", "--cuda-graph-backend-prefill", "--revision", "--tokenizer-path"),
        *("--chat-template", "--served-model-name", "--reasoning-parser", "--tool-call-parser", "--host"),
        *("--ssl-certfile", "--api-key", "--load-format", "--warmups"),
    ),
    aliases={
        "--model": "--model-path",
        "--tensor-parallel-size": "--tp-size",
        "--data-parallel-size": "--dp-size",
        "--expert-parallel-size": EP_SIZE,
        "--pp-size": "--pipeline-parallel-size",
        "--attention-data-parallel-size": "--attn-dp-size",
        "--attention-context-parallel-size": "--attn-cp-size",
        "--moe-data-parallel-size": "--moe-dp-size",
    },
)


def on_runner(runner: str | None) -> Workaround:
    """Return the workaround that names the experts' runner, or leaves it to SGLang."""
    return choosing_backend(RUNNER, runner)
