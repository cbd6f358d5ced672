"""Which tensors a checkpoint must hold.

vLLM does not track unfilled parameters of a quantized model, and its gpt-oss loader skips keys that it does not
know. So every name that passes on the way to the loader is compared with what the config implies.
"""

from __future__ import annotations

import re
from typing import Any

from .description import Description
from .refusal import CannotServe, some_names

# vLLM itself rejects any other first component, apart from Nemotron's `mtp.`, which only a draft model reads.
_ROOTS = ("model.", "backbone.", "lm_head.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


class Inventory:
    """Follows the checkpoint's tensors as they load, so that none is skipped or absent unseen."""

    def __init__(self, description: Description, config: Any, *, skips_remote_experts: bool = False) -> None:
        """`config` is the model's transformers config. With vLLM's EP weight filter, some experts never pass by."""
        self.description = description
        self.required: set[str] = set()
        self.optional: set[str] = set()
        self._seen: set[str] = set()
        self._unplaced_modules = set(description.modules)
        self._finished = False

        if config.model_type not in ("gpt_oss", "nemotron_h"):
            raise CannotServe(
                f"The ckptfix plugin serves gpt_oss and nemotron_h, and model_type is {config.model_type}."
            )
        if (config.model_type == "gpt_oss") != (description.swiglu is not None):
            raise CannotServe("quantization_config.swiglu must be given for gpt_oss, and for no other model_type.")
        if getattr(config, "tie_word_embeddings", False):
            raise CannotServe(f"tie_word_embeddings is set, and vLLM does not tie {config.model_type}'s lm_head.")
        if config.model_type == "gpt_oss":
            self._add_gpt_oss(config)
        else:
            self._add_nemotron(config)
        if unplaced := [name for name in self._unplaced_modules if not name.startswith("mtp.")]:
            raise CannotServe(
                f"quantization_config.modules lists what vLLM cannot quantize here: {some_names(unplaced)}."
            )
        if skips_remote_experts:
            self.optional |= set(filter(_ONE_EXPERT.search, self.required))
            self.required -= self.optional

    def note(self, name: str) -> None:
        """Record a name from the checkpoint. After `finish`, names belong to a draft model and are not ours."""
        if self._finished or not name.startswith(_ROOTS):
            return
        if name not in self.required and name not in self.optional:
            raise CannotServe(
                f"The checkpoint holds {name}, for which the model has no use. Run `ckptfix verify` on it."
            )
        self._seen.add(name)

    def finish(self) -> None:
        if not self._finished and (missing := self.required - self._seen):
            raise CannotServe(f"The checkpoint lacks {some_names(missing)}. Run `ckptfix verify` on it.")
        self._finished = True

    def _add(self, prefix: str, *keys: str) -> None:
        self.required.update(f"{prefix}.{key}" for key in keys)

    def _add_linears(self, prefix: str, *names: str, bias: bool = False) -> None:
        for name in names:
            module = f"{prefix}.{name}" if prefix else name
            self._unplaced_modules.discard(module)
            module_format = self.description.modules.get(module)
            self._add(module, *(module_format.linear_keys if module_format else ["weight"]))
            if bias:
                self._add(module, "bias")

    def _add_attention(self, prefix: str, *, bias: bool) -> None:
        self._add_linears(prefix, "q_proj", "k_proj", "v_proj", "o_proj", bias=bias)
        scales = self.required if self.description.fp8_kv_cache else self.optional
        scales.update((f"{prefix}.k_proj.k_scale", f"{prefix}.v_proj.v_scale"))

    def _expert_keys(self, module: str) -> tuple[str, ...]:
        self._unplaced_modules.discard(module)
        module_format = self.description.modules.get(module)
        return module_format.expert_keys(self.description.layout) if module_format else ("weight",)

    def _add_gpt_oss(self, config: Any) -> None:
        self.required.update(("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"))
        for index in range(config.num_hidden_layers):
            layer = f"model.layers.{index}"
            self._add(layer, "input_layernorm.weight", "post_attention_layernorm.weight", "self_attn.sinks")
            self._add(layer, "mlp.router.weight", "mlp.router.bias")
            self._add_attention(f"{layer}.self_attn", bias=True)
            module = f"{layer}.mlp.experts"
            if module in self.description.modules:
                for key in (*self._expert_keys(module), "bias"):
                    self._add(module, f"w13_{key}", f"w2_{key}")
            else:
                self._add(module, "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")

    def _add_nemotron(self, config: Any) -> None:
        self._add("backbone", "embeddings.weight", "norm_f.weight")
        self._add_linears("", "lm_head")
        for index, kind in enumerate(config.hybrid_override_pattern):
            self._add(f"backbone.layers.{index}", "norm.weight")
            mixer = f"backbone.layers.{index}.mixer"
            if kind == "M":
                self._add(mixer, "A_log", "D", "dt_bias", "norm.weight", "conv1d.weight")
                self._add(mixer, *(["conv1d.bias"] if config.use_conv_bias else []))
                self._add_linears(mixer, "in_proj", "out_proj", bias=config.use_bias)
            elif kind == "*":
                self._add_attention(mixer, bias=False)
            elif kind == "E":
                self._add_nemotron_experts(mixer, config)
            else:
                self._add_linears(mixer, "up_proj", "down_proj", bias=config.mlp_bias)

    def _add_nemotron_experts(self, mixer: str, config: Any) -> None:
        self._add(mixer, "gate.weight", "gate.e_score_correction_bias")
        if config.n_shared_experts:
            self._add_linears(f"{mixer}.shared_experts", "up_proj", "down_proj")
        if getattr(config, "moe_latent_size", None) is not None:
            self._add_linears(mixer, "fc1_latent_proj", "fc2_latent_proj", bias=config.mlp_bias)
        keys = self._expert_keys(f"{mixer}.experts")
        for expert in range(config.n_routed_experts):
            self._add(f"{mixer}.experts.{expert}.up_proj", *keys)
            self._add(f"{mixer}.experts.{expert}.down_proj", *keys)
