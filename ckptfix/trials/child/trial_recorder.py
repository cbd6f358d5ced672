"""In an engine's worker: give each module the trial's inputs in place of its own, and save what it makes of them.

It knows no engine and no model. It finds the layers as they are built, and a request by the tokens that are embedded.
"""

import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.modules import module as torch_modules

HEAD = "head"
# Not Triton's or torch's own launchers, nor the modules that merely hold the experts.
_KERNEL_CLASS = re.compile(
    r"(?!Compiled|Statically|(Shared|Routed)Experts).*(Kernel|Experts.*|Impl|Backend|Method|RunnerCore|Scheme)"
)
_KERNEL_METHOD = re.compile(r"apply(_weights|_monolithic)?|forward(_extend|_decode)?|run|__call__")
# Some 20 ms of waiting for the GPU, in which Python queues a module's kernels, so that only they are timed.
_HEAD_START_CYCLES = 40_000_000


def _first_rows(*values: Any) -> torch.Tensor | None:
    return next(
        (value for value in values if torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1), None
    )


def _output_of(result: Any, others: list[Any]) -> torch.Tensor | None:
    """A module that returns nothing has written into one of its `others`."""
    if result is None:
        return _first_rows(*others)
    return _first_rows(*(result if isinstance(result, tuple) else [getattr(result, "next_token_logits", result)]))


def _paired(ours: list[str], layer: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Pair a layer's children with ours by name, and the rest in their order."""
    theirs = {name: child for name, child in layer.named_children() if any(w.ndim > 1 for w in child.parameters())}
    paired = {name: theirs.pop(name) for name in ours if name in theirs}
    left = [name for name in ours if name not in paired]
    return paired | dict(zip(left, theirs.values(), strict=True)) if len(left) == len(theirs) else paired


def _traced(call: Callable[[], Any]) -> tuple[Any, list[str]]:
    """Return the result, and the innermost classes of kernel that took part in it."""
    found: dict[FrameType, str] = {}
    callers = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and _KERNEL_METHOD.fullmatch(frame.f_code.co_name):
            name = type(frame.f_locals.get("self")).__name__
            if _KERNEL_CLASS.fullmatch(name):
                found[frame] = name
                caller: FrameType | None = frame
                while caller := caller and caller.f_back:
                    callers.add(caller)

    sys.setprofile(note)
    try:
        result = call()
    finally:
        sys.setprofile(None)
    return result, [name for frame, name in found.items() if frame not in callers]


def _timed(call: Callable[[], Any], is_on_gpu: bool) -> tuple[Any, float]:
    if not is_on_gpu:
        began = time.perf_counter()
        return call(), time.perf_counter() - began
    cuda: Any = torch.cuda
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    result = call()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end) / 1000


