"""Give transformers' empty modules a checkpoint's weights when they are called, and imitate a server's roundings."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ckptfix.context import Team
from ckptfix.forward.arithmetic import Arithmetic
from ckptfix.forward.attention import attend_in_blocks
from ckptfix.forward.experts import Routed, StreamedExperts
from ckptfix.forward.passes import AtExperts, add_stops, children_of, wait
from ckptfix.forward.weights import fetch, multiply, side_by_side, tensor
from ckptfix.mappers.stacks import STACKED_PROJECTIONS
from ckptfix.models.architecture import QKV_ROLES, Architecture, Slot
from ckptfix.models.blueprint import NoModules
from ckptfix.models.model import Matrix, Model
from ckptfix.models.modules import empty_model, is_norm, layers_of
from ckptfix.models.modules.blueprints import rearranged

_HEAD_WEIGHTS_AT_ONCE = 1 << 24
# The projections whose outputs attention over an FP8 cache rounds.
_ATTENDED_ROLES = (*QKV_ROLES, "qkv_proj", "query_key_value", "kv_a_proj_with_mqa")


class _Fp8Cache:
    """Takes the place of transformers' cache in one attention layer. It only rounds, and keeps nothing."""

    def __init__(self, model: Model, attention: str, arithmetic: Arithmetic) -> None:
        self.model, self.attention, self.arithmetic = model, attention, arithmetic

    def _cached(self, letter: str, values: torch.Tensor) -> torch.Tensor:
        slot = self.model.architecture.matrices[f"{self.attention}.{letter}_proj"]
        return self.arithmetic.cached(slot, self.model.kv_scales.get(f"{slot.name}.{letter}_scale"), values)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *unused: Any, **named: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._cached("k", keys), self._cached("v", values)

    def hand_over(self, attention: Any, arguments: Any, named: dict[str, Any]) -> None:
        """transformers' releases name the cache differently."""
        named.update(dict.fromkeys(named.keys() & {"cache", "past_key_values"}, self))


