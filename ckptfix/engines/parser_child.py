"""Runs in the engine's Python, which may lack ckptfix: gives the engine's own parser the flags on standard input.

The last line that it prints is JSON: the flags that the parser has, and what it made of these or why it refused them.
"""

import argparse
import enum
import json
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

Parser = tuple[argparse.ArgumentParser, Callable[[list[str]], argparse.Namespace]]


def _vllm() -> Parser:
    import vllm.platforms
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    if vllm.platforms.current_platform.is_unspecified():  # Its defaults need some platform, and there is no GPU.
        from vllm.platforms.cpu import CpuPlatform

        vllm.platforms.current_platform = CpuPlatform()
    try:
        from vllm.entrypoints.common.cli_args import make_arg_parser
    except ImportError:  # Its place in older releases.
        from vllm.entrypoints.openai.cli_args import make_arg_parser

    parser = make_arg_parser(FlexibleArgumentParser())
    return parser, parser.parse_args


def _sglang() -> Parser:
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    for action in parser._actions:
        action.required = False  # ckptfix names the model itself.

    def parse(words: list[str]) -> argparse.Namespace:
        return parser.parse_args(
            ConfigArgumentMerger(parser).merge_config_with_args(words) if "--config" in words else words
        )

    return parser, parse


def _describe(parser: argparse.ArgumentParser) -> list[dict[str, Any]]:
    spellings: dict[argparse.Action, list[str]] = {}
    for spelling, action in parser._option_string_actions.items():
        spellings.setdefault(action, []).append(spelling)
    flags = []
    for action, names in spellings.items():
        flag: dict[str, Any] = {
            "names": names,
            "takes": {0: "nothing", None: "one", "?": "at most one"}.get(action.nargs, "many"),
        }
        if isinstance(action, argparse.BooleanOptionalAction):
            flag["off"] = [name for name in names if not _switches_on(parser, action, name)]
        if action.dest == "dtype":
            flag["choices"] = sorted(action.choices or ())
        flags.append(flag)
    return flags


def _switches_on(parser: argparse.ArgumentParser, action: argparse.Action, spelling: str) -> bool:
    namespace = argparse.Namespace()
    action(parser, namespace, None, spelling)
    return bool(getattr(namespace, action.dest))


def _as_text(action: argparse.Action, value: Any, typed: list[str]) -> str | None:
    """Anything but a plain value is given back as it was typed."""
    if action.nargs == 0:
        return json.dumps(bool(value) or not isinstance(action, argparse.BooleanOptionalAction))
    if isinstance(value, int | float | str) and not isinstance(value, enum.Enum):
        return str(value)
    return typed[0] if typed and value is not None else None


def answer(engine: str, words: list[str]) -> dict[str, Any]:
    """Return the parser's flags, and either `values` for those that were given or an `error`."""
    parser, parse = {"vllm": _vllm, "sglang": _sglang}[engine]()
    given = {}
    convert = parser._get_values

    def note(action: argparse.Action, typed: list[str]) -> Any:
        if action.option_strings:
            given[action] = typed
        return convert(action, typed)

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    vars(parser).update(_get_values=note, error=refuse)
    flags = _describe(parser)
    try:
        parsed = parse(words)
    except Exception as error:  # Its converters and its reader of config files raise what they like.
        return {"flags": flags, "error": str(error) or type(error).__name__}
    values = {
        action.option_strings[0]: _as_text(action, getattr(parsed, action.dest, None), typed)
        for action, typed in given.items()
    }
    return {"flags": flags, "values": values}


if __name__ == "__main__":
    # This folder has packages with the engines' names.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
    request = json.load(sys.stdin)
    if metadata.version(request["engine"]).startswith(request["release"]):
        print(f"\n{json.dumps(answer(request['engine'], request['words']))}")
