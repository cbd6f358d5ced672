"""The routed experts of one layer, each decoded only if a token is routed to it."""

from contextlib import closing
from typing import Any, NamedTuple

import torch

from ckptfix.context import Team
from ckptfix.forward.arithmetic import Arithmetic
from ckptfix.forward.weights import differentiating, multiply, side_by_side, tensor
from ckptfix.models.architecture import ExpertGroup
from ckptfix.models.model import Matrix, Model, can_fuse, fuse


class Routed(NamedTuple):
    """Tokens on their way to the experts."""

    hidden: torch.Tensor
    """[tokens, width]"""
    chosen: torch.Tensor
    """[tokens, top k]. A negative number is no expert."""
    shares: torch.Tensor
    """[tokens, top k]"""
    owners: torch.Tensor
    """[tokens]. Each one's variant."""

    def experts(self) -> list[int]:
        """Return those that some token goes to."""
        return [expert for expert in torch.unique(self.chosen).tolist() if expert >= 0]


class StreamedExperts:
    """Decodes each expert that a token is routed to, uses it once for all such tokens, and lets it go."""

    def __init__(self, model: Model, group: ExpertGroup, module: Any, arithmetic: Arithmetic, team: Team) -> None:
        """`module` is transformers' empty one, which has the activation."""
        self.model, self.group, self.module, self.arithmetic, self.team = model, group, module, arithmetic, team

    def _matrix(self, expert: int, role: str) -> Matrix:
        return self.model.matrices[self.group.matrix(expert, role)]

    def _project(self, rows: torch.Tensor, matrix: Matrix, owners: torch.Tensor) -> torch.Tensor:
        result = multiply(rows, matrix)
        if matrix.bias is not None:
            result += tensor(matrix.bias, rows.device) * self.arithmetic.rows_with("expert_biases", owners)
        return self.arithmetic.stored(result, owners)

    def _activate(self, halves: list[torch.Tensor]) -> Any:
        """Take gate and up, or the two as one interleaved tensor, or up alone."""
        module = self.module
        if len(self.group.input_roles) == 1:
            return module.act_fn(halves[0])
        if not hasattr(module, "_apply_gate"):
            return module.act_fn(halves[0]) * halves[1]
        if self.model.architecture.family.stacks_experts:
            return module._apply_gate(torch.stack(halves, -1).flatten(1))
        return module._apply_gate(torch.cat(halves, -1))

    def _run(self, expert: int, rows: torch.Tensor, owners: torch.Tensor, arithmetic: Arithmetic) -> Any:
        def entering(role: str, inputs: torch.Tensor) -> torch.Tensor:
            slot = self.model.architecture.matrices[self.group.matrix(expert, role)]
            return arithmetic.entering(slot, self._matrix(expert, role), inputs, owners)

        if expert >= self.group.count:  # Some routers have more choices, which pass a token on as it is.
            return rows
        first = [self._matrix(expert, role) for role in self.group.input_roles]
        if self.model.architecture.family.stacks_experts and can_fuse(*first):
            first = [fuse(first[0], first[1])]  # Mostly the very matrix that is stored, and far quicker to read.
        inputs = [entering(role, rows) for role in self.group.input_roles]
        halves = [self._project(given, matrix, owners) for given, matrix in zip(inputs, first, strict=False)]
        inner = entering("down_proj", self._activate(halves))
        output = self._project(inner, self._matrix(expert, "down_proj"), owners)
        if getattr(self.module, "has_post_expert_norm", False):
            return self.module._apply_post_expert_norm(output, torch.full_like(owners, expert))
        return output

    def __call__(self, routed: Routed) -> torch.Tensor:
        """Return the sum of each token's experts' outputs, by their shares."""
        result = torch.zeros_like(routed.hidden)

        def run(expert: int) -> tuple[torch.Tensor, torch.Tensor, Arithmetic]:
            tokens, places = (routed.chosen == expert).nonzero(as_tuple=True)
            own = self.arithmetic.fork()
            output = self._run(expert, routed.hidden[tokens], routed.owners[tokens], own)
            return tokens, output * routed.shares[tokens, places, None], own

        # Sums are taken here and in order, so that they do not depend on which thread is first.
        with closing(side_by_side(self.team, run, routed.experts())) as outputs:
            for tokens, output, arithmetic in outputs:
                result.index_add_(0, tokens, output)
                self.arithmetic.join(arithmetic)
        return result

    def gradients(self, routed: Routed, of_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From the gradient of the experts' output, return those of the hidden states and of the shares."""
        of_hidden = torch.zeros_like(routed.hidden)
        of_shares = torch.zeros_like(routed.shares)

        def run(expert: int) -> tuple[torch.Tensor, ...]:
            tokens, places = (routed.chosen == expert).nonzero(as_tuple=True)
            given = routed.hidden[tokens].requires_grad_(), routed.shares[tokens, places].requires_grad_()
            with differentiating():
                output = self._run(expert, given[0], routed.owners[tokens], self.arithmetic) * given[1][:, None]
                return tokens, places, *torch.autograd.grad(output, given, of_output[tokens])

        with closing(side_by_side(self.team, run, routed.experts())) as results:
            for tokens, places, hidden, shares in results:
                of_hidden.index_add_(0, tokens, hidden)
                of_shares[tokens, places] = shares
        return of_hidden, of_shares
