"""A multimodal model around a language model, whose config and tensors it holds under names of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckptfix.storage.documents import Document, texts

TEXT_CONFIG_KEYS = ("llm_config", "text_config")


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
