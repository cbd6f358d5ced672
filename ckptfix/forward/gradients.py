"""Run a batch of prompts through a model and back, and see how a loss changes with each module's output.

Only each layer's input is kept on the way forward. On the way back the layer runs again, and so does each expert.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ckptfix.forward import Setting
from ckptfix.forward.arithmetic import Arithmetic, Variant
from ckptfix.forward.experts import Routed, StreamedExperts
from ckptfix.forward.filling import FilledModel
from ckptfix.forward.passes import children_of
from ckptfix.forward.weights import multiply, multiply_back, tensor
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model

Observer = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Takes a module's name, its output, what the donor's weights would give in its place, and the output's gradient."""


class _ByHand(torch.autograd.Function):
    """A step whose weights are read again on the way back, and not kept until then."""

    @staticmethod
    def forward(context: Any, forward: Callable[[], Any], backward: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        context.by_hand = backward
        return forward()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return None, None, *context.by_hand(gradient)


def _by_hand(forward: Callable[[], Any], backward: Callable[..., Any], *inputs: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = _ByHand.apply(forward, backward, *inputs)  # type: ignore[no-untyped-call]
    return output


def _projected(inputs: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    output = multiply(inputs.flatten(0, -2), matrix).view(*inputs.shape[:-1], -1)
    return output if matrix.bias is None else output + tensor(matrix.bias, output.device)


class WholeBatch(FilledModel):
    """A model that takes all its prompts in one call, padded on the right."""

    def __init__(
        self, model: Model, setting: Setting, donor: Model | None = None, observe: Observer | None = None
    ) -> None:
        """`observe` is told of each module in which the donor has other weights."""
        self.donor = donor or model
        self.observe = observe
        self.progress = setting.progress
        arithmetic = Arithmetic([Variant(kernels=setting.kernels)], measures_ranges=False)
        super().__init__(model, model.architecture, torch.device(setting.device), arithmetic, setting.team)
        self._end: tuple[Any, Any] = (None, None)
        self._inputs: dict[Any, torch.Tensor] = {}

    def last_states(self, ids: torch.Tensor) -> torch.Tensor:
        """Return what the last norm gives, as [prompts, tokens, hidden]."""
        self.module(input_ids=ids, use_cache=False)
        states: torch.Tensor = self._last_states
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Return the logits for [tokens, hidden] of the last states."""
        return self.logits_of(*self._end, states[None])[0]

    def _take_over_layers(self, layers: str) -> None:
        modules = [layer for _, layer in children_of(layers, self.module.get_submodule(layers))]
        self._bytes_of_layer = self.model.stored_bytes // len(modules)
        for layer in modules:
            layer.forward = partial(self._run_layer, layer.forward)
        around = layers
        while around := around.rpartition(".")[0]:
            self.module.get_submodule(around).register_forward_hook(self._after_decoder)

    def _after_decoder(self, decoder: Any, arguments: Any, output: Any) -> None:
        """The head gets a single token, since all the logits at once would be gigabytes."""
        if output is not self._end[1] and output[0].shape[1] > 1:
            self._last_states = output[0]
            output.last_hidden_state = output[0][:, :1]
        self._end = decoder, output

    def _run_layer(self, forward: Callable[..., Any], hidden: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        def run(given: torch.Tensor) -> Any:
            output = forward(given, *arguments, **named)
            self.release()
            self.progress.advance(self._bytes_of_layer)
            return output

        if not torch.is_grad_enabled():
            return run(hidden)
        return checkpoint(run, hidden.requires_grad_(), use_reentrant=True, preserve_rng_state=False)

    def _differs(self, name: str) -> bool:
        return self.donor.matrices.get(name) is not self.model.matrices.get(name)

    def _watch(self, name: str, output: torch.Tensor, with_donor: Callable[[], torch.Tensor]) -> None:
        observe = self.observe
        if observe and output.requires_grad:
            own = output.detach().clone()  # The model may write into it.
            output.register_hook(lambda gradient: observe(name, own, with_donor(), gradient))  # type: ignore[no-untyped-call]

    def _prepare(self, module: Any, name: str) -> None:
        is_watched = isinstance(module, torch.nn.Linear) and self._differs(name)
        if is_watched and module is not self.module.get_output_embeddings():
            # Ahead of the hooks that round its inputs and its outputs.
            module.register_forward_pre_hook(self._keep_inputs)
            module.register_forward_hook(self._watch_linear)
        super()._prepare(module, name)

    def _keep_inputs(self, module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        self._inputs[module] = arguments[0].detach()

    def _watch_linear(self, module: Any, arguments: Any, output: torch.Tensor) -> None:
        name = self._names[module]
        self._watch(name, output, partial(_projected, self._inputs.pop(module), self.donor.matrices[name]))

    def _run_experts(self, experts: StreamedExperts, routed: Routed) -> torch.Tensor:
        plain = routed._replace(hidden=routed.hidden.detach(), shares=routed.shares.detach())
        output = _by_hand(partial(experts, plain), partial(experts.gradients, plain), routed.hidden, routed.shares)
        group = experts.group
        if any(map(self._differs, group.matrices())):
            donated = StreamedExperts(self.donor, group, experts.module, self.arithmetic, self.team)
            self._watch(group.name, output, partial(donated, plain))
        return output

    def _logits(self, slot: Slot, hidden: torch.Tensor, empty: torch.Tensor, bias: Any = None) -> torch.Tensor:
        def backward(gradient: torch.Tensor) -> list[torch.Tensor]:
            return [multiply_back(gradient.flatten(0, -2), self.head).view(hidden.shape)]

        output = _by_hand(partial(super()._logits, slot, hidden.detach(), empty, bias), backward, hidden)
        if slot.kind == "lm_head" and self._differs(slot.name):
            self._watch(slot.name, output, partial(_projected, hidden.detach(), self.donor.matrices[slot.name]))
        return output
