"""Runs `ckptfix serve` with `pretend_vllm.py` as its engine."""

import json
import subprocess
import sys
import time
from pathlib import Path

import ckptfix
from tests.support import ROOT, cli_command


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


class Engine:
    def __init__(self, folder, monkeypatch):
        self.notes_file, self.cache, self.monkeypatch = folder / "notes.json", folder / "cache", monkeypatch
        path = f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{ROOT}/tests"'
        (folder / "vllm").write_text(f'#!/bin/sh\n{path}\nexec {sys.executable} {ROOT}/tests/pretend_vllm.py "$@"\n')
        (folder / "vllm").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setenv("PRETEND_NOTES", str(self.notes_file))
        self.acts_as("0")

    def acts_as(self, role):
        self.monkeypatch.setenv("PRETEND_AS", role)

    def notes(self):
        wait_for(self.notes_file.exists)
        return json.loads(self.notes_file.read_text())

    def is_running(self):
        return is_alive(self.notes()["pid"])

    def start(self, source, *arguments, **options):
        command = cli_command("serve", source, "--cache", self.cache, *arguments)
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

    def serve(self, source, **options):
        return ckptfix.serve(source, cache=self.cache, **options)

    def serve_unchecked(self, source, **options):
        return self.serve(source, forward=False, probe=False, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
