"""Read a `Blueprint` off transformers' empty model."""

import copy
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key

from ckptfix.models.architecture import Wrapper
from ckptfix.models.blueprint import Blueprint, NoModules
from ckptfix.models.modules import is_norm, layers_of, stock_model
from ckptfix.models.spelling import is_by_rows
from ckptfix.storage.documents import Document


def _through(transforms: Iterable[Any], name: str) -> str:
    for transform in transforms:
        name = transform.rename_source_key(name)[0]
    return name


def _adds_one(norm: Any) -> bool:
    """Whether a norm still passes its input on when its weights are zero."""
    trial = copy.deepcopy(norm).to_empty(device="cpu").requires_grad_(False)
    for weight in trial.parameters():
        weight.zero_()
    try:
        return bool(trial(torch.linspace(-1, 1, len(norm.weight))[None, None]).abs().max() > 0)
    except Exception:  # A gated norm wants a second input, and fails in its own way without it.
        return False


def _offset_norms(model: Any) -> Iterator[str]:
    adds_one: dict[type, bool] = {}
    for name, module in model.named_modules():
        if is_norm(module) and isinstance(getattr(module, "weight", None), torch.Tensor):
            if type(module) not in adds_one:
                adds_one[type(module)] = _adds_one(module)
            if adds_one[type(module)]:
                yield f"{name}.weight"


def _settings(config: Any) -> Document:
    """GPT-2 and others have names of their own for the usual settings."""
    settings: Document = config.to_dict()
    return settings | {usual: settings[own] for usual, own in config.attribute_map.items() if own in settings}


def _converters(model: Any) -> list[Any]:
    """Return transformers' steps that split or join tensors on loading, less those that stack experts."""
    converters = [item for item in get_model_conversion_mapping(model) if not isinstance(item, WeightRenaming)]
    return [item for item in converters if "experts.*" not in item.source_patterns[0]]


def _made_from(converters: list[Any], name: str) -> list[str]:
    for converter in converters:
        first, pattern = converter.rename_source_key(name)
        if pattern and first != name:
            return [first.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
    return []


def rearranged(model: Any, sources: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Split or join these tensors as transformers does on loading."""
    converter = copy.deepcopy(next(item for item in _converters(model) if _made_from([item], min(sources))))
    for name in sorted(sources, key=dot_natural_key):
        first, pattern = converter.rename_source_key(name)
        converter.add_tensor(first, name, pattern, sources[name])
    made = converter.convert(first, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _stacked_by_columns(model: Any) -> Iterator[str]:
    for name, module in model.named_modules():
        shapes = [tuple(weight.shape) for weight in module.parameters(recurse=False) if weight.ndim == 3]
        if getattr(module, "is_transposed", False) or (len(shapes) == 2 and is_by_rows(*shapes) is False):
            yield name


def _read(model: Any) -> Blueprint:
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (isinstance(embedding, torch.nn.Embedding) and isinstance(head, torch.nn.Linear)):
        raise NoModules(f"{type(model).__name__} does not go from one embedding to one output head")
    if f"{names[embedding]}.weight" in model.all_tied_weights_keys or len(embedding.weight) > len(head.weight):
        raise NoModules(f"{type(model).__name__} does not predict the tokens of an embedding of its own")
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    renamings = [item for item in get_model_conversion_mapping(model) if isinstance(item, WeightRenaming)]
    layers = layers_of(model)

    def saved_name(name: str) -> str:
        own = get_model_conversion_mapping(model, add_legacy=False)
        return _through([item.reverse_transform() for item in reversed(own) if ".experts" in str(item)], name)

    return Blueprint(
        config=_settings(model.config),
        shapes=shapes,
        optional=frozenset(model.all_tied_weights_keys),
        buffers=frozenset(name for name, _ in model.named_buffers()),
        ignored=tuple(model._keys_to_ignore_on_load_unexpected or ()),
        layers=layers,
        layer_count=len(model.get_submodule(layers)),
        embedding=names[embedding],
        head=names[head],
        stacked_by_columns=frozenset(_stacked_by_columns(model)),
        offset_norms=frozenset(_offset_norms(model)),
        renamed=partial(_through, renamings),
        saved_name=saved_name,
        made_from=partial(_made_from, _converters(model)),
    )


@lru_cache(maxsize=8)
def _cached(configs: str) -> Blueprint:
    config, outer = json.loads(configs)
    return _read(stock_model(config, outer and Wrapper(config=outer)))


def blueprint_of(config: Document, wrapper: Wrapper | None) -> Blueprint:
    """Return what this language model's config implies. Raises NoModules."""
    return _cached(json.dumps([config, wrapper and wrapper.config]))
