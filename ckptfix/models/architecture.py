"""The facts that a model family states, and the places for tensors that they and a config imply."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ckptfix.findings import Refusal, finding
from ckptfix.models.blueprint import Blueprint
from ckptfix.models.spelling import Spelling
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array
from ckptfix.storage.documents import Document, texts, whole_number

Axis = Literal["hidden", "intermediate", "shared", "mlp", "hidden twice"]
"""The axes that can be padded. `hidden twice` is two hidden vectors side by side, as an MTP layer takes."""
Kind = Literal[
    "experts", "shared experts", "attention", "mamba", "mlp", "latent", "router", "embedding", "lm_head", "mtp",
    "tower", "linear",
]  # fmt: skip
"""A `tower` is a model beside the language model, as for vision. A `linear` is one whose purpose is not known."""
TensorKind = Literal["norm", "other", "tower"]
"""A `norm` is an RMS norm over the hidden axis, which padding rescales. Any other norm is `other`."""

QKV_ROLES = ("q_proj", "k_proj", "v_proj")
"""The projections that an engine fuses into one."""
ROW_PARALLEL_ROLES = ("o_proj", "out_proj", "down_proj")
"""The projections whose inputs tensor parallelism splits. It splits the outputs of the others."""
TIED = "tie_word_embeddings"
TEXT_CONFIG_KEYS = ("llm_config", "text_config")
Activation = Literal["swiglu", "clamped swiglu", "relu2", "other"]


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

    @property
    def input_roles(self) -> tuple[str, ...]:
        """Gate and up, or up alone."""
        return self.roles[:-1]

    @property
    def projections(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The roles in each of the two matrices that an engine makes of an expert: the fused inputs, then down."""
        return self.roles[:-1], self.roles[-1:]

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


@dataclass(frozen=True, kw_only=True)
class WrapperLayout:
    """How a family's multimodal models name their parts."""

    prefix: str
    """What the names of the language model's tensors start with."""
    projectors: tuple[str, ...]
    """The towers' last matrices, whose outputs are the language model's hidden states."""
    towers: Mapping[str, str]
    """For each key of the config that describes a tower, what the names of its tensors start with."""


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """What is taken off on reading a wrapped language model, and put back on writing it."""

    config: Document
    """The whole config.json, less its quantization config."""
    prefix: str = ""
    tower_roots: frozenset[str] = frozenset()
    """The first parts of the towers' names, which have no prefix."""

    @property
    def model_class(self) -> str:
        return next(iter(texts(self.config.get("architectures"))), "")

    def stored_name(self, name: str) -> str:
        """Return the checkpoint's name for a module or tensor."""
        return name if name.partition(".")[0] in self.tower_roots else self.prefix + name

    def around(self, text_config: Document) -> Document:
        """Return the whole config, with this one for its language model."""
        keys = [key for key in TEXT_CONFIG_KEYS if isinstance(self.config.get(key), dict)]
        return {**self.config, **dict.fromkeys(keys, text_config)}


def text_config_of(config: Document) -> Document | None:
    """Return the language model's config, if this is a wrapper's."""
    return next((config[key] for key in TEXT_CONFIG_KEYS if isinstance(config.get(key), dict)), None)


@dataclass(frozen=True)
class MtpLayout:
    """How a config counts the model's multi-token prediction steps."""

    count_key: str
    layers_in_a_step: Callable[[Document], int]


