"""Takes the place of transformers' experts module, which would hold every expert of a layer at once."""

from collections.abc import Callable
from contextlib import closing

import torch

from ckptfix.forward.arithmetic import Arithmetic
from ckptfix.forward.weights import multiply, side_by_side, tensor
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
        result, owners = torch.zeros_like(hidden), self.arithmetic.even_owners(hidden)

        def run(expert: int) -> tuple[torch.Tensor, torch.Tensor, Arithmetic]:
            (tokens, places), own = (chosen == expert).nonzero(as_tuple=True), self.arithmetic.fork()
            return tokens, self._run(expert, hidden[tokens], owners[tokens], own) * shares[tokens, places, None], own

        # Sums are taken here and in order, so that they do not depend on which thread is first.
        with closing(side_by_side(self.team, run, torch.unique(chosen).tolist())) as outputs:
            for tokens, output, arithmetic in outputs:
                result.index_add_(0, tokens, output)
                self.arithmetic.join(arithmetic)
        return result
