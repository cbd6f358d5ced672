"""ckptfix's command line, which also saves what a trial saw: python -m tests.gpu.keeping FILE WHAT ARGUMENTS

WHAT is `figures`, for each token's error and limit, or `recording`, which adds the inputs and the engine's outputs.
"""

import sys

import torch

from ckptfix.cli import main
from ckptfix.trials.examiner import Examiner


def keep(file, what):
    examine = Examiner.examine

    def keeping(examiner, recording, diagnoses):
        if diagnoses:
            kept = {"figures": {}}
            for module in examiner.inputs.rows:
                if own := examiner.comparison(module, recording):
                    figures = [own.errors, own.limits, own.answer.bf16_noise]
                    figures += [own.harm(rounded) for _, rounded in own.answer.rounded]
                    kept["figures"][module.name] = (torch.stack(figures).bfloat16(), own.noise, own.factor)
            if what == "recording":
                modules = {key: vars(own) | {"outputs": dict(own.outputs)} for key, own in recording.modules.items()}
                kept |= {"inputs": examiner.inputs, "modules": modules, "backends": recording.backends}
            torch.save(kept, file)
        return examine(examiner, recording, diagnoses)

    Examiner.examine = keeping


if __name__ == "__main__":
    keep(sys.argv.pop(1), sys.argv.pop(1))
    main()
