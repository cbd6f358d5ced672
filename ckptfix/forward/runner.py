"""Run tokens through one model, a part of a layer at a time. Hidden states are [variants, tokens, hidden]."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import transformers

from ckptfix.context import Progress, Team
from ckptfix.findings import CkptfixError, EnvironmentFailure, Refusal, finding
from ckptfix.forward.arithmetic import EXACT, Arithmetic, Range, Variant
from ckptfix.forward.experts import Routed
from ckptfix.forward.filling import FilledModel
from ckptfix.forward.passes import AtEnd, AtExperts, AtHidden, Pass
from ckptfix.forward.prompts import Prompts
from ckptfix.models.architecture import Architecture
from ckptfix.models.blueprint import NoModules
from ckptfix.models.model import Matrix, Model
from ckptfix.models.modules import describe_error, quietly

LOGITS_AT_ONCE = 1 << 25
"""Of each variant. The head is decoded again for each such block."""
_LOGITS_IN_CACHE = 1 << 20


class LayerPart(NamedTuple):
    """One part of a layer, such as its attention, once it has run."""

    name: str
    kind: str
    """`attention`, `mamba` (any mixer with a state), `mlp` or `moe`."""
    matrices: dict[str, Matrix]
    hidden: torch.Tensor
    """With this part's output added."""
    routing: torch.Tensor | None
    """The experts chosen, [variants, tokens, top k]."""

    @property
    def stored_bytes(self) -> int:
        return sum(matrix.codes.nbytes for matrix in self.matrices.values())


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and ("out of memory" in str(error) or "can't allocate memory" in str(error))


@contextmanager
def computing(team: Team) -> Iterator[None]:
    """Run torch without gradients or transformers' advice on kernels, and turn a full GPU into a plain error."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, team.workers))  # torch knows neither --workers nor a container's CPU quota.
    try:
        with torch.no_grad(), quietly():
            yield
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        fix = "If a server fills the GPU, pass --device cpu. Shorter prompts and fewer --workers need less."
        raise EnvironmentFailure(finding("forward-failed", "--device", "It ran out of memory.", fix=fix)) from error
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_num_threads(threads)


@contextmanager
def in_transformers() -> Iterator[None]:
    """Turn transformers' errors into a refusal. The sizes were checked on reading, so what it rejects is a setting."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CkptfixError | OSError | MemoryError) or _is_out_of_memory(error):
            raise
        reason = str(error) if isinstance(error, NoModules) else describe_error(error)
        detail = f"transformers {transformers.__version__} cannot run this model ({reason})."
        raise Refusal(finding("forward-failed", "config.json", detail)) from error


