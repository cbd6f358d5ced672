"""Serve a checkpoint from Python, converting it into CACHE only if it needs that.

python examples/python_api.py SRC CACHE [vLLM's flags]
"""

import shlex
import sys

import ckptfix


def announce(report: ckptfix.ServeReport) -> None:
    if report.probe is not None:
        print(f"The server at {report.probe.url} takes clients.", flush=True)
        return
    print(f"Converted to {report.target}." if report.converted else "Nothing to convert.")
    print(shlex.join(report.serve), flush=True)


def main(source: str, cache: str, *flags: str) -> int:
    report = ckptfix.serve(source, cache=cache, engine_flags=flags, announce=announce)
    for item in report.findings:
        if item.severity == "error":
            print(f"{item.code}: {item.message} {item.fix}", file=sys.stderr)
    return report.exit_code or (0 if report.ok else 1)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except ckptfix.CkptfixError as error:  # Wrong usage, or the disk or network failed.
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
