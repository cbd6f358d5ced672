"""The places that a model has for tensors, and what each of their axes means."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["hidden", "intermediate", "shared", "mlp", "hidden twice"]
"""The axes that can be padded. `hidden twice` is two hidden vectors side by side, as an MTP layer takes."""
Kind = Literal[
    "experts", "shared experts", "attention", "mamba", "mlp", "latent", "router", "embedding", "lm_head", "mtp",
    "tower", "linear",
]  # fmt: skip
"""A `tower` is a model beside the language model, as for vision. A `linear` is one whose purpose is not known."""
TensorKind = Literal["norm", "other", "tower"]

QKV_ROLES = ("q_proj", "k_proj", "v_proj")
"""The projections that an engine fuses into one."""
ROW_PARALLEL_ROLES = ("o_proj", "out_proj", "down_proj")
"""The projections whose inputs tensor parallelism splits. It splits the outputs of the others."""


class Size(NamedTuple):
    """The length of one axis of a tensor, and which of the model's sizes it is."""

    length: int
    axis: Axis | None = None


class Slot(NamedTuple):
    """A place for one matrix, logically [out, in], or for one other tensor."""

    name: str
    kind: Kind | TensorKind
    sizes: tuple[Size, ...]
    layer: str
    """The prefix of its layer, or empty outside the layers."""
    has_bias: bool = False
    expert: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size.length for size in self.sizes)

    @property
    def role(self) -> str:
        """The last part of the name, such as `down_proj`."""
        return self.name.rpartition(".")[2]

    @property
    def module(self) -> str:
        """The name that a quantization config knows it by: all the experts of a layer are one module."""
        return self.name if self.expert is None else self.name.rsplit(".", 2)[0]

    @property
    def is_mtp(self) -> bool:
        """Whether it is in a multi-token prediction layer, which only speculative decoding loads."""
        return self.layer.startswith("mtp.")


@dataclass(frozen=True)
class ExpertGroup:
    """The routed experts of one layer."""

    name: str
    count: int
    roles: tuple[str, ...]
    """The matrices of one expert. The down projection is last."""
    halves: Literal["rows", "columns"] | None = None
    """Set where one dense tensor holds all the gates and ups, as the halves of each expert's rows or columns."""

    @property
    def input_roles(self) -> tuple[str, ...]:
        """Gate and up, or up alone."""
        return self.roles[:-1]

    def matrix(self, expert: int, role: str) -> str:
        """Return the name of one expert's matrix."""
        return f"{self.name}.{expert}.{role}"

    def matrices(self, *roles: str) -> list[str]:
        """Return the names of every expert's matrices in these roles, or in all."""
        return [self.matrix(expert, role) for expert in range(self.count) for role in roles or self.roles]


class Sublayer(NamedTuple):
    """One branch off the residual stream: a norm, and the module that follows it."""

    name: str
    kind: str
    """`attention`, `mamba`, `mlp` or `moe`."""
    norm: str
