"""An engine made of transformers' whole model in bf16, with its cache. It shares no code with a trial's own side."""

import json
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import ckptfix
from ckptfix.trials.child.trial_recorder import Recorder
from ckptfix.trials.recording import LOG, EngineFailure, Recording, read_recording

CHUNK = 200
BACKENDS = {"moe": {"--moe-backend": ["triton", "marlin", "cutlass"]}, "attention": {"--attention-backend": ["a", "b"]}}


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
        self.decoder = next(self.model.children())
        self.layers = getattr(self.decoder, "layers", None) or self.decoder.h

    @torch.no_grad()
    def generate(self, prompt, count):
        cache = None
        steps = [prompt[start : start + CHUNK] for start in range(0, len(prompt), CHUNK)]
        for step in [*steps, *[[1]] * (count - 1)]:
            output = self.decoder(torch.tensor([step]), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            self.model.logits_processor(self.model.get_output_embeddings(), output[0][0, -1:])


def record(job, folder, fault):
    """Run the stand-in under the real recorder, on the dense form of the job's model."""
    model = Path(job["model"])
    if "quantization_config" in json.loads((model / "config.json").read_text()):
        assert ckptfix.convert(model, folder / "dense", to="bf16", vllm="none").ok
        model = folder / "dense"
    hooks = Recorder(folder, Path(job["inputs"])).install()
    try:
        engine = StandIn(model)
        with torch.no_grad():
            fault(engine)
        with safe_open(job["inputs"], "pt") as inputs:
            requests = json.loads(inputs.metadata()["requests"])
        engine.generate([0] * 9, 2)  # A warm-up, which the recorder must pass over.
        for request in (request for request in requests if request["name"] in ("long", "short", "time0", "text")):
            (folder / "request.json").write_text(json.dumps(request))
            engine.generate(request["prompt"], request["steps"] + 1)
    finally:
        for hook in hooks:
            hook.remove()
    stages = [{"stage": "imported", "backends": BACKENDS}, {"stage": "finished"}]
    (folder / "stages.jsonl").write_text("".join(json.dumps(stage) + "\n" for stage in stages))
    return read_recording(folder, 0, 0, None)


class InThisProcess:
    """Takes the place of a trial's child processes."""

    def __init__(self, installation):
        self.installation = installation
        self.jobs = []
        self.behaviour = lambda flags, job: None
        """Gives a function that breaks the stand-in, a failure, a recording to replay, or nothing."""
        self.edit = lambda recording, flags: None

    def break_with(self, fault):
        self.behaviour = lambda flags, job: fault

    def start(self, python, script, job, env, folder, timeout):
        self.jobs.append(job)
        (folder / LOG).write_text("the engine's log")
        flags = dict(pairwise(job["flags"]))

        def recording():
            behaviour = self.behaviour(flags, job)
            if isinstance(behaviour, EngineFailure):
                return Recording({}, BACKENDS, None, behaviour, folder / LOG)
            if isinstance(behaviour, dict):
                return Recording(behaviour, BACKENDS, 1.0, None, folder / LOG)
            recorded = record(job, folder, behaviour or (lambda engine: None))
            self.edit(recorded, flags)
            return recorded

        return Mock(has_ended=lambda: True, stop=lambda: None, recording=recording)
