"""Convert a checkpoint only if it needs it, and print the command that serves it.

python examples/python_api.py SRC DST
"""

import shlex
import sys

import ckptfix


def serve_command(source: str, destination: str) -> list[str]:
    verdict = ckptfix.verify(source, gpu="h100")
    if verdict.ok:
        return verdict.serve
    report = ckptfix.convert(source, destination, gpu="h100", force=True)
    if not report.ok:
        raise SystemExit("\n".join(f"{item.code}: {item.message} {item.fix}" for item in report.findings))
    print(f"Converted to {report.target}; fidelity: {report.fidelity}.", file=sys.stderr)
    return report.serve


if __name__ == "__main__":
    try:
        print(shlex.join(serve_command(*sys.argv[1:])))
    except ckptfix.CkptfixError as error:  # Wrong usage, or the disk or network failed.
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
