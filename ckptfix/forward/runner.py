"""Run tokens through one model, a part of a layer at a time. Hidden states are [variants, tokens, hidden]."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from ckptfix.context import Progress, Team
from ckptfix.findings import CkptfixError, EnvironmentFailure, Refusal, finding
from ckptfix.forward.arithmetic import EXACT, Arithmetic, Range, Variant, to_bf16
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.weights import fetch, multiply, side_by_side, tensor
from ckptfix.models.architecture import QKV_ROLES, ExpertGroup
from ckptfix.models.layers import build_layers
from ckptfix.models.model import Matrix, Model, can_fuse, fuse
from ckptfix.storage.documents import Document

Activation = Callable[[torch.Tensor], torch.Tensor]
_LOGITS_AT_ONCE = 1 << 25
"""Of each variant. The head is decoded again for each such block."""
_LOGITS_IN_CACHE = 1 << 20
_HEAD_WEIGHTS_AT_ONCE = 1 << 24


class StreamedExperts(torch.nn.Module):
    """Decodes each expert that a token is routed to, uses it once for all such tokens, and lets it go."""

    def __init__(
        self, model: Model, expert_group: ExpertGroup, activation: Activation, arithmetic: Arithmetic, team: Team
    ) -> None:
        """`activation` takes gate and up interleaved, where there is a gate."""
        super().__init__()
        self.model, self.expert_group, self.arithmetic, self.team = model, expert_group, arithmetic, team
        self.activate = activation
        self.routing: torch.Tensor | None = None

    def _matrix(self, expert: int, role: str) -> Matrix:
        return self.model.matrices[self.expert_group.matrix(expert, role)]

    def _project(self, rows: torch.Tensor, matrix: Matrix, owners: torch.Tensor) -> torch.Tensor:
        result = multiply(rows, matrix)
        if matrix.bias is not None:
            result += tensor(matrix.bias, rows.device) * self.arithmetic.rows_with("expert_biases", owners)
        return self.arithmetic.stored(result, owners)

    def _run(self, expert: int, rows: torch.Tensor, owners: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
        def entering(role: str, inputs: torch.Tensor) -> torch.Tensor:
            slot = self.model.architecture.matrices[self.expert_group.matrix(expert, role)]
            return arithmetic.entering(slot, self._matrix(expert, role), inputs, owners)

        first = [self._matrix(expert, role) for role in self.expert_group.input_roles]
        if len(first) == 2 and can_fuse(*first):
            first = [fuse(first[0], first[1])]  # Mostly the very matrix that is stored, and far quicker to read.
        inputs = [entering(role, rows) for role in self.expert_group.input_roles]
        halves = [self._project(given, matrix, owners) for given, matrix in zip(inputs, first, strict=False)]
        inner = entering("down_proj", self.activate(torch.stack(halves, -1).flatten(1)))
        return self._project(inner, self._matrix(expert, "down_proj"), owners)

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """`hidden` is [tokens, width]; `chosen` and `shares` are the router's experts and weights, [tokens, top k]."""
        self.routing = chosen
        result = torch.zeros_like(hidden)
        owners = self.arithmetic.even_owners(hidden)

        def run(expert: int) -> tuple[torch.Tensor, torch.Tensor, Arithmetic]:
            tokens, places = (chosen == expert).nonzero(as_tuple=True)
            own = self.arithmetic.fork()
            return tokens, self._run(expert, hidden[tokens], owners[tokens], own) * shares[tokens, places, None], own

        # Sums are taken here and in order, so that they do not depend on which thread is first.
        with closing(side_by_side(self.team, run, torch.unique(chosen).tolist())) as outputs:
            for tokens, output, arithmetic in outputs:
                result.index_add_(0, tokens, output)
                self.arithmetic.join(arithmetic)
        return result


class Update(NamedTuple):
    """What one part adds to the hidden states."""

    values: torch.Tensor
    routing: torch.Tensor | None
    """The experts chosen, [variants, tokens, top k]."""


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and ("out of memory" in str(error) or "can't allocate memory" in str(error))


@contextmanager
def computing(team: Team) -> Iterator[None]:
    """Run torch without gradients or transformers' advice on kernels, and turn a full GPU into a plain error."""
    verbosity = transformers.logging.get_verbosity()
    precision = torch.get_float32_matmul_precision()
    transformers.logging.set_verbosity_error()
    torch.set_float32_matmul_precision("highest")
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, team.workers))  # torch knows neither --workers nor a container's CPU quota.
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        fix = "If a server fills the GPU, pass --device cpu. Shorter prompts and fewer --workers need less."
        raise EnvironmentFailure(finding("forward-failed", "--device", "It ran out of memory.", fix=fix)) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        torch.set_float32_matmul_precision(precision)
        torch.set_num_threads(threads)


