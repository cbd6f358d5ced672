"""What the tests share: the corpus, the command line, and checkpoints edited through safetensors itself."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptfix
import ckptfix.cli.app
from ckptfix.cli import main
from ckptfix.context import Progress, Team
from ckptfix.forward import choose_device, runner
from ckptfix.forward.prompts import Prompts
from ckptfix.operations.loading import load
from ckptfix.storage.arrays import floats
from ckptfix.storage.locating import locate
from ckptfix.transforms.padding import restored

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
EXAMPLE = ROOT / "examples" / "gptoss-nvfp4"
SHARED = Path(os.environ.get("CKPTFIX_SHARED", ROOT.parent / "shared"))
REFERENCE = ROOT / "examples" / "gptoss-bf16"
TRAINED_EXAMPLE = ROOT / "examples" / "gptoss-trained-nvfp4"
TRAINED_REFERENCE = ROOT / "examples" / "gptoss-trained-bf16"
GPTQ = DATA / "corpus" / "gptoss-square-onecomp140-g64"
NEMOTRON = DATA / "corpus" / "nemotron-modelopt049-mixed"
COMMITTED = {folder.name: folder for folder in (DATA / "corpus").iterdir()} | {
    "gptoss-square-modelopt049-nvfp4": EXAMPLE,
    "gptoss-square-bf16": REFERENCE,
    "gptoss-trained-modelopt049-nvfp4": TRAINED_EXAMPLE,
    "gptoss-trained-bf16": TRAINED_REFERENCE,
}

_GPT_OSS_VARIANTS = """
    autoround-g64 bf16 gptqmodel-g64 gptqmodel-g64-asym-v2 llmcompressor015-mxfp4a16 llmcompressor015-nvfp4
    llmcompressor015-w4a16-g64 modelopt042-nvfp4 modelopt042-w4a16 modelopt049-fp8 modelopt049-mixed
    modelopt049-mxfp4-mlp modelopt049-nvfp4 modelopt049-nvfp4-experts modelopt049-nvfp4-fp8kv
    modelopt049-nvfp4-mlp-weightonly modelopt049-w4a16 mxfp4-openai onecomp140-g128 onecomp140-g64
    onecomp140-g64-actorder onecomp140-g64-asym onecomp140-g64-denseexperts"""
_NEMOTRON_VARIANTS = """
    bf16 llmcompressor015-nvfp4 llmcompressor015-w4a16-g16 modelopt042-nvfp4 modelopt049-mamba-conservative-fp8kv
    modelopt049-mixed modelopt049-nvfp4"""
CORPUS = [f"gptoss-square-{variant}" for variant in _GPT_OSS_VARIANTS.split()]
CORPUS += [f"nemotron-{variant}" for variant in _NEMOTRON_VARIANTS.split()]
TRAINED = [
    "gptoss-trained-modelopt049-nvfp4",
    "gptoss-trained-onecomp140-g64",
    "nemotron-trained-modelopt049-nvfp4-kvcast",
    "nemotron-trained-llmcompressor015-gptq-nvfp4",
    "nemotron-trained-llmcompressor015-awq",
    "nemotron-trained-llmcompressor015-nvfp4-fp8kv",
]

# For the tests of the other checks, which tokens would only slow.
verify_files = partial(ckptfix.verify, forward=False)


def shared(path):
    """A file of the maintainers' larger collection, which a clone does not have."""
    if not (SHARED / path).exists():
        if "CKPTFIX_SHARED" in os.environ:
            pytest.fail(f"CKPTFIX_SHARED has no {path}")
        pytest.skip("needs a file that is not in the repository: another recipe or model, or a published config")
    return SHARED / path


def _place_in_collection(name):
    kind = "trained" if "-trained-" in name else "exports" if name.startswith("nemotron-dense-") else "corpus"
    return f"{kind}/{name}"


def is_at_hand(name):
    return name in COMMITTED or (SHARED / _place_in_collection(name)).exists()


def corpus(name):
    """A real producer's checkpoint or its answers, or the model that it quantized."""
    return COMMITTED.get(name) or shared(_place_in_collection(name))


def reference_of(name):
    if "-trained-" in name:
        return corpus(f"{name.partition('-')[0]}-trained-bf16")
    return corpus("nemotron-bf16" if name.startswith("nemotron") else "gptoss-square-bf16")


def expected(name):
    """The producer's own `input_ids` and `logits`, and every `row_step`th row of some experts' matrices."""
    answers = load_file(corpus(f"{name}.expected") / "expected.safetensors")
    return {"row_step": 1} | answers | {"logits": answers.get("logits_exported", answers["logits"]).float()}


def cli_command(*arguments):
    return [sys.executable, "-m", "ckptfix", *map(str, arguments)]


