"""Work out the facts of a family that no file describes, from the names and shapes of its tensors.

Those come from transformers' modules where it knows the model, and otherwise from the headers. Names are read by the
conventions that its models share. What follows none is still a matrix or a tensor, and is checked and compared as one.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ckptfix.models.architecture import (
    QKV_ROLES,
    Activation,
    Architecture,
    ExpertGroup,
    Family,
    Kind,
    Size,
    Slot,
    TensorKind,
)
from ckptfix.models.blueprint import Blueprint
from ckptfix.models.spelling import expert_of
from ckptfix.storage import limits
from ckptfix.storage.arrays import Shape
from ckptfix.storage.documents import Document, section, texts, whole_number

_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers?|blocks?|h))\.(\d{1,6})\.(?=[^.]+\.)")
_EXPERT_ROLES = (("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj"))
_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ROUTER = re.compile(r"(?:^|\.)(?:router(?:\.\w+)?|gate(?:\.wg)?|\w*expert_gate)$")
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens\w*|\w*embeddings?|wte|wpe|shared)$")
# In order of preference, since a layer may have several.
_NORMS_BEFORE_ATTENTION = ("input_layernorm", "attention_norm", "attn_norm", "ln_1", "norm")
_NORMS_BEFORE_MLP = ("pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm", "ln_2", "norm")
_OUTPUT_ROLES = ("o_proj", "out_proj", "down_proj", "w2")
_SETTING = re.compile(
    r"_eps(ilon)?$|^(\w+_)?act(ivation)?(_function|_fn)?$|scaling_factor$|softcapping$|_multiplier$|^norm_topk_prob$"
    r"|^(logits?_scal(e|ing)|query_pre_attn_scalar|layer_types|no_rope_layers|rope_interleave|attention_chunk_size)$"
    r"|^(num_experts_per_tok|n_group|topk_group|scoring_func|sliding_window|num_attention_heads|num_key_value_heads)$"
)
_ROPE_SETTINGS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"),
    *("low_freq_factor", "high_freq_factor", "mscale", "mscale_all_dim", "short_factor", "long_factor"),
)
# What engines join into one matrix, besides q, k and v.
_FUSED_ROLES = (
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# Whether vLLM's source builds a family's routers by the quantization config, or dense whatever that lists.
_QUANTIZES_ROUTER = {
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text", "lfm2_moe", "k2_horizon"), True),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe", "granitemoe", "llama4_text", "minimax_m2"), False),
    **dict.fromkeys(("mixtral", "olmoe", "phimoe", "qwen2_moe"), False),
}
_MIXER = re.compile(r"attn|attention|mixer")
_MTP_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")


@dataclass
class Outline:
    """Every matrix and other tensor with its logical shape, whatever format it is stored in."""

    matrices: dict[str, Shape] = field(default_factory=dict)
    """[out, in], by the module's name."""
    biased: set[str] = field(default_factory=set)
    tensors: dict[str, Shape] = field(default_factory=dict)

    def shapes(self) -> dict[str, Shape]:
        """Return each shape under the name that its tensor has in a dense checkpoint."""
        weights = {f"{name}.weight": shape for name, shape in self.matrices.items()}
        return weights | {f"{name}.bias": self.matrices[name][:1] for name in sorted(self.biased)} | self.tensors


def stacks_of(names: Iterable[str]) -> dict[str, set[int]]:
    """Return the indices in each stack of layers. A list of bare convolutions or linears is no such stack."""
    stacks: dict[str, set[int]] = {}
    for name in names:
        if match := _LAYER.match(name):
            stacks.setdefault(match[1], set()).add(int(match[2]))
    return stacks


def place_in(stacks: Iterable[str], name: str) -> tuple[str, int, str] | None:
    """Split a name into its stack, its layer's index and the rest. Return None outside the stacks."""
    for stack in stacks:
        if name.startswith(f"{stack}."):
            index, _, rest = name[len(stack) + 1 :].partition(".")
            if index.isascii() and index.isdigit() and len(index) <= 6:
                return stack, int(index), rest
    return None


def _settings(config: Document) -> Document:
    """The settings that change the output in most models. Releases of transformers spell the rope in two ways."""
    rope = section(config, "rope_scaling") or section(config, "rope_parameters")
    rope = {**config, "rope_type": rope.get("type", "default"), **rope}
    settings = {key: value for key, value in config.items() if _SETTING.search(key)}
    settings |= {key: rope.get(key) for key in _ROPE_SETTINGS}
    for kind in set(texts(config.get("layer_types"))):  # Each kind of layer may have a rope of its own.
        settings |= {f"{kind}.{key}": section(rope, kind).get(key) for key in _ROPE_SETTINGS}
    if config.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    return {key: value for key, value in settings.items() if value is not None}


def _sizes(shape: Shape) -> tuple[Size, ...]:
    return tuple(map(Size, shape))


