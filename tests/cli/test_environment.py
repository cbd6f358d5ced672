"""Streams that fail and files that shrink end in a message and the right exit code."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import ckptfix
from tests.support import EXAMPLE, cli_command

HEALTHY = ("verify", EXAMPLE, "--quick", "--vllm", "none")


def in_shell(arguments, redirection):
    line = f"{shlex.join(cli_command(*arguments))} {redirection}"
    return subprocess.run(["sh", "-c", line], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "<&- >&- 2>&-"])
@pytest.mark.processes
def test_a_lost_log_does_not_stop_a_conversion(redirection, out):
    assert in_shell(("convert", EXAMPLE, out), redirection).returncode == 0
    assert ckptfix.verify(out, forward=False).ok


@pytest.mark.processes
def test_a_failure_keeps_its_code_with_nowhere_to_say_it():
    assert in_shell(("verify", "--nonsense"), "2>/dev/full").returncode == 2


@pytest.mark.parametrize("arguments", [HEALTHY, (*HEALTHY, "--json"), ("--help",)], ids=["text", "json", "help"])
@pytest.mark.processes
def test_a_full_standard_output_is_exit_3(arguments):
    done = in_shell(arguments, ">/dev/full")
    assert done.returncode == 3 and "No space left" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.processes
def test_a_closed_pipe_is_exit_3():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        done = subprocess.run(cli_command(*HEALTHY), stdout=closed, stderr=subprocess.PIPE, text=True, timeout=120)
    assert done.returncode == 3 and "Broken pipe" in done.stderr and "Exception" not in done.stderr


# Cuts the shard just after part of it was mapped, at the first mapping of the run or the first of the write.
CUTTING = """
import os, sys
from ckptfix.cli import main
from ckptfix.storage import arrays, staging

shard, armed = sys.argv.pop(1), [sys.argv.pop(1) == "checking"]
map_bytes, write_file = arrays.mmap.mmap, staging.write_file
arrays._SMALLEST_MAPPED = 1
arrays.mmap.mmap = lambda *given, **more: (map_bytes(*given, **more), any(armed) and os.truncate(shard, 100))[0]
staging.write_file = lambda *given: (armed.append(True), write_file(*given))[1]
main()
"""


@pytest.mark.parametrize(("when", "target"), [("checking", "nvfp4"), ("writing", "nvfp4"), ("writing", "bf16")])
@pytest.mark.processes
def test_a_source_cut_short_under_a_mapping_is_source_changed(when, target, copy, out):
    source = copy(EXAMPLE)
    arguments = [source / "model.safetensors", when, "convert", source, out, "--to", target, "--workers", "1", "--json"]
    done = subprocess.run([sys.executable, "-c", CUTTING, *arguments], capture_output=True, text=True, timeout=120)
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["code"]) == (3, "source-changed")
    assert not out.exists()