class _WithLinear(TorchFunctionMode):
    """Runs a module's own `forward` with another function for its matrix product."""

    def __init__(self, forward: Callable[..., Any], linear: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.forward, self.linear = forward, linear

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return (self.linear if function is torch.nn.functional.linear else function)(*arguments, **named or {})

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        with self:
            return self.forward(*arguments, **named)


class _Leaf(NamedTuple):
    """One tensor of a module, and what stands there until it is filled."""

    module: Any
    name: str
    empty: torch.Tensor

    @property
    def is_large(self) -> bool:
        """Whether it is a matrix or a stack of them, and not a vector or a buffer."""
        return self.empty.ndim > 1 and self.empty.is_meta


def _assign(module: Any, name: str, value: torch.Tensor) -> None:
    setattr(module, name, value if name in module._buffers else torch.nn.Parameter(value, requires_grad=False))


class FilledModel:
    """transformers' model, with the weights of only those modules that have run since the last `release`."""

    def __init__(
        self, model: Model, built_as: Architecture, device: torch.device, arithmetic: Arithmetic, team: Team
    ) -> None:
        """`built_as` gives the config, and must have the model's sizes. Raises NoModules."""
        self.model, self.device, self.arithmetic, self.team = model, device, arithmetic, team
        self.module = empty_model(built_as)
        respell = model.architecture.family.respell
        self._names = {module: respell(f"{name}.")[:-1] for name, module in self.module.named_modules()}
        self._streamed: set[Any] = set()
        """The modules whose matrices are never held whole."""
        self._groups = {group.name: group for group in model.architecture.expert_groups}
        self._held: list[_Leaf] = []
        self._compute_buffers()
        for module, name in self._names.items():
            self._prepare(module, name)

        layers = layers_of(self.module)
        self._take_over_layers(layers)
        lazy = set()
        for layer_name, layer in children_of(layers, self.module.get_submodule(layers)):
            for _, child in children_of(layer_name, layer):
                lazy.update(child.modules())
                if is_norm(child):
                    child.register_forward_hook(self._as_stored)
        for module in lazy:
            module.register_forward_pre_hook(self._fill_on_call)
        leaves = [leaf for module in self._names for leaf in self._leaves(module)]
        self._fill([leaf for leaf in leaves if leaf.module not in lazy or not leaf.is_large])

    def name_of(self, module_name: str) -> str:
        """Return the model's name for one of transformers' modules."""
        return self._names[self.module.get_submodule(module_name)]

    def _take_over_layers(self, layers: str) -> None:
        add_stops(self.module, layers)

    def logits_of(self, decoder: Any, output: Any, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits for these last states. `output` is what `decoder`, the module around the layers, once gave.

        The model is called with its layers left out, since it may scale or cap its logits.
        """
        output.last_hidden_state = hidden
        decoder.forward = lambda *arguments, **named: output
        try:
            ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=self.device)
            logits: torch.Tensor = self.module(input_ids=ids, use_cache=False).logits
        finally:
            del decoder.forward
        return logits

    def _compute_buffers(self) -> None:
        """Those that follow from the config, such as a rope's frequencies, are set as transformers sets them."""
        for module in self._names:
            for name, buffer in list(module.named_buffers(recurse=False)):
                _assign(module, name, torch.zeros_like(buffer, device=self.device))
        for weight in self.module.parameters():
            weight._is_hf_initialized = True  # As a loaded one is. Drawing even an empty one takes time.
        self.module.initialize_weights()

    def _matrix_of(self, module: Any) -> tuple[Slot, Matrix] | None:
        """A head that is tied, and not stored, is the embedding."""
        name = self._names[module]
        slots = self.model.architecture.matrices
        if name not in slots and f"{name}.weight" in self.module.all_tied_weights_keys:
            name = self.module.all_tied_weights_keys[f"{name}.weight"].removesuffix(".weight")
        return (slots[name], self.model.matrices[name]) if name in slots else None

    def _prepare(self, module: Any, name: str) -> None:
        architecture = self.model.architecture
        attend_in_blocks(module)
        if name in self._groups and isinstance(getattr(module, "down_proj", None), torch.Tensor):
            experts = StreamedExperts(self.model, self._groups[name], module, self.arithmetic, self.team)
            module.forward = partial(self._route, experts)
            self._streamed.add(module)
        if name in architecture.attentions and self.model.kv_cache == "fp8":
            module.register_forward_pre_hook(_Fp8Cache(self.model, name, self.arithmetic).hand_over, with_kwargs=True)
        if (found := self._matrix_of(module)) is None:
            return
        slot, matrix = found
        if module is self.module.get_output_embeddings():
            self.head = matrix
            module.forward = _WithLinear(module.forward, partial(self._logits, slot))
            self._streamed.add(module)
        elif module is self.module.get_input_embeddings() or ".embed_tokens" in name:
            module.padding_idx = None
            _assign(module, "weight", torch.empty(0, matrix.shape[1], device=self.device))
            module.register_forward_pre_hook(partial(self._embed, matrix))
            self._streamed.add(module)
        elif isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, given: (self._entering(slot, matrix, given[0]), *given[1:]))
            module.register_forward_hook(partial(self._leaving, slot))
        # A router with a bias to balance its experts works in float32, in engines too.
        if slot.kind == "router" and not hasattr(module, "e_score_correction_bias"):
            module.forward = _WithLinear(module.forward, self._router_logits)

    def _leaves(self, module: Any) -> Iterator[_Leaf]:
        for name, empty in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not (module in self._streamed and (name == "weight" or name.startswith(STACKED_PROJECTIONS))):
                yield _Leaf(module, name, empty)

    def _read(self, leaf: _Leaf) -> torch.Tensor:
        name = f"{self._names[leaf.module]}.{leaf.name}"
        if name not in self.model.tensors:
            name = self.module.all_tied_weights_keys.get(name, name)
        _, matrix = self._matrix_of(leaf.module) or (None, None)
        if matrix and leaf.name == "weight":
            return fetch(matrix, self.device)
        if matrix and matrix.bias and leaf.name == "bias":
            return tensor(matrix.bias, self.device)
        if (array := self.model.tensors.get(name)) is None:
            return self._made(name) if leaf.empty.is_meta else leaf.empty
        if leaf.empty.is_floating_point():
            return tensor(array, self.device)
        return torch.tensor(array.read(), dtype=leaf.empty.dtype, device=self.device)

    def _made(self, name: str) -> torch.Tensor:
        """Return a tensor that transformers makes of others as it loads them."""
        model = self.model
        arrays = {f"{own}.weight": matrix.decoded() for own, matrix in model.matrices.items() if ".experts." not in own}
        arrays |= {f"{own}.bias": matrix.bias for own, matrix in model.matrices.items() if matrix.bias}
        blueprint = model.architecture.blueprint
        sources = {
            source: tensor(array, self.device)
            for source, array in (arrays | dict(model.tensors)).items()
            if blueprint and name in blueprint.made_from(source)
        }
        if not sources:
            raise NoModules(f"it wants {name}, which the checkpoint does not have")
        return rearranged(self.module, sources)[name]

    def _fill(self, leaves: list[_Leaf]) -> None:
        with closing(self.team.stream(self._read, leaves)) as values:
            for leaf, value in zip(leaves, values, strict=True):
                _assign(leaf.module, leaf.name, value)

    def _fill_on_call(self, called: Any, arguments: Any) -> None:
        """All that is under the module, since it may use its children's weights without calling them."""
        if leaves := [leaf for module in called.modules() for leaf in self._leaves(module) if leaf.is_large]:
            self._fill(leaves)
            self._held += leaves

    def release(self) -> None:
        """Let go of the layers' matrices."""
        for leaf in self._held:
            _assign(*leaf)
        self._held = []

    def _embed(self, table: Matrix, module: Any, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Give the module just these tokens' rows, and the tokens' places among them."""
        tokens, places = torch.unique(arguments[0], return_inverse=True)
        rows = [tensor(table.decoded()[token : token + 1], torch.device("cpu")) for token in tokens.tolist()]
        _assign(module, "weight", torch.cat(rows).to(self.device))
        return torch.as_tensor(places)

    def _as_stored(self, module: Any, arguments: Any, result: Any) -> Any:
        return self.arithmetic.stored(result) if isinstance(result, torch.Tensor) else result

    def _entering(self, slot: Slot, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        return self.arithmetic.entering(slot, matrix, rows, self.arithmetic.even_owners(rows)).view(inputs.shape)

    def _leaving(self, slot: Slot, module: Any, arguments: Any, result: Any) -> Any:
        result = self._as_stored(module, arguments, result)
        return self.arithmetic.attended(slot, result) if slot.role in _ATTENDED_ROLES else result

    def _route(self, experts: StreamedExperts, hidden: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        """Experts that get no routing, as Llama 4's, each get every token, as zeros if it is not theirs."""
        if routing := [*arguments, *named.values()]:
            chosen, shares = routing[:2]
            return self._run_experts(experts, Routed(hidden, chosen, shares, self.arithmetic.even_owners(hidden)))
        count = experts.group.count
        places = torch.arange(count, device=hidden.device).repeat_interleave(len(hidden) // count)[:, None]
        chosen = torch.where(hidden.any(-1, keepdim=True), places, -1)
        owners = self.arithmetic.even_owners(hidden[: len(hidden) // count]).repeat(count)
        return self._run_experts(experts, Routed(hidden, chosen, torch.ones_like(hidden[:, :1]), owners))

    def _run_experts(self, experts: StreamedExperts, routed: Routed) -> Any:
        return wait(AtExperts(experts, routed))

    def _router_logits(self, *arguments: Any, **named: Any) -> torch.Tensor:
        """Engines choose experts from logits in bf16, which is where most of their near ties fall the other way."""
        return self.arithmetic.stored(torch.nn.functional.linear(*arguments, **named))

    def _logits(self, slot: Slot, hidden: torch.Tensor, empty: torch.Tensor, bias: Any = None) -> torch.Tensor:
        rows = self._entering(slot, self.head, hidden).flatten(0, -2)
        step = max(1, _HEAD_WEIGHTS_AT_ONCE // rows.shape[1])
        logits = rows.new_empty(len(rows), self.head.shape[0])

        def band(start: int) -> None:
            cut = slice(start, start + step)
            product = multiply(rows, self.head.rows(cut))
            logits[:, cut] = self.arithmetic.stored(product if bias is None else product + bias[cut])

        list(side_by_side(self.team, band, range(0, self.head.shape[0], step)))
        return logits.view(*hidden.shape[:-1], -1)