@dataclass(frozen=True)
class Inference:
    """What an outline and its config show of a model."""

    config: Document
    outline: Outline
    blueprint: Blueprint | None = None

    @cached_property
    def stacks(self) -> dict[str, set[int]]:
        stacks = stacks_of(self.outline.shapes())
        if self.blueprint:
            stacks.setdefault(self.blueprint.layers, set(range(self.blueprint.layer_count)))
        return stacks

    @property
    def understood(self) -> Document:
        """The config with transformers' defaults and spellings, which its releases write differently."""
        return self.blueprint.config if self.blueprint else self.config

    @cached_property
    def layer_count(self) -> int | None:
        return self.blueprint.layer_count if self.blueprint else whole_number(self.config.get("num_hidden_layers"))

    @cached_property
    def main_stack(self) -> str:
        """The language model's layers: the stack with the most weights as wide as the config's hidden size."""
        if self.blueprint:
            return self.blueprint.layers
        hidden = self.config.get("hidden_size")
        weights = Counter[str]()
        for name, shape in self.outline.matrices.items():
            if (place := place_in(self.stacks, name)) and not place[0].startswith("mtp"):
                weights[place[0]] += math.prod(shape) if hidden in shape else 1
        return weights.most_common(1)[0][0] if weights else ""

    @cached_property
    def expert_count_key(self) -> str:
        return next((key for key in _EXPERT_COUNT_KEYS if whole_number(self.config.get(key))), _EXPERT_COUNT_KEYS[0])

    def layer_of(self, name: str) -> str:
        """Return the prefix of a tensor's layer. Layers past the config's count are MTP layers, and marked so."""
        stack, index, _ = place_in(self.stacks, name) or ("", 0, "")
        layer = f"{stack}.{index}" if stack else ""
        is_extra = stack == self.main_stack and self.layer_count is not None and index >= self.layer_count > 0
        is_mtp = is_extra or any(part.startswith("mtp") for part in name.split("."))
        return f"mtp.{layer}" if is_mtp and not layer.startswith("mtp.") else layer

    def kind_of(self, name: str) -> Kind:
        """Tell what a matrix outside the routed experts is for."""
        place = place_in(self.stacks, name)
        parent, _, role = name.rpartition(".")
        if self.blueprint and name in (self.blueprint.embedding, self.blueprint.head):
            return "embedding" if name == self.blueprint.embedding else "lm_head"
        if _EMBEDDING.search(name):
            return "embedding"
        if place is None:
            return "lm_head" if role == "lm_head" else "linear"
        if place[0] != self.main_stack:
            return "mtp" if "mtp" in place[0] else "tower"
        if _ROUTER.search(place[2]):
            return "router"
        if role in (*QKV_ROLES, "o_proj", "qkv_proj") or (role.endswith("_proj") and "self_attn" in parent):
            return "attention"
        if role in ("gate_proj", "up_proj", "gate_up_proj", "down_proj"):
            return "shared experts" if "shared" in place[2] else "mlp"
        return "linear"

    def norm_before(self, slot: Slot) -> str | None:
        """Return the norm whose output a matrix reads, where its name and width show one."""
        place = place_in(self.stacks, slot.name)
        if place is None or slot.role in _OUTPUT_ROLES or slot.kind == "tower":
            return None
        is_mlp = slot.kind in ("experts", "shared experts", "mlp", "router")
        for norm in _NORMS_BEFORE_MLP if is_mlp else _NORMS_BEFORE_ATTENTION:
            name = f"{place[0]}.{place[1]}.{norm}.weight"
            if shape := self.outline.tensors.get(name):
                return name if shape == slot.shape[1:] else None
        return None

    def _find_experts(self) -> Iterator[tuple[ExpertGroup, dict[str, Shape]]]:
        """Each group of experts, with the shape that most of them have in each role."""
        found: dict[str, dict[str, Counter[Shape]]] = {}
        counts: dict[str, int] = {}
        for name, shape in self.outline.matrices.items():
            if expert := expert_of(name):
                group, index, role = expert
                found.setdefault(group, {}).setdefault(role, Counter())[shape] += 1
                counts[group] = max(counts.get(group, 0), index + 1)
        declared = whole_number(self.config.get(self.expert_count_key))
        has_blocks = bool(self.config.get("block_configs"))  # Each layer may then have a count of its own.
        for group, shapes in found.items():
            if roles := next((roles for roles in _EXPERT_ROLES if set(roles) == shapes.keys()), None):
                is_implied = self.blueprint and self.blueprint.is_in_a_layer(group)
                count = counts[group] if has_blocks or is_implied else declared or max(counts.values())
                limits.enforce(count * len(found) * len(roles), limits.MATRICES, "matrices or more", "config.json")
                yield ExpertGroup(group, count, roles), {role: shapes[role].most_common(1)[0][0] for role in roles}

    @cached_property
    def experts(self) -> list[tuple[ExpertGroup, dict[str, Shape]]]:
        return list(self._find_experts())

    @property
    def activation(self) -> Activation:
        if any(name.endswith(("gate_proj", "gate_up_proj", ".w3")) for name in self.outline.matrices):
            return "swiglu"
        return "relu2" if "relu2" in _settings(self.config).values() else "other"

    def add_tensors(self, architecture: Architecture) -> None:
        """Give every matrix and tensor of the outline its slot, and every expert that its group should have."""
        for key, value in _settings(self.config).items():
            if key == "rope_theta" or key.endswith(("_eps", "_epsilon")):
                architecture.require_positive(key, {key: value[0] if isinstance(value, list) and value else value})
        if hidden := whole_number(self.understood.get("hidden_size")):
            architecture.sizes["hidden"] = hidden
        groups = {group.name for group, _ in self.experts}
        for name, shape in self.outline.matrices.items():
            expert = expert_of(name)
            if expert is None or expert[0] not in groups:
                biased = name in self.outline.biased
                architecture.matrices[name] = Slot(name, self.kind_of(name), _sizes(shape), self.layer_of(name), biased)
        for name, shape in self.outline.tensors.items():
            module = name.rpartition(".")[0].rpartition(".")[2]
            kind: TensorKind = "norm" if "norm" in module else "other"
            architecture.add_tensor(self.layer_of(name), name, kind, *_sizes(shape))
        for group, shapes in self.experts:
            self._add_experts(architecture, group, shapes)
        if self.experts and type(self.config.get("num_experts_per_tok")) is int:
            architecture.number("num_experts_per_tok", most=max(group.count for group, _ in self.experts))
        _find_fused_sets(architecture)
        if self.blueprint:
            architecture.blueprint = self.blueprint
            architecture.embedding = self.blueprint.embedding

    def _add_experts(self, architecture: Architecture, group: ExpertGroup, shapes: dict[str, Shape]) -> None:
        layer = self.layer_of(f"{group.name}.0")
        sizes = {role: _sizes(shape) for role, shape in shapes.items()}
        for expert in range(group.count):
            for role in group.roles:
                name = group.matrix(expert, role)
                biased = name in self.outline.biased
                architecture.matrices[name] = Slot(name, "experts", sizes[role], layer, biased, expert)
        architecture.expert_groups.append(group)

    def mtp_count(self) -> tuple[str | None, int]:
        """Return the key that counts MTP layers, and how many are stored. One with no mixer is only a remnant."""
        key = next((key for key in _MTP_COUNT_KEYS if whole_number(self.config.get(key))), None)
        mixers = (name for name in self.outline.matrices if key and _MIXER.search(name))
        layers = {self.layer_of(name) for name in mixers}
        return key, sum(layer.startswith("mtp") for layer in layers)

    def family(self, model_type: str | None = None) -> Family:
        """State the inferred facts. `model_type` is a wrapper's, where the config is its language model's."""
        classes = texts(self.config.get("architectures"))
        name = str(model_type or self.config.get("model_type") or next(iter(classes), "this model"))[:60]
        return Family(
            name=name,
            title=name,
            model_class=next(iter(classes), ""),
            prefix=self.main_stack.partition(".")[0],
            add_tensors=self.add_tensors,
            size_keys={"hidden": "hidden_size"},
            expert_count_key=self.expert_count_key,
            epsilon_keys=(),
            settings=lambda config: _settings(self.understood),
            norm_before=self.norm_before,
            activation=self.activation,
            is_inferred=True,
            quantizes_router=_QUANTIZES_ROUTER.get(str(self.config.get("model_type"))),
            float32_kinds=("router", "other"),
        )


