"""What each module is given: real inputs from the built-in text, made into a long prompt and a short one.

The short prompt is the long one's start, slightly disturbed. A kernel that rounds its inputs errs differently on the
two, and a wrong one errs alike.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ckptfix.context import Team
from ckptfix.findings import Refusal, finding
from ckptfix.forward.arithmetic import Variant
from ckptfix.forward.isolated import IsolatedRunner, Module, Routing
from ckptfix.forward.prompts import prompts_for
from ckptfix.forward.weights import fetch
from ckptfix.remedies import by_verifying
from ckptfix.trials.cut import Cut
from ckptfix.trials.lengths import Lengths

_DISTURBANCE = 0.03
_ROWS_FOR_AN_EXPERT = 6
# Pushes towards an expert's row of the router, as shares of the input's length.
_PUSHES = (0.0, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56)
# A row whose experts change under so small a disturbance is a near tie, which a right kernel may break either way.
_TIE_DISTURBANCE, _TIE_TRIES = 0.02, 6
_FEWEST_ROWS = 32
_TIMINGS = 5


@dataclass(frozen=True)
class TrialInputs:
    """For each module that is compared, its rows for the long prompt and for the short, with their decoding steps."""

    lengths: Lengths
    rows: dict[Module, tuple[torch.Tensor, torch.Tensor]]
    has_no_ties: frozenset[Module]
    idle: tuple[Module, ...]
    """The other modules that take and give hidden states."""
    layers: list[list[Module]]
    """Every module of each layer."""
    text: tuple[int, ...]
    text_logits: torch.Tensor
    """For the last token of `text`, which is run with every module's own inputs."""

    def compared_rows(self, module: Module) -> list[torch.Tensor]:
        """The head runs only where a token is to be chosen."""
        start = -self.lengths.steps - 1 if module.layer is None else 0
        return [rows[start:] for rows in self.rows[module]]

    def requests(self) -> Iterator[dict[str, Any]]:
        """Each has a token of its own, by which the recorder knows it, and which no cached prefix starts with."""
        lengths = self.lengths
        plan = [("long", "outputs", "long", lengths.steps), ("short", "outputs", "short", lengths.steps)]
        plan += [("kernels", "kernels", "long", 1)]
        plan += [(f"time{number}", "time", "short", 0) for number in range(_TIMINGS)]
        tokens = (token for token in count(3) if token != self.text[0])
        for (name, purpose, inputs, steps), token in zip(plan, tokens, strict=False):
            prompt = [token] * getattr(lengths, inputs)
            yield {"name": name, "purpose": purpose, "inputs": inputs, "prompt": prompt, "steps": steps}
        yield {"name": "text", "purpose": "outputs", "inputs": None, "prompt": self.text, "steps": 0}

    def save(self, path: Path) -> None:
        """Write the file for which the engine's process waits."""
        tensors = {
            f"{key_of(module)}.{prompt}": rows
            for module, prompts in self.rows.items()
            for prompt, rows in zip(("long", "short"), prompts, strict=True)
        }
        layers = [[module.attribute for module in modules] for modules in self.layers]
        unfinished = path.with_suffix(".part")
        save_file(tensors, unfinished, {"layers": json.dumps(layers), "requests": json.dumps(list(self.requests()))})
        unfinished.replace(path)


def key_of(module: Module) -> str:
    """Return the name by which the recorder knows a module."""
    return module.attribute if module.layer is None else f"{module.layer}.{module.attribute}"


def _disturbed(rows: torch.Tensor, share: float, draw: torch.Generator) -> torch.Tensor:
    """Each value moves by a share of itself, so that padding stays zero."""
    return (rows * (1 + share * torch.randn(rows.shape, generator=draw))).bfloat16()


def _drawn(rows: torch.Tensor, total: int, draw: torch.Generator) -> torch.Tensor:
    return rows[torch.randint(len(rows), (total,), generator=draw)]


def _looking_far(real: torch.Tensor, lengths: Lengths, draw: torch.Generator) -> torch.Tensor:
    """Text makes attention look at its neighbours. With random signs, any earlier token may score highest."""
    start = real[: lengths.short + lengths.steps]
    rest = _drawn(real, lengths.long + lengths.steps - len(start), draw)
    return torch.cat([start, rest * (2 * torch.randint(2, rest.shape, generator=draw) - 1)])


