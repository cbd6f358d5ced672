"""Time and peak memory of the forward pass over full-size layers, at two depths of each model.

    python -m benchmarks.forward [--device cuda] [--models gpt-oss-20b] [--folder DIR]

The weights are random, in NVFP4, with the real vocabulary. Each row is a new process that runs the forward part of
`verify --forward` and then that of `probe --save`, on 256 tokens. It needs 14 GB of disk, and the files are in the page
cache if they fit. `--small` shrinks every size, to see that the benchmark works.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple


class Subject(NamedTuple):
    family: str
    reference: str
    depths: tuple[int, int]
    settings: dict[str, Any]


MODELS = {
    "gpt-oss-20b": Subject("gpt-oss", "bf16", (1, 4), {}),
    "gpt-oss-120b": Subject("gpt-oss", "mxfp4", (1, 2), {"num_local_experts": 128}),
    "nemotron-3-nano": Subject("nemotron", "bf16", (3, 6), {"hybrid_override_pattern": "ME*ME*"}),
}
SMALL = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 512, "num_attention_heads": 8}
SMALL |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64, "mamba_num_heads": 8}


def first_layers(source: Path, count: int) -> Path:
    """The same checkpoint cut short, by links: it has one shard for each layer."""
    folder = source.with_name(f"{source.name}-{count}")
    folder.mkdir()
    placed = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    for file in {file for name, file in placed.items() if "layers" not in name or int(name.split(".")[2]) < count}:
        (folder / file).symlink_to(source / file)
    kept = {name: file for name, file in placed.items() if (folder / file).exists()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": kept}))
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": count}
    config |= {key: config[key][:count] for key in ("layer_types", "hybrid_override_pattern") if key in config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def peak_resident_bytes() -> int:
    """Not getrusage's figure, which a process inherits from its parent."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(checkpoint: str, reference: str, device: str) -> dict[str, Any]:
    import torch

    from ckptfix.forward import choose_device
    from ckptfix.forward.comparison import compare
    from ckptfix.forward.outcome import Setting
    from ckptfix.forward.prompts import choose_prompts
    from ckptfix.forward.runner import computing
    from ckptfix.operations.loading import load
    from ckptfix.probe.computing import compute_expected
    from ckptfix.progress import Progress
    from ckptfix.storage.locating import locate
    from ckptfix.workers import Team

    model, other = (load(locate(folder)).model for folder in (checkpoint, reference))
    prompts, team = choose_prompts(None, [], model.architecture.number("vocab_size")), Team()
    setting = (prompts, choose_device(device, "The benchmark"), team, Progress())
    start = time.perf_counter()
    with computing(team):
        outcome = compare(model, other, prompts, Setting(*setting[1:]))
    compared = time.perf_counter()
    if outcome.first_wrong or outcome.logits is None:
        sys.exit(f"The checkpoint does not pass, so its times mean nothing: {outcome.findings}")
    compute_expected(model, checkpoint, *setting)
    on_gpu = setting[1] != "cpu"
    return {
        "verify": compared - start,
        "probe": time.perf_counter() - compared,
        "host": peak_resident_bytes(),
        "gpu": torch.cuda.max_memory_allocated(setting[1]) if on_gpu else 0,
        "machine": f"{torch.cuda.get_device_name(setting[1]) if on_gpu else 'CPU'}, {team.workers} threads",
    }


def rows(name: str, folder: Path, device: str, small: bool) -> None:
    from benchmarks.checkpoints import make_checkpoint

    subject = MODELS[name]
    settings = subject.settings | (SMALL if small else {})
    sources = [
        make_checkpoint(subject.family, scheme, folder / scheme, max(subject.depths), **settings)
        for scheme in ("nvfp4", subject.reference)
    ]
    for depth in subject.depths:
        pair = [str(first_layers(source, depth)) for source in sources]
        command = [sys.executable, "-m", "benchmarks.forward", "--device", device, "--measure", *pair]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
        memory = [f"{found[place] / 1e9:.2f} GB" if found[place] else "-" for place in ("host", "gpu")]
        cells = [name, subject.reference, depth, f"{found['verify']:.1f} s", f"{found['probe']:.1f} s", *memory]
        print("| " + " | ".join(map(str, [*cells, found["machine"]])) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--folder", type=Path, help="where the checkpoints are made; default: the temporary folder")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure, arguments.device)))
        return
    print("| Layers of | Reference | Layers | `verify --forward` | `probe --save` | Peak RAM | Peak GPU | Machine |")
    print("|---" * 8 + "|", flush=True)
    for name in arguments.models:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            rows(name, Path(folder).resolve(), arguments.device, arguments.small)


if __name__ == "__main__":
    main()