@dataclass(frozen=True)
class NativeLayout:
    """The form in which a family's makers store it for their own code, which no engine loads."""

    recognizes: Callable[[Document], bool]
    config: Callable[[Document], Document]
    """From its config to transformers'."""
    tensors: Callable[[Mapping[str, Array], Document], dict[str, Array]]
    """From its tensors, and transformers' config, to the tensors under transformers' names."""
    folder: str
    """The subfolder of the published model that holds it. The tokenizer is in the folder above."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """All that ckptfix knows of a model family. Other code asks for the fact that it needs, never for the name."""

    name: str
    """The config's `model_type`."""
    title: str
    """As messages name it."""
    model_class: str
    """As the config's `architectures` has it."""
    prefix: str
    """What the names of the layers' tensors start with, such as `model`."""
    add_tensors: Callable[[Architecture], None]
    """Lists every tensor that the config implies, and refuses settings that cannot be right."""
    size_keys: Mapping[Axis, str]
    """The config's key for the length of each axis."""
    expert_count_key: str
    epsilon_keys: tuple[str, ...]
    """The key of the norms' epsilon, then any others that repeat it."""
    settings: Callable[[Document], Document]
    """The settings that change the output, by one name each, however the config spells them."""
    norm_before: Callable[[Slot], str | None]
    """The weight of the norm whose output a matrix reads, if it reads one."""
    activation: Activation
    """That of the experts."""
    variants: Mapping[str, str] = field(default_factory=dict)
    """Other values of `model_type` that this family covers, each with its class."""
    layer_config_keys: tuple[str, ...] = ()
    """The keys of the config that list settings for each layer."""
    wrapper: WrapperLayout | None = None
    native: NativeLayout | None = None
    is_inferred: bool = False
    """True for a family that no file describes, whose facts come from transformers' modules or from headers."""
    pads_hidden: bool = False
    """Whether the hidden size can be padded: its norms are plain RMS norms, and attention's sizes follow `head_dim`."""
    has_expert_biases: bool = False
    stacks_experts: bool = False
    """Whether one tensor holds all of a layer's experts as [E, in, out], with gate and up interleaved."""
    respell: Callable[[str], str] = str
    """From the other spellings of a tensor's name to the one that engines expect."""
    float32_kinds: tuple[Kind | TensorKind, ...] = ()
    """The kinds of tensor that are float32 on purpose, and stay so in a bf16 output."""
    overflows_float16: bool = False
    implied_stop_tokens: Mapping[int, int] = field(default_factory=dict)
    """A model that stops at one of these tokens must stop at the other too."""
    mtp: MtpLayout | None = None
    modules: str | None = None
    """The module whose `build` gives the model for a forward pass, where transformers' own needs correcting."""
    quantizes_router: bool | None = None
    """Whether vLLM builds its routers by the quantization config, or always dense. None leaves that to any rules."""

    @property
    def is_gated(self) -> bool:
        """Whether each expert has a gate projection beside up and down."""
        return "swiglu" in self.activation

    @property
    def activation_degree(self) -> int | None:
        """Scaling a row of an up projection by s scales its unit by s to this power. A clamp allows for none."""
        return {"swiglu": 1, "relu2": 2}.get(self.activation)

    def architecture(self, config: Document) -> Architecture:
        """Work out the tensors that this config implies. Raises Refusal for an impossible setting."""
        architecture = Architecture(self, config)
        if self.epsilon_keys:
            architecture.require_positive(self.epsilon_keys[0])
        if not self.is_inferred:
            architecture.number("max_position_embeddings", 1, most=limits.POSITIONS)
        self.add_tensors(architecture)
        return architecture


