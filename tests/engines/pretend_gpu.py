"""Make an installed vLLM believe that it is one rank of a GPU deployment, while its tensors stay on the CPU.

vLLM then runs its own kernel selection, size checks and weight loaders. No kernel can run. The changes are
global and cannot be undone, so use a process that does nothing else with vLLM, and call `install` first.
"""

import functools
import gc
import importlib.util
import os
import re
import sys
import types
from dataclasses import dataclass

COMPILED_MODULES = ("_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch", "_qutlass_C")
_gpu = {"sm": 90}


@dataclass
class Group:
    """The part of a process group that building and loading a model reads."""

    world_size: int = 1
    rank_in_group: int = 0
    is_first_rank: bool = True
    is_last_rank: bool = True
    device_communicator: None = None
    cpu_group: None = None
    device: str = "cpu"

    @property
    def rank(self) -> int:
        return self.rank_in_group

    @property
    def device_group(self) -> types.SimpleNamespace:
        return types.SimpleNamespace(size=lambda: self.world_size, rank=lambda: self.rank_in_group)


class _Inert:
    """Stands for a stream or an event, which layers create but loading never uses."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


def install() -> None:
    """Put a CUDA platform with no device behind `vllm.platforms.current_platform`."""
    if "installed" in _gpu:
        return
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_USE_DEEP_GEMM="0", VLLM_HOST_IP="127.0.0.1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Set and empty, it makes vLLM keep Triton although no driver answers.
    for name in COMPILED_MODULES:
        sys.modules[f"vllm.{name}"] = types.ModuleType(f"vllm.{name}")
    _skip_attention_kernels()

    import torch
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class PretendCuda(NonNvmlCudaPlatform):
        device_type = "cpu"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(*divmod(_gpu["sm"], 10)))
        get_device_name = classmethod(lambda cls, device_id=0: f"sm_{_gpu['sm']}")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        num_compute_units = classmethod(lambda cls, device_id=0: 132)
        device_count = classmethod(lambda cls: 64)
        is_pin_memory_available = classmethod(lambda cls: False)
        get_attn_backend_cls = classmethod(
            lambda cls, *args, **kwargs: "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
        )

    vllm.platforms._current_platform = PretendCuda()
    torch.cuda.get_device_capability = lambda device=None: divmod(_gpu["sm"], 10)
    torch.cuda.Stream = torch.cuda.Event = _Inert
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: "cpu"
    _claim_optional_kernels()
    _name_compiled_operations()
    _describe_gpu_to_humming()
    _gpu["installed"] = True


def become(*, sm: int, tp: int, dp: int, rank: int) -> None:
    """Take the place of GPU number `rank` among `tp * dp`, each of compute capability `sm`."""
    from vllm.distributed import parallel_state

    if sm != _gpu["sm"]:
        _forget_answers()
    _gpu["sm"] = sm
    parallel_state._TP = Group(tp, rank % tp)
    parallel_state._DP = Group(dp, rank // tp)
    parallel_state._EP = parallel_state._WORLD = Group(tp * dp, rank)
    parallel_state._PP = parallel_state._PCP = parallel_state._DCP = Group()


def _forget_answers() -> None:
    """vLLM keeps some of what it has learnt of the GPU."""
    kept = type(functools.cache(print))
    gc.unfreeze()
    for function in gc.get_objects():
        if type(function) is kept and str(function.__module__).startswith(("vllm", "humming")):
            function.cache_clear()


def _skip_attention_kernels() -> None:
    for name in ("_vllm_fa2_C", "_vllm_fa3_C"):
        sys.modules[f"vllm.vllm_flash_attn.{name}"] = types.ModuleType(name)


def _claim_optional_kernels() -> None:
    """Answer as a full install does, so that the same kernels are on offer."""
    flashinfer = importlib.import_module("vllm.utils.flashinfer")
    for name in dir(flashinfer):
        if name == "has_flashinfer" or re.fullmatch("has_flashinfer_.*(moe|cutedsl|nvlink).*", name):
            setattr(flashinfer, name, lambda *args: True)
    operations = importlib.import_module("vllm._custom_ops")
    operations.cutlass_scaled_mm_supports_fp8 = lambda sm: sm >= 89
    operations.cutlass_scaled_mm_supports_block_fp8 = lambda sm: sm >= 90
    operations.cutlass_group_gemm_supported = lambda sm: 90 <= sm < 110
    operations.cutlass_scaled_mm_supports_fp4 = lambda sm: sm >= 100


def _name_compiled_operations() -> None:
    """Activation layers look up their compiled operation when they are built."""
    import torch

    for name in ("relu_squared", "silu_and_mul"):
        setattr(torch.ops._C, name, None)


def _describe_gpu_to_humming() -> None:
    if importlib.util.find_spec("humming") is None or importlib.util.find_spec("humming.device") is None:
        return
    from humming.device import DeviceInfo

    def describe(self: object) -> types.SimpleNamespace:
        major, minor = divmod(_gpu["sm"], 10)
        return types.SimpleNamespace(sm_version=_gpu["sm"], sm_major=major, sm_minor=minor, is_ppu=False)

    DeviceInfo._get_value = describe
