"""Start one engine in a child process, and stop it if it hangs."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ckptfix.serving.supervision import EngineProcess
from ckptfix.trials.recording import LOG, Recording, read_recording, stages_in

SCRIPTS = Path(__file__).with_name("child")
# Compiling kernels prints nothing for minutes, but keeps a core busy.
_IDLE_SECONDS, _BUSY_SHARE = 120.0, 0.05
_SECONDS_TO_SHUT_DOWN = 15.0


class ChildEngine:
    """The engine's process, with a folder of its own for its job, its log and its recording."""

    def __init__(
        self, python: str, script: Path, job: Mapping[str, Any], env: Mapping[str, str], folder: Path, timeout: float
    ) -> None:
        """`timeout` holds for its start, and again for each request."""
        self.folder, self.timeout = folder, timeout
        (folder / "job.json").write_text(json.dumps(job))
        path = os.pathsep.join(filter(None, (str(script.parent), os.environ.get("PYTHONPATH"))))
        env = {**env, "TRIAL_FOLDER": str(folder), "PYTHONPATH": path, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
        with (folder / LOG).open("wb") as log:
            self._process = EngineProcess(python, [python, str(script)], env, log=log)
        self._began = time.time()
        self._is_stopped = False
        self._why_stopped: str | None = None
        self._stages: object = None
        self._stage_began = self._last_active = 0.0
        self._activity = (0, 0.0)

    def _activity_now(self) -> tuple[int, float]:
        """Return the bytes that it has logged, and the seconds that it has computed."""
        seconds = 0.0
        with suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    seconds += sum(process.cpu_times())
        return (self.folder / LOG).stat().st_size, seconds

    def has_ended(self) -> bool:
        """Whether it has ended, or must now be stopped."""
        if self._process.status(0) is not None:
            return True
        now = time.monotonic()
        if (stages := stages_in(self.folder)) != self._stages:
            self._stages = stages
            self._stage_began = self._last_active = now
            self._activity = self._activity_now()
        if "finished" in stages:
            return now - self._stage_began > _SECONDS_TO_SHUT_DOWN
        doing = "answering a request" if "started" in stages else "starting"
        if now - self._stage_began > self.timeout:
            self._why_stopped = f"It was still {doing} after {self.timeout:g} s"
        elif now - self._last_active > _IDLE_SECONDS:
            logged, worked = activity = self._activity_now()
            if logged == self._activity[0] and abs(worked - self._activity[1]) < _BUSY_SHARE * _IDLE_SECONDS:
                self._why_stopped = f"It did nothing for {_IDLE_SECONDS:g} s while {doing}"
            self._activity, self._last_active = activity, now
        return self._why_stopped is not None

    def stop(self) -> None:
        """End it, and every process that it has started."""
        if not self._is_stopped:
            self._is_stopped = True
            self._process.stop()

    def recording(self) -> Recording:
        """Stop it, and return what it recorded."""
        self.stop()
        return read_recording(self.folder, self._began, self._process.status(0), self._why_stopped)
