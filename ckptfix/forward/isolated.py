"""Run each module of a model by itself, on inputs that are given to it in place of the model's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent

from ckptfix.context import Team
from ckptfix.findings import Refusal
from ckptfix.forward.arithmetic import Variant
from ckptfix.forward.experts import Routed
from ckptfix.forward.passes import AtExperts, Pass, children_of
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import Runner, in_transformers
from ckptfix.models.model import Model
from ckptfix.models.modules import layers_of

_BY_TOKEN = ("mlp", "moe", "head")


class Module(NamedTuple):
    """A child of a layer that has matrices, or the head."""

    name: str
    kind: str
    """`attention`, `mamba`, `mlp`, `moe` or `head`."""
    layer: int | None
    attribute: str
    """Its name within the layer, in transformers."""
    matrices: tuple[str, ...]
    returned: int = 0
    """The length of the tuple that it returns, or 0 for a tensor."""

    @property
    def is_by_token(self) -> bool:
        """Whether a token's output depends on that token alone."""
        return self.kind in _BY_TOKEN


class Routing(NamedTuple):
    """Each token's experts, and their shares: [tokens, top k]. A negative number is no expert."""

    chosen: torch.Tensor
    shares: torch.Tensor

    def leaders(self) -> torch.Tensor:
        """Return the experts that have at least an even share of a token, and -1 in the other places."""
        shares = self.shares * (self.chosen >= 0)
        is_leading = shares * (self.chosen >= 0).sum(1, keepdim=True) >= 0.999 * shares.sum(1, keepdim=True)
        return torch.where(is_leading, self.chosen, -1)

    def rows_by_expert(self) -> dict[int, torch.Tensor]:
        """Return a mask of each chosen expert's tokens: those that it leads, if there are any."""
        leaders = self.leaders()
        masks = {}
        for expert in torch.unique(self.chosen[self.chosen >= 0]).tolist():
            led = (leaders == expert).any(1)
            masks[expert] = led if led.any() else (self.chosen == expert).any(1)
        return masks


class Outputs(NamedTuple):
    """What one module gave for all the prompts, end to end."""

    values: torch.Tensor
    """[variants, tokens, width]"""
    routing: Routing | None
    """That of the first variant."""


def _routing(routed: Routed, variants: int, tokens: int) -> Routing:
    """Experts that each get every token, as Llama 4's, have the tokens once for each expert."""
    chosen, shares = (
        part.reshape(-1, variants, tokens, part.shape[-1])[:, 0] for part in (routed.chosen, routed.shares)
    )
    return Routing(chosen.transpose(0, 1).flatten(1), shares.transpose(0, 1).flatten(1))


def _one_shorter(mask: torch.Tensor) -> torch.Tensor:
    """Hide the oldest token of a sliding window. Without a window, nothing changes."""
    window = int((mask[0, 0, -1] == 0).sum())
    if window == mask.shape[-1]:
        return mask
    return mask.masked_fill(torch.ones_like(mask[0, 0]).tril(1 - window).bool(), torch.finfo(mask.dtype).min)


def _token_tensors(arguments: Sequence[Any], named: Mapping[str, Any]) -> list[torch.Tensor]:
    values = (*arguments, *named.values())
    return [value for value in values if torch.is_tensor(value) and value.is_floating_point() and value.ndim in (2, 3)]


