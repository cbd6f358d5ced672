"""Build a checkpoint's model in vLLM under DeepEP's high-throughput exchange, with only DeepEP itself made up."""

import sys
from unittest import mock

from ckptfix.plugin import register
from tests.engines import pretend_gpu
from tests.engines.cpu_loader import build_model


def main():
    pretend_gpu.install()
    register()
    from vllm.model_executor.layers.fused_moe import all2all_utils

    sys.modules["deep_ep"] = mock.MagicMock()
    from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ht import DeepEPHTPrepareAndFinalize

    all2all_utils.DeepEPHTPrepareAndFinalize = DeepEPHTPrepareAndFinalize
    build_model(sys.argv[1], dp=2, ep=True, all2all_backend="deepep_high_throughput")


if __name__ == "__main__":
    main()
