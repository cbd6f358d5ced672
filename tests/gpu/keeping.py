"""Run ckptfix's command line, and save what its trial saw. A server of forks imports this once, which saves seconds."""

import os
import sys

import torch

import ckptfix.cli.app
import ckptfix.operations.trial_steps
from ckptfix.trials.examiner import Examiner


def keep(file, keeps_recording):
    """Save each token's error and limit; and if asked, the inputs and the engine's outputs, for tests/trials."""
    examine = Examiner.examine

    def keeping(examiner, recording, diagnoses):
        if diagnoses and not file.exists():
            kept = {"figures": {}}
            for module in examiner.inputs.rows:
                if own := examiner.comparison(module, recording):
                    figures = [own.errors, own.limits, own.answer.bf16_noise]
                    figures += [own.harm(rounded) for _, rounded in own.answer.rounded]
                    kept["figures"][module.name] = (torch.stack(figures).bfloat16(), own.noise, own.factor)
            if keeps_recording:
                modules = {key: vars(own) | {"outputs": dict(own.outputs)} for key, own in recording.modules.items()}
                kept |= {"inputs": examiner.inputs, "modules": modules, "backends": recording.backends}
            torch.save(kept, file)
        return examine(examiner, recording, diagnoses)

    Examiner.examine = keeping


def run(arguments, env, stem, keeps_recording):
    os.environ.update(env)
    for descriptor, suffix in ((1, ".json"), (2, ".err")):
        os.dup2(os.open(stem.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    keep(stem.with_suffix(".pt"), keeps_recording)
    sys.argv = ["ckptfix", *map(str, arguments)]
    ckptfix.cli.main()
