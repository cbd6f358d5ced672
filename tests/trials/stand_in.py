"""An engine made of transformers' whole model in bf16, with its cache. It shares no code with a trial's own side."""

import torch
from transformers import AutoModelForCausalLM

CHUNK = 200


class LogitsProcessor(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.factor = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        self.cap = getattr(config, "final_logit_softcapping", None)

    def forward(self, head, hidden_states):
        logits = head(hidden_states) * self.factor
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


class StandIn:
    def __init__(self, folder, **settings):
        settings |= {"dtype": torch.bfloat16, "experts_implementation": "eager"}
        self.model = AutoModelForCausalLM.from_pretrained(folder, **settings).eval()
        self.model.logits_processor = LogitsProcessor(self.model.config)
        self.layers = getattr(self.model.base_model, "layers", None) or self.model.base_model.h

    @torch.no_grad()
    def generate(self, prompt, count):
        cache = None
        steps = [prompt[start : start + CHUNK] for start in range(0, len(prompt), CHUNK)]
        for step in [*steps, *[[1]] * (count - 1)]:
            output = self.model.base_model(torch.tensor([step]), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            self.model.logits_processor(self.model.get_output_embeddings(), output[0][0, -1:])
