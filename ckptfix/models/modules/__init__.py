"""transformers' own model for a config, built with no weights in it. Importing this takes seconds.

A config can name code to fetch and run, as a class or a kernel. No such setting reaches transformers.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ckptfix.findings import CkptfixError
from ckptfix.models.architecture import TIED, Architecture, Wrapper, invalid_setting
from ckptfix.models.blueprint import ConfigRejected, NoModules
from ckptfix.storage import limits
from ckptfix.storage.documents import Document, texts, whole_number

_NOT_OF_THE_MODEL = re.compile(
    r"_.*|.*_implementation|auto_map|fusion_config|ckptfix|quantization_config|(torch_)?dtype"
    r"|return_dict|output_(attentions|hidden_states|router_logits)"
)
_LAYER_COUNT_ENDINGS = ("_layers", "n_layer")


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' advice on kernels and settings, which is for those who train or generate."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def describe_error(error: Exception) -> str:
    """Put one of transformers' errors, which have no common class, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _plain(value: Any) -> Any:
    """Return a config less the settings that choose code, or that say how to load and call the model."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # How transformers saves an infinity.
        return float(value["__float__"])
    plain = {}
    for key, inner in value.items():
        if key.endswith(_LAYER_COUNT_ENDINGS):
            limits.enforce(whole_number(inner) or 0, limits.LAYERS, "layers", "config.json")
        if key.endswith("_kernels"):
            plain[key] = False
        elif not _NOT_OF_THE_MODEL.fullmatch(key):
            plain[key] = _plain(inner)
    return plain


def _unknown(config: Document) -> NoModules:
    model_type = str(config.get("model_type"))[:60]
    name = next(iter(texts(config.get("architectures"))), "")[:60]
    if config.get("auto_map"):
        return NoModules(f"{name or model_type} needs the checkpoint's own code, which ckptfix never runs")
    wanted = f"{name} of type {model_type}".strip()
    return NoModules(f"transformers {transformers.__version__} has no causal language model {wanted}")


@contextmanager
def _rejecting(config: Document, is_certain: bool) -> Iterator[None]:
    try:
        with quietly():
            yield
    except CkptfixError:
        raise
    except Exception as error:
        reason = f"transformers {transformers.__version__} cannot build it from config.json ({describe_error(error)})"
        raise (NoModules(reason) if config.get("auto_map") else ConfigRejected(reason, is_certain)) from error


def _parsed(config: Document) -> Any:
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise _unknown(config)
    with _rejecting(config, is_certain=True):
        return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_plain(config))


def _text_config(config: Document, wrapper: Wrapper) -> Any:
    """A wrapper has its own defaults for its language model, and may tie its head. Its towers' configs are left out."""
    whole = wrapper.around(config)
    outer = _parsed({key: value for key, value in whole.items() if value is config or not key.endswith("_config")})
    text = outer.get_text_config()
    text.tie_word_embeddings = getattr(outer, TIED, False) or getattr(text, TIED, False)
    return text


def from_config(config: Any) -> Any:
    """Build the causal language model for one of transformers' configs. Only eager attention has sinks and caps."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    return model.eval()


def stock_model(config: Document, wrapper: Wrapper | None) -> Any:
    """Build a language model as transformers has it, without any wrapper around it. Raises NoModules."""
    own_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(config.get("model_type")), "")
    classes = [name.lower() for name in texts(config.get("architectures"))]
    if not wrapper and (not own_class or (classes and own_class.lower() not in classes)):
        raise _unknown(config)
    parsed = _text_config(config, wrapper) if wrapper else _parsed(config)
    if parsed.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise _unknown({"model_type": parsed.model_type})
    with _rejecting(config, is_certain=False):
        return from_config(parsed)


def empty_model(architecture: Architecture) -> Any:
    """Build an architecture's model, with whatever its family corrects in transformers' code. Raises NoModules."""
    if module := architecture.family.modules:
        return import_module(module).build(architecture)
    return stock_model(architecture.config, architecture.wrapper)


def layers_of(model: Any) -> str:
    """Return the name of the list of layers: the list that holds the most weights."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    if not any(lists.values()):
        raise ConfigRejected(f"config.json gives {type(model).__name__} no layers", is_certain=bool(lists))
    return str(max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters())))


def is_norm(module: Any) -> bool:
    """Whether a module normalizes. They have no common class."""
    return "Norm" in type(module).__name__ and all(weight.ndim < 2 for weight in module.parameters())


def sliding_window(value: Any) -> int | None:
    """Return the setting as a number of tokens, or refuse it."""
    window = whole_number(value)
    if value is not None and (window is None or window < 1):
        raise invalid_setting("sliding_window", value, "a whole number, at least 1")
    return window


def shared_sizes(architecture: Architecture) -> Document:
    """Return the keywords that transformers' configs have in common."""
    hidden = architecture.sizes["hidden"]
    heads = architecture.number("num_attention_heads")
    return {
        "hidden_size": hidden,
        "vocab_size": architecture.number("vocab_size"),
        "num_attention_heads": heads,
        "num_key_value_heads": architecture.number("num_key_value_heads", heads),
        "head_dim": architecture.number("head_dim", architecture.number("attention_head_dim", hidden // heads or 1)),
        "attn_implementation": "eager",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
