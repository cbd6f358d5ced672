"""The public contract as data. tests/data/contract.json holds what has been released.

To record additions: python -m tests.contract. It adds, and never removes.
"""

import dataclasses
import inspect
import json
import typing

import typer.main

import ckptfix
from ckptfix.cli.app import app
from ckptfix.codes import CODES
from ckptfix.engines.registry import RULES
from ckptfix.targets import TARGETS
from tests.support import DATA

RECORD = DATA / "contract.json"


def _json_fields(kind, path):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            if not field.metadata.get("json", True) and field.name != "details":  # What is not printed is not public.
                continue
            yield f"{path}.{field.name}"
            yield from _json_fields(hints[field.name], f"{path}.{field.name}")
    for inner in typing.get_args(kind):
        yield from _json_fields(inner, path)


def _signature(name):
    for place, parameter in enumerate(inspect.signature(getattr(ckptfix, name)).parameters.values()):
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({position}{parameter.name}{default})"


def _options():
    for name, command in typer.main.get_command(app).commands.items():
        yield name
        yield from (
            f"{name} {option}" for p in command.params for option in (*p.opts, *p.secondary_opts) if option[0] == "-"
        )


def current():
    functions = [name for name in ckptfix.__all__ if name.islower()]
    return {
        "names": ckptfix.__all__,
        "signatures": [entry for name in functions for entry in _signature(name)],
        "fields": [
            entry for name in functions for entry in _json_fields(getattr(ckptfix, f"{name.title()}Report"), name)
        ],
        "options": list(_options()),
        "targets": list(TARGETS),
        "codes": list(CODES),
        "rules": list(RULES),
    }


if __name__ == "__main__":
    released = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    merged = {kind: sorted({*entries, *released.get(kind, ())}) for kind, entries in current().items()}
    RECORD.write_text(json.dumps(merged, indent=1) + "\n")
