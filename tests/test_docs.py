"""The commands that the docs and the examples show are run, or at least parsed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial

import pytest
import typer.main
import yaml

import ckptfix
from ckptfix.cli.app import app
from ckptfix.reports.codes_page import page
from tests.loopback import free_port
from tests.manual import assert_runs_as_shown, blocks, commands_on, needs_a_server
from tests.support import EXAMPLE, GPTQ, NEMOTRON, REFERENCE, ROOT, run_forked, run_json

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ROOT / "examples"


def parse(arguments):
    """Raises if the command line would not take these."""
    group = typer.main.get_command(app)
    group.commands[arguments[0]].make_context(arguments[0], list(arguments[1:]))


@pytest.fixture
def workplace(tmp_path):
    """The folders that the docs speak of."""
    folders = {"export": EXAMPLE, "SRC": EXAMPLE, "bf16": REFERENCE, "gptq": GPTQ, "nemotron": NEMOTRON}
    for name, folder in (folders | {"examples": EXAMPLES, "tests": ROOT / "tests"}).items():
        (tmp_path / name).symlink_to(folder)
    return tmp_path


def as_case(path):
    """A page that shows figures needs the whole built-in text, and runs with the slower tests."""
    shows_figures = re.search(r"KL|Perplexity", "".join(blocks(path, "console")))
    marks = [pytest.mark.whole_texts, pytest.mark.processes] if shows_figures else []
    return pytest.param(path, id=path.name, marks=marks)


@pytest.mark.parametrize("path", [as_case(path) for path in PAGES if any(commands_on(path))])
def test_the_commands_on_a_page_run_in_order_and_print_what_it_shows(path, workplace):
    for line, shown in commands_on(path):
        arguments = shlex.split(line, comments=True)
        if arguments[0] != "convert" and "./served" in arguments and not (workplace / "served").exists():
            ckptfix.convert(EXAMPLE, workplace / "served")
        if needs_a_server(line):
            parse(arguments)
        else:
            assert_runs_as_shown(line, shown, partial(run_forked, cwd=workplace, env={"PATH": ""}))


@pytest.mark.processes
def test_the_python_in_the_docs_runs(workplace):
    manual = ROOT / "docs" / "python.md"
    assert [path for path in PAGES if blocks(path, "python")] == [manual]
    for snippet, shown in zip(blocks(manual, "python"), blocks(manual, "text"), strict=True):
        assert subprocess.check_output([sys.executable, "-c", snippet], cwd=workplace, text=True) == shown


def test_the_list_of_codes_is_the_catalogue():
    assert (ROOT / "docs" / "codes.md").read_text() == page(), "run: make docs"


def anchors_in(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists() and (not anchor or anchor in anchors_in(linked)), (target, anchor)
    assert path.name == "README.md" or f"({path.relative_to(ROOT)})" in (ROOT / "README.md").read_text()


@pytest.mark.processes
def test_the_python_example(tmp_path, out):
    command = [sys.executable, EXAMPLES / "python_api.py", EXAMPLE, out, "--port", port := free_port()]
    done = subprocess.run(
        command, env=with_programs(tmp_path, vllm='echo "$3 $4"; exit 5'), capture_output=True, text=True
    )
    converted, started, from_the_engine = done.stdout.splitlines()
    assert (done.returncode, converted, from_the_engine) == (5, "Converted to nvfp4.", f"--port {port}")
    assert started.startswith(f"vllm serve {out}")


def test_the_kubernetes_example_runs_the_dockerfiles_entry_point(tmp_path):
    dockerfile = (ROOT / "Dockerfile").read_text()
    pod = yaml.safe_load((EXAMPLES / "kubernetes.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    program, verb = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    code, report = run_json(verb, EXAMPLE, "--dry-run", *container["args"][1:])
    assert (program, code, report["memory"]["context_length"]) == ("ckptfix", 0, 8192)
    assert f"--ready-file={container['readinessProbe']['exec']['command'][-1]}" in container["args"]
    assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}
    copied = [name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE) for name in line.split()]
    assert all((ROOT / name).exists() and f"!{name}\n" in (ROOT / ".dockerignore").read_text() for name in copied)


@pytest.mark.parametrize("script", ["examples/pre_serve.sh", "examples/convert.slurm", ".ci/run"])
def test_shell_scripts_are_sound(script):
    subprocess.run(
        ["shellcheck", script] if shutil.which("shellcheck") else ["bash", "-n", script], cwd=ROOT, check=True
    )


def with_programs(folder, **scripts):
    """An environment in which these stand in for programs that are not installed."""
    for name, body in {"ckptfix": f'exec {sys.executable} -m ckptfix "$@"', **scripts}.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return {**os.environ, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def test_the_pre_serve_script_hands_everything_to_serve(tmp_path, out):
    command = ["bash", EXAMPLES / "pre_serve.sh", GPTQ, out, "--dry-run", "--json", "--", "-tp", "2"]
    report = json.loads(subprocess.check_output(command, env=with_programs(tmp_path) | {"READY": "a file"}))
    assert report["checkpoint"].startswith(str(out)) and report["serve"][3:5] == ["-tp", "2"]


def test_the_slurm_example_launches_commands_that_ckptfix_takes(tmp_path):
    env = with_programs(tmp_path, scontrol="echo first; echo second", srun='echo "$@"')
    env |= {"SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7"}
    launched = subprocess.check_output(
        ["bash", EXAMPLES / "convert.slurm", "a", "b", "--tp", "8"], env=env, text=True
    ).splitlines()
    assert len(launched) == 2
    for line in launched:
        assert "--rdzv-endpoint first:29400" in line
        parse(line.partition(" -m ckptfix ")[2].split())


def test_the_example_workflow_passes_a_converted_model_and_fails_its_export(copy, tmp_path, out):
    job = yaml.safe_load((EXAMPLES / "verify-model.yml").read_text())["jobs"]["verify"]
    (line,) = (step["run"] for step in job["steps"] if step.get("run", "").startswith("ckptfix "))
    assert ckptfix.convert(GPTQ, out).ok
    for repository, status, verdict in ((out, 0, "<h1>OK"), (copy(EXAMPLE), 1, "<h1>FAILED")):
        (repository / ".github" / "workflows").mkdir(parents=True)
        shutil.copy(EXAMPLES / "verify-model.yml", repository / ".github" / "workflows")
        (repository / ".gitattributes").write_text("*.safetensors filter=lfs diff=lfs merge=lfs -text\n")
        arguments = shlex.split(line.replace("$RUNNER_TEMP", str(tmp_path)))[1:]
        assert run_forked(*arguments, cwd=repository, env=job["env"]).returncode == status
        assert verdict in (tmp_path / "report.html").read_text()


def test_the_workflow_and_the_hooks_run_what_ci_runs():
    jobs = yaml.safe_load((ROOT / ".github" / "workflows" / "ci.yml").read_text())["jobs"]["make"]["strategy"]["matrix"]
    assert {job["target"] for job in jobs["include"]} == set(
        re.findall(r"^make (.*)", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)
    )
    oldest = re.search(r'requires-python = ">=(.*)"', (ROOT / "pyproject.toml").read_text())[1]
    assert {"target": "test", "python": oldest} in jobs["include"]
    (hooks,) = yaml.safe_load((ROOT / ".pre-commit-config.yaml").read_text())["repos"]
    (pin,) = {pin for hook in hooks["hooks"] for pin in hook["additional_dependencies"]}
    assert pin in (ROOT / "constraints.txt").read_text().splitlines()
