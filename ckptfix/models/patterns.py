"""Find what one layer lacks, or has in another shape, from the pattern of the others.

This is for what transformers does not describe: towers, MTP layers, and models that bring their own code.
Layers differ on purpose in many models: dense ones come before MoE ones, attention alternates with other mixers, and
the last ones may share keys. So a part counts as missing only where its layer is otherwise like the others, nearly
alone in lacking it, and not marked out by a list in the config.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ckptfix.findings import Finding, finding
from ckptfix.models.inferred import Inference, place_in
from ckptfix.models.spelling import expert_of
from ckptfix.storage import limits
from ckptfix.storage.arrays import Shape
from ckptfix.storage.documents import Document, texts, whole_number

_Layers = dict[int, dict[str, Shape]]
"""For each layer of a stack, the shapes of its tensors by their names within it."""

_RARE = 4
_FEWEST_TO_AGREE_ON_A_SHAPE = 3


def is_rare(lacking: int, having: int) -> bool:
    """Whether so few lack something, beside those that have it, that they must have lost it."""
    return 0 < lacking <= max(having / _RARE, min(having, 1))


def _marks(config: Document, count: int | None, index: int) -> str:
    """What the config's lists, such as `layer_types`, say of one layer."""
    lists = [value for _, value in sorted(config.items()) if isinstance(value, list) and len(value) == count]
    return json.dumps([value[index : index + 1] for value in lists], sort_keys=True)


def _children(names: Mapping[str, Shape]) -> dict[str, frozenset[str]]:
    """For each module of a layer, what it holds. Experts are counted elsewhere, so the first stands for all."""
    children = defaultdict(set)
    for name in names:
        parts = name.split(".")
        if "experts" in parts[:-2]:
            parts[parts.index("experts") + 1] = "0"
        for depth, part in enumerate(parts):
            children["".join(f"{parent}." for parent in parts[:depth])].add(part)
    return {module: frozenset(held) for module, held in children.items()}


