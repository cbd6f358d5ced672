"""Start vLLM as `vllm serve` would with the job's flags, but eager, small and with no port; send the requests."""

import asyncio
import re
from typing import Any, get_args

import vllm  # First, as it sets variables that torch reads on import.

# isort: split
import trial_driver
from trial_driver import CHUNK, JOB, announce, for_this_gpu

trial_driver.record_in_this_process()

# These concern other layers, other machines or the tokenizer, and choose no kernel.
_LEFT_OUT = re.compile(
    r"spec.*|.*_(transfer|events)_config|kv_offloading.*|reasoning.*|otlp.*|collect_detailed_traces|profiler_config"
    r"|compilation_config|.*cudagraph_capture.*|pipeline_parallel_size|tokenizer|.*revision|served_model_name"
    r"|num_gpu_blocks_override|mamba_(block_size|cache_mode)|enable_extensible_kv_cache|long_prefill.*"
)
_ATTENTION = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
_LATENT_ATTENTION = ("FLASH_ATTN_MLA", "FLASHMLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA")


def _parser() -> Any:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    try:
        from vllm.entrypoints.common.cli_args import make_arg_parser
    except ImportError:  # Its place in older releases.
        from vllm.entrypoints.openai.cli_args import make_arg_parser

    return make_arg_parser(FlexibleArgumentParser())


def _arguments(parser: Any) -> Any:
    arguments = parser.parse_args(["--model", JOB["model"], *JOB["flags"]])
    defaults = parser.parse_args([])
    for name in filter(_LEFT_OUT.fullmatch, vars(defaults)):
        setattr(arguments, name, getattr(defaults, name))
    arguments.model = JOB["model"]
    arguments.enforce_eager = arguments.skip_tokenizer_init = arguments.language_model_only = True
    arguments.enable_prefix_caching = False
    arguments.max_model_len = JOB["context"]
    arguments.max_num_seqs = 8
    if arguments.enable_chunked_prefill is not False:
        arguments.max_num_batched_tokens = min(arguments.max_num_batched_tokens or CHUNK, CHUNK)
    arguments.kv_cache_memory_bytes = JOB["cache_bytes"]
    arguments.gpu_memory_utilization = 0.01  # With the cache's size given, only so much must be free.
    return arguments


def _backends() -> dict[str, dict[str, list[str]]]:
    """For each kind of module, the flags that choose its kernels, and their values."""
    from vllm.config import kernel, mamba

    experts = get_args(getattr(kernel, "InTreeMoEBackend", kernel.MoEBackend))
    attention = _LATENT_ATTENTION if JOB["has_latent_attention"] else _ATTENTION
    return {
        "moe": {"--moe-backend": for_this_gpu(experts)},
        "attention": {"--attention-backend": list(attention)},
        "mamba": {"--mamba-backend": for_this_gpu(item.value for item in getattr(mamba, "MambaBackendEnum", ()))},
        "linear": {"--linear-backend": for_this_gpu(get_args(getattr(kernel, "LinearBackend", None)))},
    }


def main() -> None:
    """Be the child."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    parser = _parser()
    announce("imported", backends=_backends())
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(_arguments(parser)))
    loop = asyncio.new_event_loop()

    async def generate(prompt: list[int], count: int) -> None:
        sampling = vllm.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False)
        async for _ in engine.generate({"type": "token", "prompt_token_ids": prompt}, sampling, "trial"):
            pass

    try:
        trial_driver.send_requests(lambda prompt, count: loop.run_until_complete(generate(prompt, count)))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main()
