"""A small model of any of transformers' types, with random weights in which every part matters."""

import torch
import transformers

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 128, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
MOE = {"moe_intermediate_size": 48, "num_experts_per_tok": 2}
SHARED = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 48}
DEEPSEEK = MOE | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 16}
# Between them: tied heads, fused projections, scaled and capped logits, norms after a part and parts side by side,
# dense layers before MoE ones, each way of saving experts, and latent, linear and convolved attention.
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": MOE | {"num_experts": 4},
    "gemma3_text": WINDOWS | {"final_logit_softcapping": 2.0},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": DEEPSEEK | LATENT | {"num_key_value_heads": 4, "num_nextn_predict_layers": 0},
    "glm4_moe": DEEPSEEK | {"num_nextn_predict_layers": 0},
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 6.0, "residual_multiplier": 0.3},
    "qwen3_next": SHARED | LINEAR | {"head_dim": 16},
    "qwen2_moe": SHARED | {"mlp_only_layers": [2]},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "phi3": {},
    "olmo2": {},
    "cohere": {},
    "gpt2": {},
}


def randomized(config, auto_class=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for name, weight in model.state_dict().items():
        if weight.ndim > 1 and "conv" not in name and weight.is_floating_point():
            weight.normal_(0, 0.1)
        elif weight.is_floating_point():
            weight += 0.1 * torch.randn_like(weight)
    return model.bfloat16()


def save_small(model_type, folder, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MODELS.get(model_type, {}) | settings)
    randomized(config).save_pretrained(folder)
    return folder