@contextmanager
def _in_transformers() -> Iterator[None]:
    """The sizes were checked on reading, so what transformers rejects is a setting. Its errors have no common class."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CkptfixError | OSError | MemoryError) or _is_out_of_memory(error):
            raise
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        detail = f"transformers {transformers.__version__} cannot run this model's layers ({reason})."
        raise Refusal(finding("forward-failed", "config.json", detail)) from error


class _Fp8Cache:
    """Takes the place of transformers' cache in one attention layer. It only rounds, and keeps nothing."""

    def __init__(self, model: Model, attention: str, arithmetic: Arithmetic) -> None:
        self.model, self.attention, self.arithmetic = model, attention, arithmetic

    def _cached(self, letter: str, values: torch.Tensor) -> torch.Tensor:
        slot = self.model.architecture.matrices[f"{self.attention}.{letter}_proj"]
        return self.arithmetic.cached(slot, self.model.kv_scales.get(f"{slot.name}.{letter}_scale"), values)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *place: Any, **named: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._cached("k", keys), self._cached("v", values)


class Runner:
    """Runs prompts through one model. `prompts` may be replaced between passes, as by the next batch."""

    def __init__(
        self,
        model: Model,
        prompts: Prompts,
        device: str,
        team: Team,
        variants: Sequence[Variant] = (EXACT,),
        *,
        settings: Document | None = None,
        measures_ranges: bool = False,
    ) -> None:
        """`settings` stand in for the model's own. Ranges are measured on the first variant."""
        self.model = model
        self.prompts = prompts
        self.device = torch.device(device)
        self.team = team
        self.arithmetic = Arithmetic(variants, measures_ranges)
        with _in_transformers():
            self.layers = build_layers(model.architecture, settings or model.architecture.settings)
        self.sublayers = model.architecture.sublayers
        self.embedding = model.matrices[model.architecture.embedding]
        self.head = model.matrices["lm_head"]
        self.width = self.embedding.shape[1]
        self._names: dict[str, list[str]] = {}
        for name in (*model.matrices, *model.tensors):
            self._names.setdefault(".".join(name.split(".")[:4]), []).append(name)

    def matrices(self, index: int) -> dict[str, Matrix]:
        names = self._names[self.sublayers[index].name]
        return {name: self.model.matrices[name] for name in names if name in self.model.matrices}

    def stored_bytes(self, index: int) -> int:
        return sum(matrix.codes.nbytes for matrix in self.matrices(index).values())

    def embed(self) -> torch.Tensor:
        table = self.embedding.decoded()
        tokens = self.prompts.flat
        rows = {token: tensor(table[token : token + 1], torch.device("cpu")) for token in set(tokens)}
        hidden = torch.cat([rows[token] for token in tokens]).to(self.device)
        return self.arithmetic.stored(hidden.repeat(len(self.arithmetic.variants), 1, 1))

    def _normed(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        with _in_transformers():
            norm = self.layers.norm()
        _assign(norm, "weight", tensor(self.model.tensors[f"{name}.weight"], self.device))
        return self.arithmetic.stored(norm(hidden))

    def _entering(self, name: str, module: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        slot = self.model.architecture.matrices[name]
        rows = arguments[0].reshape(-1, arguments[0].shape[-1])
        rows = self.arithmetic.entering(slot, self.model.matrices[name], rows, self.arithmetic.even_owners(rows))
        return rows.view(arguments[0].shape)

    def _leaving(self, name: str, module: Any, arguments: Any, result: torch.Tensor) -> torch.Tensor:
        slot = self.model.architecture.matrices[name]
        result = self.arithmetic.stored(result)
        return self.arithmetic.attended(slot, result) if slot.role in QKV_ROLES else result

    def _route_in_bf16(self, router: Any, arguments: Any, result: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """Choose the experts from logits in bf16, which is where most of an engine's near ties fall the other way."""
        logits, shares, chosen = result
        rounded = self.arithmetic.rows_with("bf16", self.arithmetic.even_owners(logits))
        top = to_bf16(logits).topk(chosen.shape[1])
        return logits, torch.where(rounded, top.values.softmax(-1), shares), torch.where(rounded, top.indices, chosen)

    def _fill(self, mixer: Any, prefix: str) -> None:
        """Give an empty mixer all its weights but the routed experts'."""
        model = self.model
        slots = model.architecture.matrices
        names = [name for name in self._names[prefix] if name in slots and slots[name].expert is None]
        with closing(self.team.stream(lambda name: fetch(model.matrices[name], self.device), names)) as decoded:
            for name, weights in zip(names, decoded, strict=True):
                module = mixer.get_submodule(name.removeprefix(f"{prefix}."))
                _assign(module, "weight", weights.values)
                _assign(module, "bias", weights.bias)
                if isinstance(module, torch.nn.Linear):
                    module.register_forward_pre_hook(partial(self._entering, name))
                    module.register_forward_hook(partial(self._leaving, name))
                elif self.layers.has_bf16_router:
                    module.register_forward_hook(self._route_in_bf16)
        for name in self._names[prefix]:
            if name in model.tensors:
                owner, _, leaf = name.removeprefix(f"{prefix}.").rpartition(".")
                _assign(mixer.get_submodule(owner), leaf, tensor(model.tensors[name], self.device))
        if empty := [name for name, value in mixer.state_dict().items() if value.is_meta]:
            detail = f"transformers {transformers.__version__} wants {prefix}.{empty[0]}, which ckptfix does not know."
            fix = "Run: pip install 'transformers==5.27.*'"
            raise EnvironmentFailure(finding("forward-failed", "transformers", detail, fix=fix))

    def update(self, index: int, hidden: torch.Tensor) -> Update:
        """What this sublayer adds to `hidden`. Its weights are gone when this returns."""
        sublayer = self.sublayers[index]
        with _in_transformers(), torch.device("meta"):
            mixer, call = self.layers.module(index, max(self.prompts.lengths))
            if sublayer.kind == "moe":
                expert_group = self.model.architecture.expert_group(f"{sublayer.name}.experts")
                activation = self.layers.activation(mixer.experts)
                mixer.experts = StreamedExperts(self.model, expert_group, activation, self.arithmetic, self.team)
        self._fill(mixer.eval(), sublayer.name)
        normed = self._normed(sublayer.norm, hidden)
        cache = _Fp8Cache(self.model, sublayer.name, self.arithmetic) if self.model.kv_cache == "fp8" else None
        with _in_transformers():
            if sublayer.kind == "moe":
                return Update(call(mixer, normed, None), mixer.experts.routing.view(*hidden.shape[:2], -1))
            outputs = [call(mixer, prompt, cache) for prompt in torch.split(normed, self.prompts.lengths, 1)]
            return Update(torch.cat(outputs, 1), None)

    def total_bytes(self) -> int:
        """What one pass advances its progress by."""
        return sum(map(self.stored_bytes, range(len(self.sublayers))))

    def ranges(self) -> list[Range]:
        return list((self.arithmetic.ranges or {}).values())

    def final_hidden(self, progress: Progress) -> torch.Tensor:
        hidden = self.embed()
        for index in range(len(self.sublayers)):
            hidden = self.arithmetic.stored(hidden + self.update(index, hidden).values)
            progress.advance(self.stored_bytes(index))
        return hidden

    def logits(self, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield [variants, tokens, vocabulary] for so few tokens at a time that the passes over them stay in cache."""
        vocabulary = self.head.shape[0]
        for block in torch.split(hidden, max(1, _LOGITS_AT_ONCE // vocabulary), 1):
            bands = self._logit_bands(block)
            step = max(1, _LOGITS_IN_CACHE // vocabulary)
            for start in range(0, block.shape[1], step):
                yield torch.cat([band[:, start : start + step] for band in bands], -1)
            del bands  # Before the next are made.

    def _logit_bands(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        rows = self._normed(self.model.architecture.final_norm, hidden).reshape(-1, self.width)
        rows = self._entering("lm_head", None, (rows,))
        step = max(1, _HEAD_WEIGHTS_AT_ONCE // self.width)

        def band(start: int) -> torch.Tensor:
            logits = self.arithmetic.stored(multiply(rows, self.head.rows(slice(start, start + step))))
            return logits.view(*hidden.shape[:2], -1)

        return list(side_by_side(self.team, band, range(0, self.head.shape[0], step)))


def _assign(module: Any, name: str, value: torch.Tensor | None) -> None:
    is_buffer = name in dict(module.named_buffers(recurse=False))
    setattr(module, name, value if is_buffer or value is None else torch.nn.Parameter(value, requires_grad=False))