class IsolatedRunner(Runner):
    """Runs on the CPU, so that the GPU is the engine's alone."""

    def __init__(self, model: Model, team: Team, variants: Sequence[Variant]) -> None:
        super().__init__(model, "cpu", team, variants)
        self.modules: dict[str, Module] = {}
        self._children: dict[str, Any] = {}
        self._around: Callable[..., Any] | None = None
        self._routed: list[Routed] = []
        layers = layers_of(self._filled.module)
        for index, layer in enumerate(self._filled.module.get_submodule(layers)):
            for own, child in children_of(f"{layers}.{index}", layer):
                if any(weight.ndim > 1 for weight in child.parameters()):
                    name, kind, matrices = self._describe([self._filled.name_of(own)])
                    self.modules[name] = Module(name, kind, index, own.removeprefix(f"{layers}.{index}."), (*matrices,))
                    self._children[name] = child
                    child.forward = partial(self._call_module, name, child.forward)
        head = next(name for name, matrix in model.matrices.items() if matrix is self.head)
        self.head_module = Module("lm_head", "head", None, "head", (head,))

    def _call_module(self, name: str, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._around is None:
            return forward(*arguments, **named)
        return self._around(name, forward, arguments, named)

    def _run_experts(self) -> torch.Tensor | None:
        self._routed = [item.stop.routed for item in self._passes if isinstance(item.stop, AtExperts)]
        return super()._run_experts()

    def _steps(self, hidden: torch.Tensor, around: Callable[..., Any]) -> Iterator[None]:
        self._around = around
        try:
            while part := self.step(hidden):
                hidden = part.hidden
                yield
        finally:
            self._around = None

    def observe(self, ids: Sequence[int]) -> tuple[dict[Module, torch.Tensor], torch.Tensor]:
        """Return the inputs [tokens, hidden] that each module gets for this prompt, and the last token's logits.

        A module is left out unless it takes hidden states alone, and gives hidden states.
        """
        seen = {}

        def watch(name: str, forward: Callable[..., Any], arguments: Any, named: Any) -> Any:
            given = [tensor.clone() for tensor in _token_tensors(arguments, named)]
            result = forward(*arguments, **named)
            returned = len(result) if isinstance(result, tuple) else 0
            shapes = [tensor.shape[-2:] for tensor in (*given, result[0] if returned else result)]
            if shapes == [(len(ids), self.width)] * 2 and given[0].ndim == 3:
                seen[self.modules[name]._replace(returned=returned)] = given[0][0]
            return result

        with self.running(Prompts((tuple(ids),), "seeded")) as hidden:
            list(self._steps(hidden, watch))
            seen[self.head_module] = self.last_states()[0]
            return seen, next(self.logits(self.last_states()[:, -1:]))[0, 0]

    def route(self, module: Module, rows: torch.Tensor) -> Routing | None:
        """Return the experts that a module chooses for these rows, without running them. None if it does not say."""
        item = Pass(partial(self._children[module.name], rows[None]))
        try:
            with suppress(Refusal), in_transformers():
                item.resume()
            return _routing(item.stop.routed, 1, len(rows)) if isinstance(item.stop, AtExperts) else None
        finally:
            item.throw()

    def outputs(
        self,
        inputs: Mapping[Module, Sequence[torch.Tensor]],
        idle: Sequence[Module] = (),
        shortens_windows: bool = False,
    ) -> dict[Module, Outputs]:
        """Run each module on its own inputs, which are [tokens, hidden] for each prompt. The `idle` ones do not run."""
        variants = len(self.arithmetic.variants)
        modules = {module.name: module for module in (*idle, *inputs)}
        lengths = [len(rows) for rows in next(iter(inputs.values()))]
        values: dict[Module, list[torch.Tensor]] = {}
        places: dict[Module, list[torch.Tensor]] = {}
        results = {}

        def replace_inputs(name: str, forward: Callable[..., Any], arguments: Any, named: Any) -> Any:
            if (module := modules.get(name)) is None:
                return forward(*arguments, **named)
            (own,) = _token_tensors(arguments, named)
            if module in inputs:
                rows = inputs[module][self._passes.index(getcurrent())].float()  # type: ignore[arg-type]
                place = torch.arange(len(rows))
                if module.is_by_token:  # A long prompt repeats its rows.
                    rows, place = torch.unique(rows, dim=0, return_inverse=True)
                given = rows.repeat(variants, 1, 1)
                named = {key: given if value is own else value for key, value in named.items()}
                if shortens_windows and torch.is_tensor(mask := named.get("attention_mask")):
                    named["attention_mask"] = _one_shorter(mask)
                result = forward(*(given if value is own else value for value in arguments), **named)
                places.setdefault(module, []).append(place)
                output = result[0] if module.returned else result
                values.setdefault(module, []).append(output.view(given.shape)[:, place])
            nothing = torch.zeros_like(own)
            return (nothing, *[None] * (module.returned - 1)) if module.returned else nothing

        with self.running(Prompts(tuple((0,) * length for length in lengths), "seeded")) as hidden:
            for _ in self._steps(hidden, replace_inputs):
                for module in list(values):
                    routing = self._routing_at(places.pop(module)) if module.kind == "moe" else None
                    results[module] = Outputs(torch.cat(values.pop(module)[: len(lengths)], 1), routing)
            for module in inputs.keys() & {self.head_module}:
                rows = torch.cat(list(inputs[module])).float().repeat(variants, 1, 1)
                results[module] = Outputs(torch.cat(list(self.logits(rows)), 1), None)
        return {module: results[module] for module in inputs}

    def _routing_at(self, places: list[torch.Tensor]) -> Routing | None:
        """Return the routing that the last step had, with each prompt's rows in these places."""
        if len(self._routed) != len(places):
            return None
        variants = len(self.arithmetic.variants)
        routings = [
            _routing(own, variants, int(place.max()) + 1) for own, place in zip(self._routed, places, strict=True)
        ]
        chosen = [routing.chosen[place] for routing, place in zip(routings, places, strict=True)]
        shares = [routing.shares[place] for routing, place in zip(routings, places, strict=True)]
        return Routing(torch.cat(chosen), torch.cat(shares))