def _missing_parts(layers: _Layers, marks: Mapping[int, str]) -> Iterator[tuple[int, int, str]]:
    """Each layer that lacks a tensor, a layer that has it, and its name."""
    holders: dict[str, dict[frozenset[str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, names in layers.items():
        for module, held in _children(names).items():
            holders[module][held].append(index)
    for module, by_contents in holders.items():
        for held, indices in by_contents.items():
            fuller = [other for other in by_contents if held < other and is_rare(len(indices), len(by_contents[other]))]
            whole = max(fuller, key=lambda other: len(by_contents[other]), default=held)
            lacked = tuple(f"{module}{part}." for part in whole - held)
            if not lacked:
                continue
            for index in indices:
                if donors := [other for other in by_contents[whole] if marks[other] == marks[index]]:
                    yield from ((index, donors[0], name) for name in layers[donors[0]] if f"{name}.".startswith(lacked))


def _odd_shapes(layers: _Layers, marks: Mapping[int, str]) -> Iterator[tuple[int, str, Shape]]:
    """Each tensor that is alone in its shape, with the shape that the other layers agree on."""
    counts: dict[tuple[str, str], Counter[Shape]] = defaultdict(Counter)
    for index, shapes in layers.items():
        for name, shape in shapes.items():
            counts[marks[index], name][shape] += 1
    for index, shapes in layers.items():
        for name, shape in shapes.items():
            found = counts[marks[index], name]
            if len(found) == 2 and found[shape] == 1:
                usual, agreeing = found.most_common(1)[0]
                if agreeing >= _FEWEST_TO_AGREE_ON_A_SHAPE and not expert_of(name.rpartition(".")[0]):
                    yield index, name, usual


class Pattern:
    """Holds each stack's layers against one another, and against the config."""

    def __init__(self, inference: Inference, stored_names: Mapping[str, str]) -> None:
        """`stored_names` has the name of each matrix's codes, by its module."""
        self.inference = inference
        self.stored_names = {f"{module}.weight": name for module, name in stored_names.items()}
        self.stacks: dict[str, _Layers] = defaultdict(lambda: defaultdict(dict))
        for name, shape in inference.outline.shapes().items():
            if place := place_in(inference.stacks, name):
                self.stacks[place[0]][place[1]][place[2]] = shape

    def _name(self, stack: str, index: int, name: str, like: int) -> str:
        """The stored name of a tensor in one layer, spelled as in another."""
        stored = self.stored_names.get(f"{stack}.{like}.{name}", f"{stack}.{like}.{name}")
        return f"{stack}.{index}.{stored.removeprefix(f'{stack}.{like}.')}"

    def _declared_count(self, stack: str) -> int | None:
        """The config's count of layers, if it is this stack's. An encoder and a decoder may share one config."""
        count = self.inference.layer_count
        stacks = self.inference.stacks
        is_anothers = any(other != stack and max(indices) + 1 == count for other, indices in stacks.items())
        if stack != self.inference.main_stack or not count or count < 0 or is_anothers:
            return None
        limits.enforce(count, limits.LAYERS, "layers", "config.json")
        return count

    def _check_stack(self, stack: str, every_layer: _Layers) -> Iterator[Finding]:
        config = self.inference.config
        declared = self._declared_count(stack)
        count = declared or max(every_layer) + 1
        limits.enforce(count, limits.LAYERS, "layers", stack)
        layers = {index: names for index, names in every_layer.items() if index < count}
        marks = {index: _marks(config, declared, index) for index in range(count)}
        for index, like, name in _missing_parts(layers, marks):
            lost = self._name(stack, index, name, like)
            yield finding("tensor-missing", lost, "The other layers have these tensors.")
        for index in range(0 if declared else min(layers), count):
            donor = next((other for other in layers if marks[other] == marks[index]), None)
            if index not in layers and donor is not None:
                names = [self._name(stack, index, name, donor) for name in layers[donor]]
                yield finding("tensor-missing", names, "A whole layer is absent.")
        for index, name, usual in _odd_shapes(layers, marks):
            detail = f"The tensor holds {list(layers[index][name])} values, and {list(usual)} in every other layer."
            yield finding("tensor-shape", self._name(stack, index, name, index), detail)

    def _check_count(self, stack: str, every_layer: _Layers) -> Iterator[Finding]:
        config = self.inference.config
        count = self._declared_count(stack) or max(every_layer) + 1
        mtp_counts = [whole_number(value) or 0 for key, value in config.items() if "mtp" in key or "nextn" in key]
        last = max(every_layer)
        if last >= count + max(mtp_counts, default=0):
            where = ("num_hidden_layers", self._name(stack, last, next(iter(every_layer[last])), last))
            yield finding("count-mismatch", where, "The tensors hold more layers than the config says.")

    def _check_ends(self) -> Iterator[Finding]:
        """A language model has an embedding, and an output head unless the two are tied."""
        config = self.inference.config
        matrices = self.inference.outline.matrices
        if not any(name.endswith("ForCausalLM") for name in texts(config.get("architectures"))):
            return
        vocabulary = whole_number(config.get("vocab_size"))
        outside = [name for name in matrices if place_in(self.inference.stacks, name) is None]
        tall = [name for name in outside if vocabulary and matrices[name][0] >= vocabulary]
        has_head = any(name.endswith("lm_head") for name in outside)
        if vocabulary and all(name.endswith("lm_head") for name in tall) and len(outside) == len(tall):
            embedding = f"{self.inference.main_stack.rpartition('.')[0]}.embed_tokens.weight"
            yield finding("tensor-missing", embedding, "The model has no embedding.")
        elif config.get("tie_word_embeddings") is False and len(tall) == 1 and not has_head:
            yield finding("tensor-missing", "lm_head.weight", "The embedding is not tied, and there is no output head.")

    def findings(self) -> Iterator[Finding]:
        """Report the tensors that are absent or misshapen, and a count of layers that is not the config's."""
        blueprint = self.inference.blueprint
        for stack, layers in self.stacks.items():
            if not (blueprint and stack == blueprint.layers):
                yield from self._check_stack(stack, layers)
            yield from self._check_count(stack, layers)
        if not blueprint:
            yield from self._check_ends()
