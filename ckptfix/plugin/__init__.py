"""The vLLM plugin, which serves checkpoints whose config says `quant_method: ckptfix`.

Modules named `vllm_*` import vLLM. The rest are plain Python and torch, and hold everything that decides a number.
"""

from .description import QUANT_METHOD


def register() -> None:
    """Add ckptfix's method to vLLM's table. Every vLLM process calls this, whatever the model, so it does no more."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from .vllm_config import CkptfixConfig
    except ImportError as error:
        import logging

        from .releases import describe_mismatch

        # Raising here would stop other checkpoints too. Ours are refused by vLLM, as of an unknown method.
        logging.getLogger("vllm.ckptfix").warning(describe_mismatch(error))
        return
    register_quantization_config(QUANT_METHOD)(CkptfixConfig)