class Recorder:
    """Writes a file for each request, module and rank, once the module has seen all of the request's tokens."""

    def __init__(self, folder: Path, inputs: Path) -> None:
        self.folder, self.inputs = folder, inputs
        self.candidates: list[torch.nn.Module] = []
        self.embedding: torch.nn.Module | None = None
        self.request: dict[str, Any] = {}
        self.done = 0
        self.step: slice | None = None
        """The request's positions that the engine is now running."""
        self.outputs: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.facts: dict[str, list[Any]] = defaultdict(list)

    def install(self) -> list[Any]:
        """Watch every module that this process builds from now on. Returns the hooks' handles."""
        return [
            torch_modules.register_module_module_registration_hook(self._note_module),
            torch_modules.register_module_forward_pre_hook(self._note_tokens),
        ]

    def _note_module(self, parent: torch.nn.Module, name: str, child: Any) -> None:
        if isinstance(child, torch.nn.ModuleList) or (name == "logits_processor" and child is not None):
            self.candidates.append(child)

    def _attach(self) -> None:
        with safe_open(self.inputs, "pt") as inputs:
            layers = json.loads(inputs.metadata()["layers"])
        for candidate in dict.fromkeys(self.candidates):
            modules = {}
            if not isinstance(candidate, torch.nn.ModuleList):
                modules[HEAD] = candidate
            elif len(candidate) == len(layers):
                for index, (ours, layer) in enumerate(zip(layers, candidate, strict=True)):
                    modules |= {f"{index}.{name}": child for name, child in _paired(ours, layer).items()}
            for name, module in modules.items():  # Not a hook, as engines also call `forward` themselves.
                module.forward = partial(self._run, name, module.forward)

    def _note_tokens(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        """Engines also run steps of their own: to warm up, and to keep pace with other ranks."""
        if "Embedding" not in type(module).__name__ or self.embedding not in (None, module):
            return
        self.step = None
        if not (arguments and torch.is_tensor(arguments[0]) and (self.folder / "request.json").exists()):
            return
        request = json.loads((self.folder / "request.json").read_text())
        if request != self.request:
            self.request, self.done = request, 0
            self.outputs.clear()
            self.facts.clear()
        tokens = arguments[0].flatten().tolist()
        if rest := request["prompt"][self.done :]:
            count = next((at for at, pair in enumerate(zip(tokens, rest, strict=False)) if pair[0] != pair[1]), None)
            count = min(len(tokens), len(rest)) if count is None else count
        else:
            count = int(self.done < len(request["prompt"]) + request["steps"])
        if count > (1 if self.done == 0 else 0):
            if self.embedding is None:
                self.embedding = module
                self._attach()
            self.step = slice(self.done, self.done + count)
            self.done += count

    def _given(self, name: str, own: torch.Tensor, step: slice) -> torch.Tensor | None:
        """Return the module's input with the trial's rows in it. Any padding stays as it is."""
        if self.request["inputs"] is None:
            return own if name == HEAD else None
        key = f"{name}.{self.request['inputs']}"
        with safe_open(self.inputs, "pt") as inputs:
            if key not in inputs.keys():  # noqa: SIM118 - it is no mapping.
                return None
            rows = inputs.get_slice(key)[step]
        given = own.clone(memory_format=torch.contiguous_format)
        flat = given.view(-1, given.shape[-1])
        if name == HEAD:  # It may get only the last token.
            rows = rows[max(0, len(rows) - len(flat)) :]
        if flat.shape[0] < rows.shape[0] or flat.shape[1] < rows.shape[1]:
            return None
        flat[: rows.shape[0], : rows.shape[1]] = rows.to(flat)
        return given

    def _run(self, name: str, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        step = self.step
        own = _first_rows(named.get("hidden_states"), *arguments, *named.values())
        if step is None or own is None or (given := self._given(name, own, step)) is None:
            return forward(*arguments, **named)
        others = [value for value in (*arguments, *named.values()) if value is not own]
        named = {key: given if value is own else value for key, value in named.items()}
        call = partial(forward, *(given if value is own else value for value in arguments), **named)

        purpose = self.request["purpose"]
        if purpose == "kernels":
            result, kernels = _traced(call)
            self.facts[name] += kernels or [type(getattr(forward, "__self__", forward)).__name__]
        elif purpose == "time":
            result, seconds = _timed(call, given.is_cuda)
            self.facts[name].append(seconds)
        else:
            result = call()
            self._keep(name, _output_of(result, others), step)
        if step.stop == len(self.request["prompt"]) + self.request["steps"]:
            self._save(name)
        return result

    def _keep(self, name: str, output: torch.Tensor | None, step: slice) -> None:
        if output is None:
            return
        rows = output.reshape(-1, output.shape[-1])[: step.stop - step.start]
        if name != HEAD:
            self.outputs[name].append(rows.to("cpu", copy=True))
        elif step.stop >= len(self.request["prompt"]):
            self.outputs[name].append(rows[-1:].to("cpu", copy=True))

    def _save(self, name: str) -> None:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        tensors = {"outputs": torch.cat(self.outputs[name])} if self.outputs[name] else {}
        facts = {"module": name, "request": self.request["name"], "rank": rank, "facts": self.facts[name]}
        save_file(
            tensors, self.folder / f"{self.request['name']}.{name}.{rank}.safetensors", {"trial": json.dumps(facts)}
        )
