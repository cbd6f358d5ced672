"""Make typer's parameters from the options that `ckptfix/options.py` declares."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, Field, fields
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from ckptfix.findings import usage_error
from ckptfix.options import Help
from ckptfix.remedies import flag_name

_ALSO_AN_ENGINES = {"--tp", "--dp", "--ep", "--moe-backend", "--gpu-memory", "--device"}
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output, also on failure.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also print every layer's figures.")]


def offering(words: Iterable[str]) -> Callable[[str], list[str]]:
    """Shell completion from a list of words."""

    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return complete


def _without_own_options(context: typer.Context, words: list[str] | None) -> list[str] | None:
    """Passed on to the engine, a --reference or a --dry-run would be dropped with no word."""
    own = {name for parameter in context.command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    for name in (word.partition("=")[0] for word in words or ()):
        if name.startswith("--") and name in own - _ALSO_AN_ENGINES:
            raise usage_error(
                name, f"{name} is ckptfix's option, and what follows -- goes to the engine.", "Put it before --."
            )
    return words


def _type_on_command_line(declared: Any) -> Any:
    if get_origin(declared) is Sequence:
        return list[str]
    members = get_args(declared) or (declared,)
    return next((kind for kind in (str, bool, int, float) if kind in members), str)


def _parameter(option: Field[Any], declared: Any, shown: Help) -> Parameter:
    completion = None if shown.choices is None else offering(list(shown.choices))
    settings: Any = {"metavar": shown.metavar, "help": shown.text, "show_default": False, "autocompletion": completion}
    flag = flag_name(option.name)
    if option.name == "engine_flags":
        marker = typer.Argument(callback=_without_own_options, **settings)
    elif not option.kw_only:
        marker = typer.Argument(**settings)
    elif declared == bool | None:
        opposite = flag.replace("--no-", "--") if flag.startswith("--no-") else flag_name(f"no_{option.name}")
        marker = typer.Option(f"{flag}/{opposite}", **settings)
    else:
        marker = typer.Option(flag, **settings)
    default = Parameter.empty if option.default is MISSING else None
    annotation = Annotated[_type_on_command_line(declared) | None, marker]  # type: ignore[valid-type]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def as_command(declared: Any, run: Callable[..., None]) -> Callable[..., None]:
    """Return a function for typer, which calls `run` with the options, and with its own switches, such as --json."""
    _, *switches = signature(run).parameters.values()

    def command(**values: Any) -> None:
        switched = {switch.name: values.pop(switch.name) for switch in switches}
        run(declared(**{name: value for name, value in values.items() if value is not None}), **switched)

    types = get_type_hints(declared, include_extras=True)
    parameters = [
        _parameter(option, *get_args(types[option.name]))
        for option in sorted(fields(declared), key=lambda option: bool(option.kw_only))
        if get_origin(types[option.name]) is Annotated
    ]
    parameters += [switch.replace(kind=Parameter.KEYWORD_ONLY, default=False) for switch in switches]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = run.__doc__
    return command
