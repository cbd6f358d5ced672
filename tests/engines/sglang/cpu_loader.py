"""Run SGLang's own flag parser, kernel choice and weight loader on the CPU, for one rank of a pretended GPU.

    python -m tests.engines.sglang.cpu_loader SM RANK FLAGS...

No kernel runs, so it stops before the weights are repacked. SGLang reads the GPU once, as it is imported: a process
can pretend only one kind, and should do nothing else.
"""

import importlib.abc
import importlib.machinery
import json
import os
import sys
import types
from dataclasses import asdict, dataclass, field
from pathlib import Path
from unittest.mock import MagicMock

import torch

from tests.engines.cpu_loader import KeyTracker, bits, read_tensors, snapshot
from tests.engines.pretend_gpu import Group

COMPILED_PACKAGES = ("sgl_kernel", "flashinfer", "deep_gemm", "cutlass", "cuda", "torchvision", "sgl_fa3", "pynvml")
CARD_BYTES = 80 << 30


@dataclass
class Loaded:
    error: str | None = None
    runner: str | None = None
    """The MoE runner of the first layer of experts."""
    unfilled: list[str] = field(default_factory=list)
    """The parameters of which the loader wrote nothing."""
    unused_keys: list[str] = field(default_factory=list)
    weight_bytes: int = 0
    static_share: float = 0


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets the compiled packages be imported, as a full install does."""

    def find_spec(self, name, path, target=None):
        is_absent = name.partition(".")[0] in COMPILED_PACKAGES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[], __spec__=spec, __version__="9.9.9")

    def exec_module(self, module):
        pass


def pretend(sm):
    """Make torch answer for a GPU of this compute capability, and import SGLang's two models."""
    os.environ.update(HF_HUB_OFFLINE="1", SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1", SGLANG_ENABLE_JIT_DEEPGEMM="0")
    for name in ("torch._dynamo", "transformers.modeling_utils", "tvm_ffi"):  # These must not see the pretended GPU.
        importlib.import_module(name)

    sys.meta_path.insert(0, _Absent())
    major, minor = divmod(sm, 10)
    card = types.SimpleNamespace(
        major=major, minor=minor, name=f"sm_{sm}", total_memory=CARD_BYTES, multi_processor_count=132
    )
    answers = {"is_available": True, "is_initialized": True, "device_count": 8, "current_device": "cpu"}
    answers |= {"get_device_capability": (major, minor), "get_device_properties": card, "get_device_name": card.name}
    answers |= {"mem_get_info": (CARD_BYTES, CARD_BYTES), "empty_cache": None, "is_current_stream_capturing": False}
    answers |= {"max_memory_allocated": 0}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.version.cuda = "13.0"
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    import sglang.srt.utils.device

    sglang.srt.utils.device.get_nvgpu_memory_capacity = lambda: CARD_BYTES >> 20
    import sglang.srt.models.gpt_oss
    import sglang.srt.models.nemotron_h


def _become_rank(arguments, rank):
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
    from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish, reset_context

    reset_context()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
    parallel = get_parallel()
    names = ("tp", "attn_tp", "moe_ep", "moe_tp", "pp")
    groups = {f"{name}_group": Group(*(getattr(parallel, f"{name}_{n}") for n in ("size", "rank"))) for name in names}
    parallel.override_permanently(**groups)
    initialize_moe_config()
    initialize_fp4_gemm_config()


def _built(config):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader import loader
    from sglang.srt.models import gpt_oss, nemotron_h

    # SGLang's registry would import every model that it has.
    model_class = gpt_oss.EntryClass if config.hf_config.model_type == "gpt_oss" else nemotron_h.NemotronHForCausalLM
    loader.get_available_gpu_memory = lambda *args, **kwargs: 0
    loader.get_model_architecture = lambda config: (model_class, model_class.__name__)
    with loader.set_default_torch_dtype(config.dtype):
        return loader._initialize_model(config, LoadConfig(), loader._get_quantization_config(config, LoadConfig()))


def _load(model, folder):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    tensors = {name: tensor.clone() for name, tensor in read_tensors(folder)}
    with torch.no_grad(), KeyTracker(tensors, model) as tracker:
        DefaultModelLoader.load_weights_only(model, iter(tensors.items()), torch.device("cpu"))
    return sorted(tensors.keys() - tracker.used)


def load_whole(flags, rank):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import get_schedule
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args([*flags, "--log-level", "critical"])
    arguments.resolve_once()
    _become_rank(arguments, rank)
    config = ModelConfig.from_server_args(arguments)
    model, twin, folder = _built(config), _built(config), Path(config.model_path)
    # A parameter that the loader writes ends the same, whatever it held before.
    for (name, first), (_, second) in zip(model.named_parameters(), twin.named_parameters(), strict=True):
        if not name.endswith("input_scale"):  # There, the first value tells SGLang "not yet loaded".
            second.data.copy_((~bits(first.data)).view(first.dtype))
    unused_keys, _ = _load(model, folder), _load(twin, folder)
    loaded, other = snapshot(model), snapshot(twin)
    runners = [module.runner_backend for module in model.modules() if hasattr(module, "moe_tp_size")]
    return Loaded(
        runner=next((runner.value for runner in runners if runner), None),
        unfilled=[name for name, value in loaded.items() if value.numel() and (bits(value) != bits(other[name])).all()],
        unused_keys=unused_keys,
        weight_bytes=sum(value.nbytes for value in loaded.values()),
        static_share=get_schedule().mem_fraction_static,
    )


def parsed(flags):
    """Return what SGLang's parser makes of the flags."""
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args(flags)
    return {
        name: getattr(arguments, name)
        for name in ("tp_size", "dp_size", "ep_size", "moe_runner_backend", "context_length")
    }


def load_rank(flags, rank=0):
    """Do what `sglang serve FLAGS` does, up to the end of loading. Call `pretend` first."""
    try:
        return load_whole(flags, rank)
    except (Exception, SystemExit) as error:
        return Loaded(error=f"{type(error).__name__}: {error}"[:300])


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    print(json.dumps(asdict(load_whole(sys.argv[3:], int(sys.argv[2]))), indent=1))
