"""transformers' own model for a config, built with no weights in it. Importing this takes seconds.

A config can name code to fetch and run, as a class or a kernel. No such setting reaches transformers.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ckptfix.findings import CkptfixError
from ckptfix.models.architecture import Architecture, Wrapper, invalid_setting
from ckptfix.models.blueprint import NoModules
from ckptfix.storage import limits
from ckptfix.storage.documents import Document, texts, whole_number

_NOT_OF_THE_MODEL = (
    "auto_map",
    "ckptfix",
    "dtype",
    "torch_dtype",
    "return_dict",
    "quantization_config",
    "fusion_config",
)
_OUTPUT_SWITCHES = ("output_attentions", "output_hidden_states", "output_router_logits")
_LAYER_COUNT_ENDINGS = ("_layers", "_layer", "_blocks")
TIED = "tie_word_embeddings"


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
        elif not (
            key.startswith("_") or key.endswith("_implementation") or key in _NOT_OF_THE_MODEL + _OUTPUT_SWITCHES
        ):
            plain[key] = _plain(inner)
    return plain


def _unknown(config: Document, name: str) -> NoModules:
    if config.get("auto_map"):
        return NoModules(f"{name[:60]} needs the checkpoint's own code, which ckptfix never runs")
    return NoModules(f"transformers {transformers.__version__} has no causal language model {name[:60]}")


def _require_known(config: Document, wrapper: Wrapper | None) -> None:
    if wrapper and (outer := str(wrapper.config.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise _unknown(wrapper.config, wrapper.model_class or outer)
    model_type = str(config.get("model_type"))
    classes = [] if wrapper else texts(config.get("architectures"))
    own_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if own_class is None or (classes and own_class.lower() not in map(str.lower, classes)):
        raise _unknown(config, next(iter(classes), model_type))


def from_config(config: Any) -> Any:
    """Build the causal language model for one of transformers' configs. Only eager attention has sinks and caps."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    return model.eval()


def stock_model(config: Document, wrapper: Wrapper | None) -> Any:
    """Build a language model as transformers has it, without any wrapper around it. Raises NoModules."""
    _require_known(config, wrapper)
    if wrapper and wrapper.config.get(TIED) is not False and TIED not in config:
        config = {**config, TIED: True}  # A wrapper has a default of its own. A head that is stored is used anyway.
    elif wrapper and wrapper.config.get(TIED):
        config = {**config, TIED: True}
    try:
        with quietly():
            return from_config(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_plain(config)))
    except CkptfixError:
        raise
    except Exception as error:
        reason = f"transformers {transformers.__version__} cannot build it from config.json ({describe_error(error)})"
        raise NoModules(reason) from error


def empty_model(architecture: Architecture) -> Any:
    """Build an architecture's model, with whatever its family corrects in transformers' code. Raises NoModules."""
    if module := architecture.family.modules:
        return import_module(module).build(architecture)
    return stock_model(architecture.config, architecture.wrapper)


def layers_of(model: Any) -> str:
    """Return the name of the list of layers: the list that holds the most weights."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    if not lists:
        raise NoModules(f"{type(model).__name__} has no list of layers")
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
