"""What one would use without ckptfix. Each runs in its own process: python -m benchmarks.peers NAME PATH PATH"""

import json
import os
import shutil
import sys
import time
from pathlib import Path


def write_bytes(count: str, folder: str) -> None:
    """The floor for an output of this size."""
    block, left = os.urandom(1 << 24), int(count)
    Path(folder).mkdir()
    with (Path(folder) / "bytes").open("wb", buffering=0) as stream:
        while left > 0:
            left -= stream.write(block[:left])


def load_rename_save(source: str, folder: str) -> None:
    """The usual fix-up script."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for shard in Path(source).glob("*.safetensors"):
        tensors = {name.replace("gate_up_proj", "w13"): tensor for name, tensor in load_file(shard).items()}
        save_file(tensors, Path(folder) / shard.name)


def compressed_tensors(source: str, folder: str) -> None:
    """It has no rule for gpt-oss's fused experts, which it passes through as they are."""
    from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter, convert_checkpoint

    converter = ModelOptNvfp4Converter(targets=[r"re:.*\.(q|k|v|o|in|out|up|down)_proj$"], ignore=["lm_head"])
    convert_checkpoint(source, folder, converter, max_workers=2, device="cpu")


def modelopt(source: str, reference: str) -> None:
    """Print the weights per CPU second of ModelOpt's dequantizer and a cosine, on one layer's experts.

    Its start-up and its reading are left out, and it gets one thread, all of which favours it.
    """
    import torch
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    torch.set_num_threads(1)
    stored, wanted = (load_file(Path(folder) / "model-00003.safetensors") for folder in (source, reference))
    cases = []
    for name in (name for name in wanted if name.endswith("gate_up_proj")):
        parts = (stored[name], stored[f"{name}_weight_scale"], wanted[name])
        cases += [(*(part[e].T.contiguous() for part in parts), stored[f"{name}_weight_scale_2"]) for e in range(8)]
    for name in [name for name in wanted if ".experts." in name and name.endswith(".weight")][:32]:
        cases.append((stored[name].clone(), stored[f"{name}_scale"], wanted[name].clone(), stored[f"{name}_scale_2"]))
    started = time.process_time()
    for codes, scales, truth, second in cases:
        tensor = NVFP4QTensor(truth.shape, torch.float32, codes)
        values = tensor.dequantize(dtype=torch.float32, scale=scales, double_scale=second, block_sizes={-1: 16})
        if torch.cosine_similarity(values.flatten(), truth.float().flatten(), dim=0) < 0.9:
            raise SystemExit("ModelOpt does not read this checkpoint as its reference")
    print(json.dumps(sum(case[2].numel() for case in cases) / (time.process_time() - started)))


if __name__ == "__main__":
    {peer.__name__: peer for peer in (write_bytes, load_rename_save, compressed_tensors, modelopt)}[sys.argv[1]](
        *sys.argv[2:]
    )
