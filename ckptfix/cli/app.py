"""The program: its commands, and one place where every failure becomes a message and an exit code."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from itertools import takewhile
from types import FrameType
from typing import Annotated, NoReturn

import typer

from ckptfix import __version__
from ckptfix.cli import convert, explain, inspect, probe, serve, trial, verify
from ckptfix.cli.help import GroupedCommand
from ckptfix.cli.options import as_command
from ckptfix.cli.output import emit_failure
from ckptfix.cli.progress import progress_display
from ckptfix.cli.streams import lost_output, take_over_streams
from ckptfix.context import HOST, Host, Team, launched_rank
from ckptfix.findings import CkptfixError, EnvironmentFailure, Finding, finding
from ckptfix.options import ConvertOptions, InspectOptions, ProbeOptions, ServeOptions, TrialOptions, VerifyOptions
from ckptfix.secrecy import without_secrets
from ckptfix.storage.arrays import CUT_SHORT

app = typer.Typer(
    name="ckptfix",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="""\b
Examples:
  ckptfix serve ./export -- --port 8000  # in place of vllm serve
  ckptfix verify ./export --gpu h100     # will it serve, and why not?
  ckptfix convert ./export ./served      # write one that does
  ckptfix trial ./served                 # are the engine's kernels right?

\b
Exit codes:
  0 fine   1 faulty checkpoint, or conversion refused   2 wrong usage
  3 disk, network or permissions failed   4 a bug in ckptfix""",
)
for _name, _module, _declared in (
    ("serve", serve, ServeOptions),
    ("convert", convert, ConvertOptions),
    ("verify", verify, VerifyOptions),
    ("trial", trial, TrialOptions),
    ("probe", probe, ProbeOptions),
    ("inspect", inspect, InspectOptions),
):
    app.command(_name, cls=GroupedCommand, epilog=_module.EXAMPLES)(as_command(_declared, _module.command))
app.command("explain", cls=GroupedCommand, epilog=explain.EXAMPLES)(explain.command)

# Typer takes this class from click or from its own copy of click, by version, and exports only a subclass.
_UsageError: type[Exception] = next(kind for kind in typer.BadParameter.__mro__ if kind.__name__ == "UsageError")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ckptfix {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Convert and verify quantized gpt-oss and Nemotron checkpoints, so that vLLM or SGLang serves them correctly."""


class _Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the tidying.
    raise _Interrupted(number)


def _report_bus_errors(as_json: bool) -> object:
    """Touching a mapped file past its new end raises SIGBUS, for which Python's own handlers run too late."""
    first_thread = threading.Lock()

    def report(number: int) -> None:
        with first_thread:
            emit_failure((finding("source-changed", (), CUT_SHORT),), as_json)
            os._exit(EnvironmentFailure.exit_code)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(report)
    ctypes.CDLL(None).signal(signal.SIGBUS, handler)
    return handler


def _make_team(workers: int | None) -> Team:
    if launched_rank() is None:
        return Team(workers)
    from ckptfix.context import Ranks

    return Ranks(workers)


def _dispatch(arguments: list[str]) -> tuple[int, tuple[Finding, ...]]:
    """The exit code, and what to report if the command could not."""
    try:
        with progress_display() as progress:
            HOST.set(Host(_make_team, progress))
            return app(arguments, prog_name="ckptfix", standalone_mode=False) or 0, ()
    except _UsageError as error:
        path = getattr(getattr(error, "ctx", None), "command_path", "ckptfix")
        fix = f"Run: {path} --help"
        is_unknown_option = hasattr(error, "possibilities")
        if is_unknown_option and path.endswith(("serve", "convert", "verify", "trial")):
            fix = f"If it is one of the engine's flags, put it after --. {fix}"
        return 2, (finding("usage", (), error.format_message(), fix=fix),)  # type: ignore[attr-defined]
    except CkptfixError as error:
        return error.exit_code, error.findings
    except _Interrupted as interruption:
        return 128 + interruption.signal, (finding("interrupted", (), f"Stopped by {interruption.signal.name}."),)
    except MemoryError:
        return 3, (finding("io-failed", (), "There is not enough memory.", fix="Lower --workers, or allow more."),)
    except Exception as error:
        if os.environ.get("CKPTFIX_DEBUG") or launched_rank():
            sys.stderr.write(without_secrets(traceback.format_exc()))
        place = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"ckptfix met a bug of its own: {type(error).__name__} in {place.name}: {error}"
        return 4, (finding("internal-error", (), without_secrets(detail)[:400]),)


def run() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its code."""
    arguments = sys.argv[1:]
    as_json = "--json" in takewhile("--".__ne__, arguments)
    take_over_streams()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    _handler = _report_bus_errors(as_json)  # It must stay alive.
    code, findings = _dispatch(arguments or ["--help"])
    if findings:
        emit_failure(findings, as_json=as_json)
    if lost := lost_output():
        emit_failure((*findings, *lost) if as_json else lost, as_json=False)
        code = code if findings else 3
    completing = "_CKPTFIX_COMPLETE" in os.environ
    sys.exit(code if arguments or completing else 2)