def _find_fused_sets(architecture: Architecture) -> None:
    slots = architecture.matrices
    for name, slot in slots.items():
        prefix, _, role = name.rpartition(".")
        if slot.kind == "attention" and role == "q_proj" and all(f"{prefix}.{other}" in slots for other in QKV_ROLES):
            architecture.attentions.append(prefix)
        for roles in _FUSED_ROLES:
            names = [f"{prefix}.{other}" for other in roles]
            if name == names[0] and slot.expert is None and slot.kind != "tower" and names[1] in slots:
                architecture.fused_linears.append(names)


def add_towers(architecture: Architecture, outline: Outline, projectors: tuple[str, ...]) -> None:
    """Give slots to the towers beside a known language model. A projector's outputs are its hidden states."""
    stacks = stacks_of(outline.shapes())

    def layer_of(name: str) -> str:
        place = place_in(stacks, name)
        return f"{place[0]}.{place[1]}" if place else ""

    for name, (rows, columns) in outline.matrices.items():
        outputs = architecture.size("hidden") if name in projectors else Size(rows)
        architecture.add_matrix(layer_of(name), name, "tower", outputs, Size(columns), name in outline.biased)
    for name, shape in outline.tensors.items():
        architecture.add_tensor(layer_of(name), name, "tower", *_sizes(shape))