@dataclass(eq=False)
class Architecture:
    """A slot for every tensor of one model. A family fills it in with the `add_` methods."""

    family: Family
    config: Document
    matrices: dict[str, Slot] = field(default_factory=dict)
    tensors: dict[str, Slot] = field(default_factory=dict)
    expert_groups: list[ExpertGroup] = field(default_factory=list)
    attentions: list[str] = field(default_factory=list)
    """The prefix of each set of q, k, v and o projections."""
    fused_linears: list[list[str]] = field(default_factory=list)
    """The other linear layers that an engine joins, such as gate and up outside the routed experts."""
    sizes: dict[Axis, int] = field(default_factory=dict)
    """Where layers differ, the largest."""
    layer_settings: dict[str, Document] = field(default_factory=dict)
    """For each layer that has settings of its own, those settings."""
    sublayers: list[Sublayer] = field(default_factory=list)
    """In the order in which they run, less those of MTP layers."""
    embedding: str = ""
    wrapper: Wrapper | None = None
    spelling: Spelling | None = None
    """How the checkpoint of a family that no file describes names and stacks its tensors."""
    blueprint: Blueprint | None = None
    """What such a family's config implies, where transformers knows it."""
    why_no_modules: str | None = None
    """Why transformers does not."""

    @property
    def settings(self) -> Document:
        """The settings that change the output."""
        return self.family.settings(self.config)

    @property
    def vocabulary(self) -> int:
        return self.matrices[self.embedding].shape[0]

    @property
    def learned_positions(self) -> int | None:
        """The longest prompt, in a model that has an embedding for each position."""
        names = (name for name, slot in self.matrices.items() if not slot.layer and name != self.embedding)
        has_table = any(name.endswith("wpe") or "position" in name for name in names)
        return (
            whole_number(self.blueprint.config.get("max_position_embeddings")) if self.blueprint and has_table else None
        )

    @property
    def all_slots(self) -> dict[str, Slot]:
        return self.tensors | self.matrices

    @property
    def sizes_by_key(self) -> dict[str, int]:
        """The sizes that can be padded, by their keys in the config."""
        return {self.family.size_keys[axis]: size for axis, size in self.sizes.items()}

    def lengths(self) -> dict[Axis, list[int]]:
        """Return each length that each of the model's sizes has in some layer, the shortest first."""
        found = {size for sizes in {slot.sizes for slot in self.matrices.values()} for size in sizes}
        return {axis: sorted(size.length for size in found if size.axis == axis) for axis in self.sizes}

    def for_layer(self, layer: str) -> Architecture:
        """Return a view in which one layer's own settings hold. What is added to it is added to this one."""
        own = self.layer_settings.get(layer)
        return replace(self, config={**self.config, **own}) if own else self

    def resized(self, config: Document) -> Architecture:
        """Return this model at the sizes of another config. Its towers follow only where they meet the hidden size."""
        resized = self.family.architecture(config)
        resized.wrapper = self.wrapper
        hidden = resized.size("hidden")
        for own, other in ((self.matrices, resized.matrices), (self.tensors, resized.tensors)):
            for name, slot in own.items():
                if slot.kind == "tower":
                    other[name] = slot._replace(sizes=tuple(hidden if size.axis else size for size in slot.sizes))
        return resized

    def stored_name(self, name: str) -> str:
        """Return the checkpoint's name for a module or tensor, which has a prefix in a wrapped model."""
        if self.spelling:
            return self.spelling.stored_name(name)
        return self.wrapper.stored_name(name) if self.wrapper else name

    def listed_names(self, name: str) -> list[str]:
        """Return a module's stored name, and in a wrapper its name in transformers' memory. Configs list either."""
        names = [self.stored_name(name)]
        if self.wrapper and self.blueprint:
            root, dot, rest = name.partition(".")
            if root == self.blueprint.layers.partition(".")[0]:
                names.append(f"model.language_model{dot}{rest}")
            else:
                names.append(name if name == self.blueprint.head else f"model.{name}")
        return list(dict.fromkeys(names))

    def number(self, key: str, default: int | None = None, least: int = 1, most: int = limits.DIMENSION) -> int:
        """Return a whole-number setting, or refuse it. Null counts as absent."""
        value = default if self.config.get(key) is None else whole_number(self.config[key])
        if value is None or value < least:
            raise invalid_setting(key, self.config.get(key), f"a whole number, at least {least}")
        if value > most and most not in (limits.DIMENSION, limits.LAYERS):
            raise invalid_setting(key, value, f"at most {most}")
        limits.enforce(value, most, f"as {key}", "config.json")
        return value

    def require_positive(self, key: str, settings: Document | None = None) -> None:
        """Refuse a setting that is not a positive number. It may be absent, as there is a default, but not null."""
        value = (self.config if settings is None else settings).get(key, 1)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise invalid_setting(key, value, "a positive number")

    def flag(self, key: str, default: bool) -> bool:
        """Return a true-or-false setting, or refuse it."""
        value = self.config.get(key)
        if value not in (True, False, None):
            raise invalid_setting(key, value, "true or false")
        return default if value is None else bool(value)

    def size(self, axis: Axis) -> Size:
        """Return the length of this axis, and note that the model has it."""
        length = self.number(self.family.size_keys[axis])
        self.sizes[axis] = max(length, self.sizes.get(axis, 0))
        return Size(length, axis)

    def add_matrix(self, layer: str, name: str, kind: Kind, rows: Size, columns: Size, bias: bool = False) -> None:
        """Add a linear layer, whose tensors are `name.weight` and `name.bias` when it is dense."""
        self.matrices[name] = Slot(name, kind, (rows, columns), layer, bias)

    def add_tensor(self, layer: str, name: str, kind: TensorKind, *sizes: Size) -> None:
        """Add a tensor that is never quantized, under its whole name."""
        self.tensors[name] = Slot(name, kind, sizes, layer)

    def add_sublayer(self, layer: str, name: str, kind: str, norm: str) -> None:
        """Add a branch of the residual stream, and the weight of the norm that starts it."""
        self.add_tensor(layer, f"{norm}.weight", "norm", self.size("hidden"))
        if not layer.startswith("mtp."):
            self.sublayers.append(Sublayer(name, kind))

    def add_attention(self, layer: str, prefix: str, bias: bool) -> None:
        """Add the q, k, v and o projections."""
        hidden = self.size("hidden")
        heads = self.number("num_attention_heads")
        width = self.number("head_dim", self.number("attention_head_dim", hidden.length // heads or 1))
        queries = Size(heads * width)
        keys = Size(self.number("num_key_value_heads", heads) * width)
        for role, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            self.add_matrix(layer, f"{prefix}.{role}", "attention", rows, hidden, bias)
        self.add_matrix(layer, f"{prefix}.o_proj", "attention", hidden, queries, bias)
        self.attentions.append(prefix)

    def add_experts(self, layer: str, name: str, width: Size) -> None:
        """Add a layer's routed experts, which take and give vectors of this width."""
        roles = ("gate_proj", "up_proj", "down_proj") if self.family.is_gated else ("up_proj", "down_proj")
        expert_group = ExpertGroup(name, self.number(self.family.expert_count_key), roles)
        total = len(self.matrices) + expert_group.count * len(expert_group.roles)
        limits.enforce(total, limits.MATRICES, "matrices or more", "config.json")
        inner = self.size("intermediate")
        self.matrices |= _expert_slots(expert_group, layer, width, inner, self.family.has_expert_biases)
        self.expert_groups.append(expert_group)

    def add_embeddings(self, embedding: str, final_norm: str) -> None:
        """Add the embedding, the last norm and the output head. The first two are given by their weights' names."""
        self.embedding = embedding.removesuffix(".weight")
        vocabulary = Size(self.number("vocab_size"))
        hidden = self.size("hidden")
        self.add_matrix("", self.embedding, "embedding", vocabulary, hidden)
        self.add_tensor("", final_norm, "norm", hidden)
        self.add_matrix("", "lm_head", "lm_head", vocabulary, hidden)

    def expert_group(self, name: str) -> ExpertGroup:
        """Return the routed experts of this name, which is the `module` of each of their slots."""
        return next(expert_group for expert_group in self.expert_groups if expert_group.name == name)

    def fused_sets(self) -> Iterator[list[str]]:
        """Yield the matrices that an engine joins into one, which must share a format and a global scale."""
        for prefix in self.attentions:
            yield [f"{prefix}.{role}" for role in QKV_ROLES]
        yield from self.fused_linears
        for expert_group in self.expert_groups:
            if len(expert_group.input_roles) == 2:
                for expert in range(expert_group.count):
                    yield [expert_group.matrix(expert, role) for role in expert_group.input_roles]

    def kv_scale_names(self) -> list[str]:
        """Return the names of the scales that a calibrated FP8 KV cache has."""
        served = [prefix for prefix in self.attentions if not self.matrices[f"{prefix}.k_proj"].is_mtp]
        return [f"{prefix}.{part}_proj.{part}_scale" for prefix in served for part in "kv"]


@lru_cache(maxsize=128)
def _expert_slots(group: ExpertGroup, layer: str, width: Size, inner: Size, has_bias: bool) -> dict[str, Slot]:
    """A source, its reference and each planned output mostly have the same ones, and there may be 100,000."""
    sizes = {role: (width, inner) if role == "down_proj" else (inner, width) for role in group.roles}
    places = ((group.matrix(expert, role), expert, role) for expert in range(group.count) for role in group.roles)
    return {name: Slot(name, "experts", sizes[role], layer, has_bias, expert) for name, expert, role in places}


def invalid_setting(key: str, value: Any, wanted: str) -> Refusal:
    """Build the error for a setting of config.json that cannot be right."""
    found = "absent" if value is None else ascii(value)[:60]
    return Refusal(finding("config-invalid", ("config.json", key), f"{key} is {found}; it must be {wanted}."))
