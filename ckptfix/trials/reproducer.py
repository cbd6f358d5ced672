"""Write a fault up for the engine's maintainers, on random weights, and keep that only if it shows the fault."""

import json
import platform
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.forward.isolated import Module
from ckptfix.mappers.reading import read_model
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.reports.trial import TrialKernel
from ckptfix.reports.words import counted
from ckptfix.secrecy import shown_command
from ckptfix.serving.supervision import EngineProcess
from ckptfix.storage.checkpoint import open_checkpoint
from ckptfix.storage.sources import Folder
from ckptfix.trials.answers import relative_errors
from ckptfix.trials.cut import Cut, first_layers, write_checkpoint
from ckptfix.trials.inputs import key_of
from ckptfix.trials.process import SCRIPTS
from ckptfix.trials.random_weights import with_random_weights
from ckptfix.trials.recording import engines_error
from ckptfix.trials.running import Attempt, Trial

_SHARED_SCRIPTS = ("reproduce.py", "trial_driver.py", "trial_recorder.py")
_WRONG, _FAILED = 1, 2
# These name the user's machines, files and models, and choose no kernel.
_PRIVATE_FLAG = re.compile(
    r"--(config|host|port|uds|served-model-name|root-path|middleware|revision|download-dir|warmups|.*(tokenizer|template"
    r"|ssl-|lora-(modules|paths)|speculative|transfer|events|otlp|parser|allowed-|-dir|-path|-file|-url|log).*)"
)
_RESULT = re.compile(r".*: the median relative error is .*|\d+ of \d+ tokens are over .*")


def _public_flags(deployment: Deployment) -> Iterator[str]:
    """Those of a config file are spelled out."""
    for flag in deployment.engine_flags:
        spelled = (flag.name,) if flag.value == flags.ON else (flag.name, str(flag.value))
        words = list(flag.words or (() if flag.value == flags.OFF or "model" in flag.name.split("-")[2:3] else spelled))
        if not _PRIVATE_FLAG.fullmatch(flag.name) and shown_command(words) == words:
            yield from words


def _random_trial(trial: Trial, layers: int, path: Path) -> Trial:
    path.mkdir()
    checkpoint = with_random_weights(first_layers(trial.cut.reading, layers))
    write_checkpoint(checkpoint, trial.cut.reading.checkpoint, path / "model", trial.context)
    folder = Folder(path / "model")
    cut = Cut(folder, read_model(open_checkpoint(folder)), frozenset(range(layers)), layers, trial.cut.all_layers)
    return replace(trial, cut=cut, folder=path)


def _write_case(trial: Trial, module: Module, limit: float) -> None:
    """Write the inputs, the expected outputs and the scripts."""
    answers = {key_of(own): answer for own, answer in trial.examiner.answers.items()}
    answer = answers[key_of(module)]
    rows = slice(trial.lengths.steps + (1 if module.layer is None else trial.lengths.long))
    limits = (5 * answer.bf16_noise).clamp_min(limit)
    if limit > 0.02 and answer.rounded:  # The kernel rounds its inputs, as these outputs do not.
        limits = limits.maximum(2 * relative_errors(answer.rounded[-1][1], answer.exact))
    expected = {"outputs": answer.exact[rows].clone(), "limits": limits[rows].to(torch.float32)}
    save_file(expected, trial.folder / "expected.safetensors")
    job = trial.job(trial.deployment) | {"flags": list(_public_flags(trial.deployment))}
    del job["model"], job["inputs"]
    case = {"module": module.name, "key": key_of(module), "steps": trial.lengths.steps, "script": trial.script.name}
    case |= {"env": trial.installation.variables | dict(trial.deployment.engine_env), "job": job}
    (trial.folder / "case.json").write_text(json.dumps(case, indent=2) + "\n")
    for name in (*_SHARED_SCRIPTS, trial.script.name):
        shutil.copyfile(SCRIPTS / name, trial.folder / name)