def run_cli(*arguments, env=None, cwd=None):
    """Run the program. It is started anew only for the variables that are read as Python or a library starts."""
    if not any(name.startswith(("HF_", "PYTHON")) for name in env or ()):
        return run_forked(*arguments, cwd=cwd, env=env)
    environment = {**os.environ, "COLUMNS": "80", **env}
    return subprocess.run(
        cli_command(*arguments), capture_output=True, text=True, env=environment, cwd=cwd, timeout=300
    )


def run_forked(*arguments, cwd=None, env=None, before=lambda: None):
    """As `run_cli`, in a copy of this process, which saves the seconds that the imports take."""
    choose_device("cpu")
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as log:

        def run():
            os.dup2(printed.fileno(), 1)
            os.dup2(log.fileno(), 2)
            os.chdir(cwd or ".")
            os.environ.update({"COLUMNS": "80", **(env or {})})
            sys.argv = ["ckptfix", *map(str, arguments)]
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            before()
            main()

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join()
        printed.seek(0)
        log.seek(0)
        return subprocess.CompletedProcess(arguments, process.exitcode, printed.read(), log.read())


def run_json(*arguments, **options):
    """The exit code, and standard output as one strict JSON object."""
    done = run_cli(arguments[0], "--json", *arguments[1:], **options)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout, parse_constant=pytest.fail)


def writable_copy(source, folder):
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


def tensors_of(folder):
    return {name: tensor for shard in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(shard).items()}


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same_bytes(first, second):
    def raw(tensor):
        return tensor.contiguous().reshape(-1).view(torch.uint8)

    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(raw(first), raw(second))


@contextmanager
def editing_tensors(folder):
    """Leaves the checkpoint as one shard with no index."""
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    yield tensors
    for old in [*folder.glob("*.safetensors"), *folder.glob("*.index.json")]:
        old.unlink()
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@contextmanager
def editing_json(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def reshard(folder, count=3):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    for old in folder.glob("*.safetensors"):
        old.unlink()
    placed = {name: f"model-{i % count + 1:05d}-of-{count:05d}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(placed.values()):
        save_file({name: tensors[name] for name in placed if placed[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    return folder


def model_of(folder):
    """At its original sizes and in its original order."""
    return restored(load(locate(folder)).model)


def decoded(folder):
    """Every matrix, bias and other tensor as float32."""
    model = model_of(folder)
    embeddings = {slot.name: f"{slot.name}.weight" for slot in model.slots("embedding")}
    arrays = {embeddings.get(name, name): matrix.decoded() for name, matrix in model.matrices.items()}
    arrays |= {f"{name}.bias": matrix.bias for name, matrix in model.matrices.items() if matrix.bias}
    return {name: torch.tensor(floats(array)) for name, array in (arrays | dict(model.tensors)).items()}


def assert_same_model(first, second):
    ours, theirs = decoded(first), decoded(second)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def torch_tensor(array):
    """One of ckptfix's arrays, with its bytes as they are."""
    dtypes = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
    tensor = torch.from_numpy(array.read().copy(order="C"))
    return tensor.view(dtypes.get(array.dtype, tensor.dtype))


def codes(report, severity="error"):
    return {item.code for item in report.findings if item.severity == severity}


def named(report, code):
    return {name for item in report.findings if item.code == code for name in item.where}


def transformers_logits(folder, input_ids):
    """From a dense checkpoint, in float32. No key may be missing or left over."""
    from transformers import AutoModelForCausalLM

    settings = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = AutoModelForCausalLM.from_pretrained(folder, **settings)
    assert not any(loading[kind] for kind in ("missing_keys", "unexpected_keys", "mismatched_keys")), loading
    with torch.no_grad():
        return model.float()(input_ids, use_cache=False).logits


def streamed_logits(folder, input_ids):
    prompts = Prompts(tuple(map(tuple, input_ids.tolist())), "file")
    with runner.computing(Team(1)):
        run = runner.Runner(load(locate(folder)).model, "cpu", Team(1))
        return torch.cat(list(run.run(prompts, Progress())), 1).view(*input_ids.shape, -1)


def median_cosine(logits, wanted):
    return float(torch.cosine_similarity(logits.double(), wanted.double(), dim=-1).median())


def fixture(name):
    """A tiny checkpoint that tests/producers/make_fixtures.py made with a real producer."""
    return DATA / "producers" / name


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def alarms(report):
    """The codes of the errors and warnings, but for the tokenizer that small test models lack."""
    return (codes(report) | codes(report, "warning")) - {"side-file-missing"}


def formats_of(folder):
    """The descriptions of the quantized formats that `inspect` finds."""
    return {item.format for item in ckptfix.inspect(folder).modules} - {"bf16", "f16", "f32", "i64"}


def sample(cases, *kept):
    """Parameters of which only those at these places, or with these values, run by default. The rest are exhaustive."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    is_kept = [place in kept or (isinstance(case[0], str) and case[0] in kept) for place, case in enumerate(cases)]
    return [
        pytest.param(*case, marks=() if runs else pytest.mark.exhaustive)
        for case, runs in zip(cases, is_kept, strict=True)
    ]