class Runner:
    """Runs prompts through one model: `running`, then `step` until it gives None, and then `logits`."""

    def __init__(
        self,
        model: Model,
        device: str,
        team: Team,
        variants: Sequence[Variant] = (EXACT,),
        *,
        built_as: Architecture | None = None,
        measures_ranges: bool = False,
    ) -> None:
        """The settings of `built_as` stand in for the model's own. Ranges are measured on the first variant."""
        self.model = model
        self.device = torch.device(device)
        self.arithmetic = Arithmetic(variants, measures_ranges)
        with in_transformers():
            self._filled = FilledModel(model, built_as or model.architecture, self.device, self.arithmetic, team)
        self.embedding = model.matrices[model.architecture.embedding]
        self.head = self._filled.head
        self.width = self.embedding.shape[1]
        self._by_layer: dict[str, list[str]] = {}
        for slot in model.slots():
            if slot.layer and not slot.is_mtp and slot.kind != "tower":
                self._by_layer.setdefault(slot.layer, []).append(slot.name)
        self._passes: list[Pass] = []
        self._lengths: list[int] = []
        self._runs = Counter[str]()

    def total_bytes(self) -> int:
        """What one pass advances its progress by."""
        return sum(self.model.matrices[name].codes.nbytes for names in self._by_layer.values() for name in names)

    def ranges(self) -> list[Range]:
        return list((self.arithmetic.ranges or {}).values())

    def _call(self, ids: Sequence[int]) -> torch.Tensor:
        copies = torch.tensor([ids] * len(self.arithmetic.variants), device=self.device)
        logits: torch.Tensor = self._filled.module(input_ids=copies, use_cache=False).logits
        return logits

    def _states(self) -> list[torch.Tensor]:
        """Each prompt's hidden state, as views with the variants first and the tokens second."""
        states = [item.stop.hidden for item in self._passes if isinstance(item.stop, AtHidden)]
        is_usual = states[0].shape[:2] == (len(self.arithmetic.variants), self._lengths[0])
        return states if is_usual else [state.movedim(0, 2) for state in states]

    def _hidden(self) -> torch.Tensor:
        return self.arithmetic.stored(torch.cat([state.flatten(2) for state in self._states()], 1))

    @contextmanager
    def running(self, prompts: Prompts) -> Iterator[torch.Tensor]:
        """Start the prompts, and give the hidden states that enter the first layer."""
        self._passes = [Pass(partial(self._call, ids)) for ids in prompts.ids]
        self._lengths = prompts.lengths
        self._runs.clear()
        try:
            with in_transformers():
                for item in self._passes:
                    item.resume()
                hidden = self._hidden()
            yield hidden
        finally:
            for item in self._passes:
                item.throw()  # A greenlet that waits is never collected.
            self._passes = []

    def _run_experts(self) -> torch.Tensor | None:
        """Run the experts that the prompts wait for, once for all of them, and return the routing."""
        routing = None
        while stops := [item.stop for item in self._passes if isinstance(item.stop, AtExperts)]:
            routed = Routed(*map(torch.cat, zip(*(stop.routed for stop in stops), strict=True)))
            outputs = torch.split(stops[0].experts(routed), [len(stop.routed.hidden) for stop in stops])
            variants = len(self.arithmetic.variants)
            if len(routed.hidden) == variants * sum(self._lengths):
                routing = torch.cat([torch.unflatten(stop.routed.chosen, 0, (variants, -1)) for stop in stops], 1)
            for item, output in zip(self._passes, outputs, strict=True):
                item.resume(output)
        return routing

    def _describe(self, modules: list[str]) -> tuple[str, str, dict[str, Matrix]]:
        """Return the name, the kind and the matrices of the part that these modules make up."""
        prefixes = tuple(f"{module}." for module in modules)
        layer = next((layer for layer in self._by_layer if modules[0].startswith(f"{layer}.")), "")
        names = [name for name in self._by_layer.get(layer, ()) if f"{name}.".startswith(prefixes)]
        kinds = {self.model.architecture.matrices[name].kind for name in names}
        if "attention" in kinds or any(module.endswith(("attention", ".attn", "self_attn")) for module in modules):
            kind = "attention"
        elif any(name.startswith(prefixes) and "conv" in name for name in self.model.tensors):
            kind = "mamba"
        else:
            kind = "moe" if "experts" in kinds else "mlp"
        name = "+".join([modules[0], *(module.removeprefix(f"{layer}.") for module in modules[1:])])
        self._runs[name] += 1
        if self._runs[name] > 1:  # Some models go through their layers several times.
            name += f" (run {self._runs[name]})"
        return name, kind, {name: self.model.matrices[name] for name in names}

    def step(self, hidden: torch.Tensor) -> LayerPart | None:
        """Run the next part on these hidden states; after the last, the final norm. Its weights are then gone."""
        with in_transformers():
            for state, given in zip(self._states(), torch.split(hidden, self._lengths, 1), strict=True):
                state.copy_(given.view(state.shape))
            for item in self._passes:
                item.resume()
            routing = self._run_experts()
            self._filled.release()
            if isinstance(self._passes[0].stop, AtEnd):
                return None
            hidden = self._hidden()
        modules = [self._filled.name_of(module) for module in self._passes[0].modules]
        return LayerPart(*self._describe(modules), hidden, routing) if modules else self.step(hidden)

    def steps(self, hidden: torch.Tensor, progress: Progress) -> Iterator[LayerPart]:
        """Run every part, each on the last one's hidden states."""
        while step := self.step(hidden):
            hidden = step.hidden
            progress.advance(step.stored_bytes)
            yield step

    def last_states(self) -> torch.Tensor:
        """Return what the last norm gave, once `step` has given None."""
        ends = [item.stop for item in self._passes if isinstance(item.stop, AtEnd)]
        return self.arithmetic.stored(torch.cat([end.output[0] for end in ends], 1))

    def logits(self, hidden: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        """Yield [variants, tokens, vocabulary] for the last states, or for these, so few at a time as stay in cache."""
        decoder, output = next(item.stop for item in self._passes if isinstance(item.stop, AtEnd))
        if hidden is None:
            hidden = self.last_states()
        vocabulary = self.head.shape[0]
        for block in torch.split(hidden, max(1, LOGITS_AT_ONCE // vocabulary), 1):
            with in_transformers():
                logits = self._filled.logits_of(decoder, output, block)
            yield from torch.split(logits, max(1, _LOGITS_IN_CACHE // vocabulary), 1)
            del logits  # Before the next are made.

    def run(self, prompts: Prompts, progress: Progress) -> Iterator[torch.Tensor]:
        """Run the whole model, and yield its logits."""
        with self.running(prompts) as hidden:
            for _ in self.steps(hidden, progress):
                pass
            yield from self.logits()
