"""The tensors that a config implies, and what each of their axes means."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ckptfix.findings import Refusal, finding
from ckptfix.storage import limits
from ckptfix.storage.documents import Document, whole_number

Axis = Literal["hidden", "intermediate", "shared", "mlp", "hidden twice"]
"""The axes that can be padded. `hidden twice` is two hidden vectors side by side, as an MTP layer takes."""
Kind = Literal["experts", "shared experts", "attention", "mamba", "mlp", "latent", "router", "lm_head", "mtp"]
TensorKind = Literal["embedding", "norm", "other"]


class Size(NamedTuple):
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
        return self.name.rpartition(".")[2]

    @property
    def module(self) -> str:
        """The name that a quantization config knows it by: all the experts of a layer are one module."""
        return self.name if self.expert is None else self.name.rsplit(".", 2)[0]

    @property
    def is_draft(self) -> bool:
        return self.layer.startswith("mtp.")


@dataclass(frozen=True)
class ExpertGroup:
    """The routed experts of one layer."""

    name: str
    count: int
    roles: tuple[str, ...]

    def matrix(self, expert: int, role: str) -> str:
        return f"{self.name}.{expert}.{role}"

    def matrices(self, *roles: str) -> list[str]:
        return [self.matrix(expert, role) for expert in range(self.count) for role in roles or self.roles]


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    model_class: str
    fill: Callable[[Architecture], None]
    respell: Callable[[str], str]
    """From the other spellings of a tensor's name to the one that the engine expects."""
    size_keys: Mapping[Axis, str]
    epsilon_keys: tuple[str, ...]
    behaviour: Callable[[Document], Document]
    """The settings that change the output, by one name each, however the config spells them."""
    norm_before: Callable[[Slot], str | None]
    """The weight of the norm whose output a matrix reads, if it reads one."""
    activation_degree: int | None
    """Scaling a row of an up projection by s scales the unit by s to this power. None where no power holds."""

    def architecture(self, config: Document) -> Architecture:
        architecture = Architecture(self, config)
        architecture.require_positive(self.epsilon_keys[0])
        self.fill(architecture)
        return architecture


@dataclass(eq=False)
class Architecture:
    family: Family
    config: Document
    matrices: dict[str, Slot] = field(default_factory=dict)
    tensors: dict[str, Slot] = field(default_factory=dict)
    expert_groups: list[ExpertGroup] = field(default_factory=list)
    attentions: list[str] = field(default_factory=list)
    """The prefix of each set of q, k, v and o projections."""
    sizes: dict[Axis, int] = field(default_factory=dict)

    @property
    def is_gpt_oss(self) -> bool:
        return self.family.name == "gpt_oss"

    def number(self, key: str, default: int | None = None, least: int = 1, most: int = limits.DIMENSION) -> int:
        """A whole-number setting; null counts as absent."""
        value = default if self.config.get(key) is None else whole_number(self.config[key])
        if value is None or value < least:
            raise invalid_setting(key, self.config.get(key), f"a whole number, at least {least}")
        if value > most and most not in (limits.DIMENSION, limits.LAYERS):
            raise invalid_setting(key, value, f"at most {most}")
        limits.enforce(value, most, f"as {key}", "config.json")
        return value

    def require_positive(self, key: str, settings: Document | None = None) -> None:
        """In `settings`, or else in the config. Absent is fine, as there is a default; null is not."""
        value = (self.config if settings is None else settings).get(key, 1)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise invalid_setting(key, value, "a positive number")

    def flag(self, key: str, default: bool) -> bool:
        value = self.config.get(key)
        if value not in (True, False, None):
            raise invalid_setting(key, value, "true or false")
        return default if value is None else bool(value)

    def size(self, axis: Axis) -> Size:
        return Size(self.sizes.setdefault(axis, self.number(self.family.size_keys[axis])), axis)

    def add_matrix(self, layer: str, name: str, kind: Kind, rows: Size, columns: Size, bias: bool = False) -> None:
        self.matrices[name] = Slot(name, kind, (rows, columns), layer, bias)

    def add_tensor(self, layer: str, name: str, kind: TensorKind, *sizes: Size) -> None:
        self.tensors[name] = Slot(name, kind, sizes, layer)

    def add_attention(self, layer: str, prefix: str, bias: bool) -> None:
        hidden, heads = self.size("hidden"), self.number("num_attention_heads")
        width = self.number("head_dim", self.number("attention_head_dim", hidden.length // heads or 1))
        queries, keys = Size(heads * width), Size(self.number("num_key_value_heads", heads) * width)
        for role, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            self.add_matrix(layer, f"{prefix}.{role}", "attention", rows, hidden, bias)
        self.add_matrix(layer, f"{prefix}.o_proj", "attention", hidden, queries, bias)
        self.attentions.append(prefix)

    def add_experts(self, layer: str, expert_group: ExpertGroup, width: Size, bias: bool) -> None:
        total = len(self.matrices) + expert_group.count * len(expert_group.roles)
        limits.enforce(total, limits.MATRICES, "matrices or more", "config.json")
        inner = self.size("intermediate")
        sizes = {role: (width, inner) if role == "down_proj" else (inner, width) for role in expert_group.roles}
        for expert in range(expert_group.count):
            for role in expert_group.roles:
                name = expert_group.matrix(expert, role)
                self.matrices[name] = Slot(name, "experts", sizes[role], layer, bias, expert)
        self.expert_groups.append(expert_group)

    def add_embeddings(self, embedding: str, final_norm: str) -> None:
        vocabulary, hidden = Size(self.number("vocab_size")), self.size("hidden")
        self.add_tensor("", embedding, "embedding", vocabulary, hidden)
        self.add_tensor("", final_norm, "norm", hidden)
        self.add_matrix("", "lm_head", "lm_head", vocabulary, hidden)

    def expert_group(self, name: str) -> ExpertGroup:
        """Return the routed experts of this name, which is the `module` of each of their slots."""
        return next(expert_group for expert_group in self.expert_groups if expert_group.name == name)

    def fused_sets(self) -> Iterator[list[str]]:
        """Matrices that the engine joins into one, and that must therefore share a format and a global scale."""
        for prefix in self.attentions:
            yield [f"{prefix}.{role}" for role in ("q_proj", "k_proj", "v_proj")]
        for expert_group in self.expert_groups:
            if "gate_proj" in expert_group.roles:
                for expert in range(expert_group.count):
                    yield [expert_group.matrix(expert, "gate_proj"), expert_group.matrix(expert, "up_proj")]

    def kv_scale_names(self) -> list[str]:
        served = [prefix for prefix in self.attentions if not prefix.startswith("mtp.")]
        return [f"{prefix}.{part}_proj.{part}_scale" for prefix in served for part in "kv"]


def invalid_setting(key: str, value: Any, wanted: str) -> Refusal:
    found = "absent" if value is None else ascii(value)[:60]
    return Refusal(finding("config-invalid", ("config.json", key), f"{key} is {found}; it must be {wanted}."))
