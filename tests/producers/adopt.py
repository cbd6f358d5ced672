"""Commit one of a corpus's checkpoints, with its answers cut down: python -m tests.producers.adopt CORPUS NAME

The checkpoint stays as its producer wrote it. Of the answers, the tests use the prompts, the logits that the files
give, and the experts' matrices, of which every 13th row is kept.
"""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import COMMITTED, DATA, writable_copy

ROW_STEP = 13  # Odd, so that the rows fall on every place in a packed word.


def main():
    corpus, name = Path(sys.argv[1]), sys.argv[2]
    if name not in COMMITTED:
        writable_copy(corpus / name, DATA / "corpus" / name)
    whole, cut = corpus / f"{name}.expected", DATA / "corpus" / f"{name}.expected"
    answers = load_file(whole / "expected.safetensors")
    kept = {key: matrix[::ROW_STEP].clone() for key, matrix in answers.items() if key.startswith("layers.")}
    kept |= {"row_step": torch.tensor(ROW_STEP), "input_ids": answers["input_ids"]}
    kept["logits"] = answers.get("logits_exported", answers["logits"]).half()
    cut.mkdir(exist_ok=True)
    save_file(kept, cut / "expected.safetensors")
    shutil.copyfile(whole / "meta.json", cut / "meta.json")


if __name__ == "__main__":
    main()
