"""One prompt's way through transformers' own `forward`, which waits wherever the hidden state has been added to.

A runner can so take all its prompts through one part of a layer, decode that part's weights once, and keep step with
another model. Each pass is a greenlet, since transformers' code cannot yield.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet

from ckptfix.forward.experts import Routed, StreamedExperts
from ckptfix.models.modules import is_norm

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")


class AtHidden(NamedTuple):
    """Between two parts. What is written into `hidden` is what the model goes on with."""

    hidden: torch.Tensor


class AtExperts(NamedTuple):
    """Before a layer's experts, whose output it waits for."""

    experts: StreamedExperts
    routed: Routed


class AtEnd(NamedTuple):
    """After the last norm, with what the module around the layers returned."""

    decoder: Any
    output: Any


Stop = AtHidden | AtExperts | AtEnd


class Pass(greenlet):
    """A call of the model that can be resumed."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__(lambda reply: call())
        self.stop: Stop | None = None
        self.decoder: Any = None
        self.modules: list[str] = []
        """The children of a layer that have run since the last hidden state."""
        self.known: list[torch.Tensor] = []
        """That state, and those children's outputs."""
        self.is_within_layer = False

    def resume(self, reply: torch.Tensor | None = None) -> None:
        """Go on to the next stop."""
        self.stop = self.switch(reply)


def _current() -> Pass:
    running = getcurrent()
    assert isinstance(running, Pass)
    return running


def wait(stop: Stop) -> Any:
    """Hand control back to the runner, and return its reply."""
    parent = _current().parent
    assert parent is not None
    return parent.switch(stop)


def _first_tensor(*values: Any) -> Any:
    return next((value for value in values if isinstance(value, torch.Tensor)), None)


def _tensor_of(output: Any) -> Any:
    return _first_tensor(*output) if isinstance(output, tuple | list) else output


def _wait_at(hidden: torch.Tensor, is_within_layer: bool) -> None:
    wait(AtHidden(hidden))
    running = _current()
    running.modules = []
    running.known = [hidden]
    running.is_within_layer = is_within_layer


def _before_layer(layer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    hidden = _first_tensor(named.get("hidden_states"), *arguments)
    if _current().stop is None:
        _wait_at(hidden, is_within_layer=False)
    _current().known.append(hidden)


def _after_layer(layer: Any, arguments: Any, output: Any) -> None:
    _wait_at(_tensor_of(output), is_within_layer=False)


def _before_norm_or_mlp(child: Any, arguments: tuple[Any, ...]) -> None:
    """An input that no child gave is one that the layer made itself: the hidden state, with its first part added."""
    running = _current()
    given = _first_tensor(*arguments)
    if given is None or running.is_within_layer or not running.modules or given.shape != running.known[0].shape:
        return
    if all(given.data_ptr() != known.data_ptr() for known in running.known):
        _wait_at(given, is_within_layer=True)


def _after_child(name: str, child: Any, arguments: Any, output: Any) -> None:
    running = _current()
    if isinstance(given := _tensor_of(output), torch.Tensor):
        running.known.append(given)
    if name not in running.modules and not is_norm(child) and any(True for _ in child.parameters()):
        running.modules.append(name)


def _before_decoder(decoder: Any, arguments: Any) -> None:
    if isinstance(running := getcurrent(), Pass) and running.decoder is None:
        running.decoder = decoder


def _after_decoder(decoder: Any, arguments: Any, output: Any) -> None:
    if isinstance(running := getcurrent(), Pass) and running.decoder is decoder:
        wait(AtEnd(decoder, output))


def children_of(name: str, module: Any) -> Iterator[tuple[str, Any]]:
    """Yield the modules that this one calls, with their whole names. A list is never called itself."""
    for own, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from children_of(f"{name}.{own}", child)
        else:
            yield f"{name}.{own}", child


def add_stops(model: Any, layers: str) -> None:
    """Make the model wait before its first layer, within and after each, and at the end of the module around them."""
    for layer_name, layer in children_of(layers, model.get_submodule(layers)):
        layer.register_forward_pre_hook(_before_layer, with_kwargs=True)
        layer.register_forward_hook(_after_layer)
        for name, child in children_of(layer_name, layer):
            if is_norm(child) or name.rpartition(".")[2] in _MLP_NAMES:
                child.register_forward_pre_hook(_before_norm_or_mlp, prepend=True)
            child.register_forward_hook(partial(_after_child, name))
    around = layers
    while around := around.rpartition(".")[0]:
        model.get_submodule(around).register_forward_pre_hook(_before_decoder)
        model.get_submodule(around).register_forward_hook(_after_decoder)
