"""A plugin that breaks the real engine in the ways that PLANTED lists, or lets several ranks share one GPU."""

import functools
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

WRONG_EXPERT = 5


def around(owner, name, change):
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *given, **named: change(original, *given, **named)))


def around_experts(change):
    """`change` gets a call of the kernel that takes other arguments, the arguments, and the kernel's class."""
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

    def changed(original, kernel, *given, **named):
        named |= dict(zip(("hidden_states", "w1", "w2", "topk_weights", "topk_ids"), given, strict=False))
        return change(lambda **other: original(kernel, **named | other), named, type(kernel.fused_experts).__name__)

    around(FusedMoEKernel, "apply", changed)
    around(FusedMoEKernel, "apply_monolithic", lambda own, kernel, *a, **k: change(lambda: own(kernel, *a, **k), k, ""))


def before_marlin(change):
    """`change` gets each tensor of the first projection that has a row for each gate and up."""
    from ckptfix.plugin.vllm_experts import CkptfixExpertsMethod

    def prepare(original, method, tensors):
        rows = ("w13_weight", "w13_weight_scale", "w13_bias")
        as_bytes = {name: tensors[name].view(torch.uint8) if "scale" in name else tensors[name] for name in rows}
        return original(
            method, tensors | {name: change(own).view(tensors[name].dtype) for name, own in as_bytes.items()}
        )

    around(CkptfixExpertsMethod, "_prepare_marlin", prepare)


def undivided_down_bias(factor):
    """Without the plugin's workaround, Marlin multiplies the bias by its global scale."""
    from ckptfix.plugin import vllm_experts

    vllm_experts.divide_down_bias = lambda down: replace(down, bias=down.bias * float(factor))


def shifted_padding(real):
    """vLLM pads the rows as two halves, although they are interleaved."""

    def as_halves(rows):
        halves = rows[:, : 2 * int(real)].unflatten(1, (2, -1))
        return torch.cat([halves, rows[:, 2 * int(real) :].unflatten(1, (2, -1))], 2).flatten(1, 2)

    before_marlin(as_halves)


def exchanged():
    before_marlin(lambda rows: rows.unflatten(1, (-1, 2)).flip(2).flatten(1, 2))


def factor(size, spared="none"):
    around_experts(lambda call, named, kernel: call() * (1 if spared in kernel else float(size)))


def one_expert(size):
    def weaken(call, named, kernel):
        return call(topk_weights=named["topk_weights"] * torch.where(named["topk_ids"] == WRONG_EXPERT, float(size), 1))

    around_experts(weaken)


def one_rank(size):
    around_experts(lambda call, named, kernel: call() * (float(size) if torch.distributed.get_rank() == 1 else 1))


def is_decoding(named):
    return len(named["hidden_states"]) == 1 and Path(os.environ["TRIAL_FOLDER"], "request.json").exists()


def decoding(size):
    around_experts(lambda call, named, kernel: call() * (float(size) if is_decoding(named) else 1))


def crash():
    def out_of_bounds(call, named, kernel):
        output = call()
        return output[torch.tensor([1 << 30], device=output.device)] if is_decoding(named) else output

    around_experts(out_of_bounds)


def hang():
    around_experts(lambda call, named, kernel: time.sleep(9999) if is_decoding(named) else call())


def few_backends():
    """Each that a search tries takes a core for half a minute, if only to be refused."""
    from vllm.config import kernel

    kernel.InTreeMoEBackend = Literal["auto", "triton", "marlin", "humming"]


def one_gpu():
    """NCCL refuses two ranks on one GPU."""
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu_worker import Worker

    def on_first_gpu(original, worker):
        worker.local_rank = 0
        return original(worker)

    type(current_platform).dist_backend = "gloo"
    around(Worker, "init_device", on_first_gpu)


@functools.cache
def plant():
    for entry in filter(None, os.environ.get("PLANTED", "").split(",")):
        name, *arguments = entry.split(":")
        globals()[name](*arguments)


@functools.cache
def plant_in_sglang():
    if size := os.environ.get("PLANTED", "").partition("factor:")[2]:
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

        around(FusedMoE, "forward", lambda original, *given, **named: original(*given, **named) * float(size))