def _run_script(trial: Trial, log: Path) -> int | None:
    """Run it as a maintainer would. None where it does not end."""
    python = trial.installation.python
    with log.open("wb") as stream:
        env = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONSAFEPATH": "1"}
        process = EngineProcess(python, [python, str(trial.folder / "reproduce.py")], env, log=stream)
    try:
        return process.status(2 * trial.timeout)
    finally:
        process.stop()


def _issue(trial: Trial, attempt: Attempt, right: TrialKernel | None, output: list[str]) -> Iterator[str]:
    deployment, installation, model = trial.deployment, trial.installation, trial.cut.model
    formats = ", ".join(
        sorted({matrix.stored_format.name for matrix in model.matrices.values() if not matrix.is_dense})
    )
    about = f"{model.architecture.family.title} ({formats or 'unquantized'})"
    if attempt.wrong:
        wrong = attempt.wrong[0]
        yield f"# {wrong.kernel or wrong.name} gives wrong outputs for {about}, with no error\n"
        yield f"`{wrong.name}` differs from transformers' module in float32, on the same inputs and weights."
        yield f"With the real weights, the median relative error of {wrong.tokens} is {wrong.error:.3g}, where"
        yield f"rounding explains {wrong.limit:.3g}. {wrong.diagnosis or ''}".strip()
    else:
        yield f"# {deployment.engine_title} fails on {about}\n"
        yield "The engine stops with the error below."
    if right and not right.target:
        yield f"With `{shlex.join(right.flags)}` every module is right."
    yield "\n## To reproduce\n"
    yield f"`model/` has {counted(trial.cut.layers, 'layer')} of the same shapes and formats, with random weights."
    if model.dialect in PLUGIN_DIALECTS:
        yield "Its layout needs ckptfix's plugin beside the engine."
    yield "\n".join(["\n```console", "$ python reproduce.py", *output, "```\n"])
    yield f"The engine runs eagerly, with the flags `{shlex.join(_public_flags(deployment)) or '(none)'}`."
    yield "\n## Environment\n"
    yield from (f"- GPU and driver: {gpu}" for gpu in installation.gpus)
    yield f"- {platform.system()} {platform.machine()}, {time.strftime('%Y-%m-%d')}"
    yield from (f"- {name} {version}" for name, version in installation.packages.items())
    yield from (f"- `{name}={value}`" for name, value in installation.variables.items())


def write_reproducer(trial: Trial, attempt: Attempt, right: TrialKernel | None, path: Path) -> bool:
    """Fill the folder, with the fewest layers that show the fault. Returns False, and writes nothing, if none do."""
    stored_name = trial.cut.model.architecture.stored_name
    modules = {stored_name(module.name): module for module in trial.examiner.inputs.rows}
    module = modules[attempt.wrong[0].name] if attempt.wrong else next(iter(modules.values()))
    failure = attempt.recording.failure
    for layers in dict.fromkeys(((module.layer or 0) + 1, trial.cut.layers)):
        trial.context.progress.note(f"Running a reproducer of {counted(layers, 'layer')}.")
        random = _random_trial(trial, layers, trial.folder / f"reproducer-{layers}")
        _write_case(random, module, attempt.wrong[0].limit if attempt.wrong else 0.0)
        log = trial.folder / f"reproducer-{layers}.log"
        status = _run_script(random, log)
        output = _RESULT.findall(log.read_text(errors="replace"))
        if failure and status == _FAILED and engines_error(log) == failure.message:
            output = [failure.message]
        elif failure or status != _WRONG or not output:
            shutil.rmtree(random.folder)
            continue
        versions = (f"{name}=={version}\n" for name, version in trial.installation.packages.items())
        (random.folder / "versions.txt").write_text("".join(versions))
        (random.folder / "ISSUE.md").write_text("\n".join(_issue(random, attempt, right, output)) + "\n")
        shutil.copytree(random.folder, path, dirs_exist_ok=True)
        return True
    return False
