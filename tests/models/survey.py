"""Compare the streamed logits with transformers' whole model, for every causal model that can be built small.

python -m tests.models.survey [MODEL_TYPE ...]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ckptfix
from ckptfix.models.modules import quietly
from tests.models.small import LATENT, LINEAR, SHARED, SIZES, randomized
from tests.support import alarms, streamed_logits, transformers_logits

# Each config takes those of these that it has.
SMALL = SIZES | SHARED | LINEAR | LATENT | {"head_dim": 16, "global_head_dim": 16, "kv_channels": 16, "rotary_dim": 8}
SMALL |= dict.fromkeys(
    ("ffn_dim", "d_ff", "n_inner", "ffn_hidden_size", "intermediate_size_mlp", "decoder_ffn_dim"), 96
)
SMALL |= dict.fromkeys(("n_routed_experts", "num_local_experts", "moe_num_experts", "decoder_layers"), 4)
SMALL |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "moe_topk": 2, "moe_k": 2}
SMALL |= {"shared_intermediate_size": 48, "word_embed_proj_dim": 64, "num_nextn_predict_layers": 0}
SMALL |= {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
SMALL |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16, "mamba_d_ssm": 128}
SMALL |= {"decoder_attention_heads": 4, "is_decoder": True, "chunk_size": 16}
LEFT_AT_DEFAULT = [
    (),
    ("head_dim",),
    ("num_hidden_layers",),
    ("num_key_value_heads",),
    ("head_dim", "num_hidden_layers"),
]
IDS = torch.randint(3, 128, (2, 24), generator=torch.Generator().manual_seed(0))


def small_config(model_type, left):
    default = transformers.AutoConfig.for_model(model_type)
    sizes = {key: size for key, size in SMALL.items() if key in default.to_dict() or key in default.attribute_map}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
        left = (*left, "head_dim")
    return transformers.AutoConfig.for_model(model_type, **{key: sizes[key] for key in sizes.keys() - left})


def whole_logits(model_type, folder):
    """Return None where transformers cannot build and run a small one."""
    for left in LEFT_AT_DEFAULT:
        try:
            config = small_config(model_type, left)
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if size < 30_000_000:
                randomized(config).save_pretrained(folder)
                return transformers_logits(folder, IDS)
        except Exception:
            continue
    return None


def outcome(model_type, folder):
    if (wanted := whole_logits(model_type, folder)) is None or not wanted.isfinite().all():
        return "not built"
    report = ckptfix.verify(folder, reference=folder, vllm="none", device="cpu")
    if found := alarms(report) - {"reference-is-checkpoint"}:
        return ", ".join(sorted(found))
    if report.forward is None:
        return "no tokens"
    return "same" if (streamed_logits(folder, IDS) - wanted).abs().max() < 1e-3 * wanted.abs().max() else "differs"


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as scratch, quietly():
            found = outcome(name, Path(scratch))
        counts[found] += 1
        print(f"{name}: {found}", flush=True)
    print(", ".join(f"{count} {found}" for found, count in counts.most_common()))
