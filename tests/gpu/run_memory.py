"""Start the engine that `vllm serve` would, once a line arrives on standard input: python run_memory.py CKPT FLAGS

The imports are done by then. Engines that measure the GPU must take turns, and this keeps each turn short.
"""

import sys

from vllm import EngineArgs, LLMEngine
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

if __name__ == "__main__":
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", *sys.argv[1:]])
    sys.stdin.readline()
    LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments), UsageContext.OPENAI_API_SERVER)
    print("The engine is up.", flush=True)
