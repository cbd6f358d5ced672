"""Takes the place of transformers' experts module, which would hold every expert of a layer at once."""

from collections.abc import Callable
from contextlib import closing

import torch

from ckptfix.forward.arithmetic import Arithmetic
from ckptfix.forward.weights import Weights, fetch
from ckptfix.models.matrix import Matrix, can_fuse, fuse
from ckptfix.models.model import Model
from ckptfix.models.slots import ExpertGroup
from ckptfix.workers import Team

Activation = Callable[[torch.Tensor], torch.Tensor]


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

    def _matrices(self, expert: int) -> list[Matrix]:
        return [self.model.matrices[self.expert_group.matrix(expert, role)] for role in self.expert_group.roles]

    def _fetch(self, expert: int, device: torch.device) -> list[Weights]:
        *first, down = self._matrices(expert)
        if len(first) == 2 and can_fuse(*first):
            first = [fuse(first[0], first[1])]  # Mostly the very matrix that is stored, and far quicker to read.
        return [fetch(matrix, device) for matrix in (*first, down)]

    def _entering(self, expert: int, role: str, rows: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        name = self.expert_group.matrix(expert, role)
        return self.arithmetic.entering(self.model.architecture.matrices[name], self.model.matrices[name], rows, owners)

    def _project(self, rows: torch.Tensor, weights: Weights, owners: torch.Tensor) -> torch.Tensor:
        result = rows @ weights.values.T
        if weights.bias is not None:
            result = result + weights.bias * self.arithmetic.rows_with("expert_biases", owners)
        return self.arithmetic.stored(result, owners)

    def forward(self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """`hidden` is [tokens, width]; `chosen` and `shares` are the router's experts and weights, [tokens, top k]."""
        self.routing = chosen
        result, all_owners = torch.zeros_like(hidden), self.arithmetic.even_owners(hidden)
        used = torch.unique(chosen).tolist()
        with closing(self.team.stream(lambda expert: self._fetch(expert, hidden.device), used)) as decoded:
            for expert, (*first, down) in zip(used, decoded, strict=True):
                tokens, places = (chosen == expert).nonzero(as_tuple=True)
                owners = all_owners[tokens]
                inputs = [
                    self._entering(expert, role, hidden[tokens], owners) for role in self.expert_group.input_roles
                ]
                halves = [self._project(rows, weights, owners) for rows, weights in zip(inputs, first, strict=False)]
                inner = self._entering(expert, "down_proj", self.activate(torch.stack(halves, -1).flatten(1)), owners)
                result.index_add_(0, tokens, self._project(inner, down, owners) * shares[tokens, places, None])
        return result
