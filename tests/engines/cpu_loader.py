"""Run vLLM's own weight loader on the CPU, for one rank of a deployment, and show what it placed.

    python -m tests.engines.cpu_loader CKPT [--tp N] [--dp N] [--ep] [--rank N] [--sm 90] [--save FILE]

From Python, `load_rank` returns the same as a `LoadedRank`. It needs vLLM importable, and no GPU. It stops before
`process_weights_after_loading`, so parameters are as the loader left them, not repacked for a kernel.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engines import pretend_gpu

ENGINE_DEFAULTS = {"skip_tokenizer_init": True, "enforce_eager": True, "optimization_level": 0, "max_model_len": 64}
ARCHITECTURES = {name: name for name in ("GptOssForCausalLM", "NemotronHForCausalLM", "NemotronH_Nano_VL_V2")} | {
    "NemotronHPuzzleForCausalLM": "NemotronHForCausalLM",
    "NemotronH_Omni_Reasoning_V3": "NemotronH_Nano_VL_V2",
}


@dataclass
class LoadedRank:
    parameters: dict[str, torch.Tensor]
    unfilled: dict[str, torch.Tensor]
    """For each parameter that the loader did not write all of, a mask of the elements that it left."""
    unused_keys: list[str]
    """Checkpoint tensors of which nothing reached this rank. Under EP, the other ranks' experts are among them."""
    moe_kernels: dict[str, str]
    """The class that vLLM chose to run each block of experts."""


@contextmanager
def _default_dtype(dtype):
    """vLLM's own leaves the dtype set where loading raises, in older releases."""
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@lru_cache(maxsize=8)
def _config(checkpoint, sm, tp, dp, ep, **engine_arguments):
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs

    # Given only a name, vLLM would inspect the class in a child process, which has no pretend GPU.
    for architecture, built_as in ARCHITECTURES.items():
        ModelRegistry.register_model(architecture, ModelRegistry.models[built_as].load_model_cls())
    return EngineArgs(
        model=str(checkpoint),
        tensor_parallel_size=tp,
        data_parallel_size=dp,
        enable_expert_parallel=ep,
        distributed_executor_backend="mp",
        **(ENGINE_DEFAULTS | engine_arguments),
    ).create_engine_config()


def build_model(checkpoint, *, tp=1, dp=1, ep=False, rank=0, sm=90, moe_backend="auto", **engine_arguments):
    """The unloaded model of GPU number `rank` among `tp * dp`, and its `VllmConfig`."""
    pretend_gpu.install()
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model

    pretend_gpu.become(sm=sm, tp=tp, dp=dp, rank=rank)
    if dp > 1 and ep:  # The way in which ranks exchange tokens depends on it.
        engine_arguments["moe_backend"] = moe_backend
    config = _config(checkpoint, sm, tp, dp, ep, **engine_arguments)  # It takes as long as the model, so it is kept.
    config.kernel_config.moe_backend = moe_backend
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    with set_current_vllm_config(config), _default_dtype(config.model_config.dtype):
        return initialize_model(config), config


def load_rank(checkpoint: Path | str, past_errors: bool = False, **deployment: Any) -> LoadedRank:
    """Load `checkpoint` into the model that `build_model` gives. Whatever vLLM raises is passed on.

    With `past_errors`, each key is loaded by itself, and one that raises is left unused.
    """
    model, config = build_model(checkpoint, **deployment)
    initial = snapshot(model)
    unused_keys = _load(model, config, Path(checkpoint), past_errors)
    loaded = snapshot(model)

    # An element that the loader writes ends the same whatever it held before; one that it skips does not.
    twin, config = build_model(checkpoint, **deployment)
    for name, parameter in twin.named_parameters():
        if not (name.endswith("input_scale") and (initial[name] == 1).all()):  # There, 1 tells vLLM "not yet loaded".
            parameter.data.copy_((~bits(initial[name])).view(parameter.dtype))
    _load(twin, config, Path(checkpoint), past_errors)
    differences = {name: bits(value) != bits(loaded[name]) for name, value in snapshot(twin).items()}
    unfilled = {name: mask for name, mask in differences.items() if mask.any()}
    return LoadedRank(loaded, unfilled, unused_keys, moe_kernels(model))


def moe_kernels(model: torch.nn.Module) -> dict[str, str]:
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    return {
        name: (getattr(method, "experts_cls", None) or type(method)).__name__
        for name, method in methods.items()
        if hasattr(method, "moe")
    }


def snapshot(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: value.data.as_subclass(torch.Tensor).clone() for name, value in model.named_parameters()}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _load(model: torch.nn.Module, config: Any, checkpoint: Path, past_errors: bool) -> list[str]:
    from vllm.config import set_current_vllm_config

    tensors = {name: tensor.clone() for name, tensor in read_tensors(checkpoint)}
    tracker = KeyTracker(tensors, model)
    with set_current_vllm_config(config), _default_dtype(config.model_config.dtype), torch.no_grad(), tracker:
        for batch in ([item] for item in tensors.items()) if past_errors else [tensors.items()]:
            with suppress(*[Exception] * past_errors):
                model.load_weights(iter(batch))
    return sorted(tensors.keys() - tracker.used)


def read_tensors(checkpoint: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for shard in sorted(checkpoint.glob("*.safetensors")):
        yield from sorted(load_file(shard).items())


class KeyTracker(TorchDispatchMode):
    """Follows each checkpoint tensor through views and copies, and notes those that end in the model."""

    def __init__(self, tensors: dict[str, torch.Tensor], model: torch.nn.Module) -> None:
        super().__init__()
        self.origins = {self._address(tensor): {name} for name, tensor in tensors.items()}
        self.destinations = {self._address(tensor.data) for tensor in (*model.parameters(), *model.buffers())}
        self.used: set[str] = set()
        self.alive: list[torch.Tensor] = []  # A freed address could be given to an unrelated tensor.

    @staticmethod
    def _address(tensor: torch.Tensor) -> int:
        return tensor.untyped_storage().data_ptr()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        names = set().union(*(self.origins.get(self._address(tensor), ()) for tensor in inputs))
        for output in tree_leaves(result) if names else ():
            # A scalar taken out with item() cannot be followed further; loaders do that only to store it.
            if not isinstance(output, torch.Tensor) or self._address(output) in self.destinations:
                self.used |= names
            else:
                self.origins[self._address(output)] = names
                self.alive.append(output)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    for option, default in (("--tp", 1), ("--dp", 1), ("--rank", 0), ("--sm", 90)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--ep", action="store_true")
    parser.add_argument("--moe-backend", default="auto")
    parser.add_argument("--save", type=Path, help="write the rank's parameters to this safetensors file")
    options = vars(parser.parse_args())
    destination = options.pop("save")
    rank = load_rank(**options)
    if destination:
        save_file({name: value.contiguous() for name, value in rank.parameters.items()}, destination)
    unfilled = {name: f"{int(mask.sum())} of {mask.numel()}" for name, mask in rank.unfilled.items()}
    print(json.dumps({"moe_kernels": rank.moe_kernels, "unfilled": unfilled, "unused": rank.unused_keys}, indent=1))


if __name__ == "__main__":
    main()
