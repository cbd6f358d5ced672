"""Give an engine's own code one sample on one rank of a pretended GPU, and note what it does."""

import json
import re
import traceback
from functools import cache
from typing import ClassVar

from ckptfix.engines.modules import key_pattern
from tests.engines import cpu_loader
from tests.engines.rank_slices import unfilled
from tests.engines.sglang import cpu_loader as sglang_loader
from tests.support import config_of

# In this order, since the name of one kernel's class can hold another's.
BACKEND_IN_CLASS = {
    "Marlin": "marlin",
    "Humming": "humming",
    "Emulation": "emulation",
    "TrtLlm": "flashinfer_trtllm",
    "CuteDSL": "flashinfer_cutedsl",
    "FlashInfer": "flashinfer_cutlass",
    "Cutlass": "cutlass",
    "Triton": "triton",
    "WNA16": "triton",
    "Ckptfix": "marlin",
}
_NEVER_STORED = ("k_scale", "v_scale", "g_idx", "g_idx_sort_indices", "input_scale")
_MISSING_PARAMETER = re.compile("KeyError|ValueError: There is no module or parameter")


class PretenceBroken(Exception):
    """The engine needs something of a real machine, so its error says nothing of the sample."""


def backend_of(kernel_class):
    return next((name for part, name in BACKEND_IN_CLASS.items() if part in kernel_class), kernel_class)


def _said(error):
    """The start of an error's text, less what differs from one sample or machine to the next."""
    if isinstance(error, ImportError) or re.search("NVIDIA driver|not compiled with CUDA|_OpNamespace", str(error)):
        raise PretenceBroken(f"Extend the pretended GPU, or tests/engines/imports.txt: {error!r}") from error
    text = " ".join(re.sub(r"\[type=.*|0x\w+|/\S+/\S+", "", str(error), flags=re.DOTALL).split())
    sentence = re.split(r"(?<=[a-z)'])[.] |\. Reasons|: Reasons", key_pattern(text))[0].rstrip(".")
    return f"{type(error).__name__}: {sentence}"[:140].rstrip(": ")


def _stopped(error):
    """An error from before the model is built can only be about its config."""
    functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
    is_about_config = not any(name.endswith(("initialize_model", "_load")) for name in functions)
    return {"stops": _said(error), "is_about_config": is_about_config}


def _patterns(names):
    return sorted(set(map(key_pattern, names)))


def _skipped(keys):
    """In a sample that loads, these two say only that the columns are in order, and the codes symmetric."""
    return _patterns(key for key in keys if not key.endswith((".g_idx", ".qzeros")))


def _humming_kernel(model):
    """The class of the linear layers' kernel, if it is one of Humming's."""
    layers = dict(model.named_modules())
    layer = next(layers[name] for role in ("in_proj", "qkv_proj") for name in layers if name.endswith(role))
    holders = (layer.quant_method, getattr(layer, "scheme", None), getattr(layer.quant_method, "scheme", None))
    kinds = (type(value).__name__ for holder in filter(None, holders) for value in vars(holder).values())
    return next((kind for kind in kinds if kind.startswith("Humming") and kind.endswith("Kernel")), None)


class Vllm:
    loaded: ClassVar = {}
    """Most GPUs and backends ask for the same parameters, and loading takes far longer than choosing."""

    def __init__(self, sm):
        self.sm = sm

    def _load(self, sample, place):
        method = config_of(sample).get("quantization_config") or {}
        if (side_file := sample / "hf_quant_config.json").exists():
            method = method or json.loads(side_file.read_text())
        outcome = {}
        try:
            loaded = cpu_loader.load_rank(sample, **place)
        except Exception as error:
            outcome["stops"] = _said(error)
            if not _MISSING_PARAMETER.match(outcome["stops"]):
                return outcome
            loaded = cpu_loader.load_rank(sample, past_errors=True, **place)
        # Another rank may hold what this one does not use.
        skips = _skipped(loaded.unused_keys) if place["tp"] * place["dp"] == 1 else []
        return outcome | {"skips": skips, "leaves": _patterns(unfilled(loaded, method))}

    def ask(self, sample, backend, tp=1, dp=1, ep=False):
        place = {"sm": self.sm, "tp": tp, "dp": dp, "ep": ep, "rank": tp * dp - 1, "moe_backend": backend}
        if self.sm < 89:  # The pretended attention kernel takes no FP8 cache there. A known fault covers the real ones.
            place["kv_cache_dtype"] = config_of(sample).get("dtype") or "bfloat16"
        try:
            model, _ = cpu_loader.build_model(sample, **place)
        except Exception as error:
            return _stopped(error)
        chosen = next(iter(cpu_loader.moe_kernels(model).values()), None)
        backend = chosen and backend_of(chosen)
        methods = [type(getattr(module, "quant_method", None)) for module in model.modules()]
        parameters = [(name, value.shape, value.dtype) for name, value in model.named_parameters()]
        key = (sample, tp * dp, ep, *methods, *parameters)
        if key not in self.loaded:
            self.loaded[key] = self._load(sample, place)
        answer = {"kernel": backend, "linear": _humming_kernel(model), **self.loaded[key]}
        if self.sm < 89:  # No kernel rounds its inputs there.
            answer["leaves"] = [name for name in answer.get("leaves", ()) if not name.endswith("input_scale")]
        return answer


class Sglang:
    def __init__(self, sm):
        sglang_loader.pretend(sm)

    def ask(self, sample, backend, tp=1, dp=1, ep=False):
        flags = ["--model-path", str(sample), "--skip-tokenizer-init", "--dtype", "bfloat16", "--tp-size", str(tp)]
        flags += ["--ep-size", str(tp if ep else 1), "--moe-runner-backend", backend]
        try:
            loaded = sglang_loader.load_whole(flags, tp - 1)
        except (Exception, SystemExit) as error:
            return _stopped(error)
        leaves = [name for name in loaded.unfilled if not name.endswith(_NEVER_STORED)]
        skips = _skipped(loaded.unused_keys) if tp == 1 else []
        return {"kernel": loaded.runner, "skips": skips, "leaves": _patterns(leaves)}


@cache
def pretended(engine, sm):
    """For SGLang, a process can pretend only one GPU."""
    return {"vllm": Vllm, "sglang": Sglang}[engine](sm)