class _Steering:
    """Finds rows that are no near tie, and some for each expert."""

    def __init__(self, runner: IsolatedRunner, module: Module, draw: torch.Generator) -> None:
        self.runner, self.module, self.draw = runner, module, draw

    def _route(self, rows: torch.Tensor) -> Routing:
        routing = self.runner.route(self.module, rows.bfloat16().float())
        assert routing is not None
        return routing

    def without_ties(self, rows: torch.Tensor) -> torch.Tensor:
        """Return a mask of the rows whose experts are beyond doubt."""
        chosen = self._route(rows).chosen.sort().values
        is_steady = torch.ones(len(rows), dtype=torch.bool)
        for _ in range(_TIE_TRIES):
            moved = self._route(_disturbed(rows, _TIE_DISTURBANCE, self.draw))
            is_steady &= (moved.chosen.sort().values == chosen).all(1)
        return is_steady

    def rows_for_experts(self, real: torch.Tensor) -> torch.Tensor:
        """Push real rows towards each expert as little as will do. Every expert's first row comes first."""
        model = self.runner.model
        routers = [name for name in self.module.matrices if model.architecture.matrices[name].kind == "router"]
        if len(routers) != 1 or model.matrices[routers[0]].shape[1] != real.shape[1]:
            return real[:0]
        router = fetch(model.matrices[routers[0]], real.device)
        found: list[list[torch.Tensor]] = [[] for _ in router]
        # An expert with a low bias beside a saturating score wins only where all the others' scores fall.
        lowering = torch.nn.functional.normalize(-torch.linalg.pinv(router).sum(1), dim=0)
        for lowers, push in product((False, True), _PUSHES):
            lacking = [expert for expert, rows in enumerate(found) if len(rows) < _ROWS_FOR_AN_EXPERT]
            if not lacking:
                break
            experts = torch.tensor(lacking).repeat(2 * _ROWS_FOR_AN_EXPERT)
            rows = _drawn(real, len(experts), self.draw)
            rivals = router[self._route(rows).leaders().amax(1)]
            directions = torch.nn.functional.normalize(router[experts] - (rivals + router.mean(0)) / 2, dim=1)
            if lowers:
                directions = torch.nn.functional.normalize(directions + 3 * lowering, dim=1)
            rows = (rows + push * rows.norm(dim=1, keepdim=True) * directions) / (1 + push**2) ** 0.5
            routing = self._route(rows)
            has_arrived = ((routing.chosen if push == _PUSHES[-1] else routing.leaders()) == experts[:, None]).any(1)
            experts, rows = experts[has_arrived], rows[has_arrived]
            if len(rows):
                is_steady = self.without_ties(rows)
                for expert, row in zip(experts[is_steady].tolist(), rows[is_steady], strict=True):
                    found[expert].append(row)
        in_turn = [rows[turn] for turn in range(_ROWS_FOR_AN_EXPERT) for rows in found if turn < len(rows)]
        return torch.stack(in_turn) if in_turn else real[:0]


def _long_rows(
    runner: IsolatedRunner, module: Module, real: torch.Tensor, lengths: Lengths, draw: torch.Generator
) -> tuple[torch.Tensor, bool]:
    """Return a module's rows for the long prompt, and whether they are sure to hold no near tie of a router."""
    if not module.is_by_token:
        return _looking_far(real, lengths, draw), True
    steered = real[:0]
    has_no_ties = module.kind != "moe"
    if module.kind == "moe" and runner.route(module, real[:1]):
        steering = _Steering(runner, module, draw)
        steady = real[steering.without_ties(real)]
        if has_no_ties := len(steady) >= _FEWEST_ROWS:
            real, steered = steady, steering.rows_for_experts(real)
    total = lengths.long + lengths.steps
    rows = [_drawn(real, lengths.short, draw), steered, _drawn(torch.cat([real, steered]), total, draw)]
    return torch.cat(rows)[:total], has_no_ties


def make_inputs(cut: Cut, lengths: Lengths, team: Team) -> TrialInputs:
    """Run the built-in text through the cut, and make each module's inputs of what it got."""
    architecture = cut.model.architecture
    text = tuple(islice(prompts_for(architecture, None, [cut.folder]).flat, lengths.long))
    runner = IsolatedRunner(cut.model, team, [Variant(bf16=True)])
    observed, logits = runner.observe(text)
    if not logits.isfinite().all():
        detail = "The checkpoint's own first layers give NaN or infinity, so no engine can be right."
        raise Refusal(finding("forward-not-finite", (), detail, fix=by_verifying("Run:")))

    draw = torch.Generator().manual_seed(0)
    rows = {}
    has_no_ties = set()
    for module, real in observed.items():
        if module.layer is None or module.layer in cut.compared:
            long, is_steady = _long_rows(runner, module, real, lengths, draw)
            rows[module] = long.bfloat16(), _disturbed(long[: lengths.short + lengths.steps], _DISTURBANCE, draw)
            if is_steady:
                has_no_ties.add(module)
    return TrialInputs(
        lengths=lengths,
        rows=rows,
        has_no_ties=frozenset(has_no_ties),
        idle=tuple(observed.keys() - rows.keys()),
        layers=[[module for module in runner.modules.values() if module.layer == index] for index in range(cut.layers)],
        text=text,
        text_logits=logits,
    )
