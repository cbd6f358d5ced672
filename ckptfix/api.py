"""The public functions. Each takes the fields of its command's options as arguments."""

from collections.abc import Callable
from inspect import signature
from typing import ParamSpec, TypeVar, get_type_hints

from ckptfix import options
from ckptfix.operations.convert import run_convert
from ckptfix.operations.inspect import run_inspect
from ckptfix.operations.probe import run_probe
from ckptfix.operations.serve import run_serve
from ckptfix.operations.trial import run_trial
from ckptfix.operations.verify import run_verify

Arguments = ParamSpec("Arguments")
Options = TypeVar("Options")
Result = TypeVar("Result")


def _public(declared: Callable[Arguments, Options], run: Callable[[Options], Result]) -> Callable[Arguments, Result]:
    def function(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return run(declared(*arguments, **keywords))

    function.__name__ = function.__qualname__ = run.__name__.removeprefix("run_")
    function.__doc__ = run.__doc__
    types = get_type_hints(declared)  # Less the command line's help.
    parameters = [item.replace(annotation=types[name]) for name, item in signature(declared).parameters.items()]
    function.__signature__ = signature(run).replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


convert = _public(options.ConvertOptions, run_convert)
inspect = _public(options.InspectOptions, run_inspect)
probe = _public(options.ProbeOptions, run_probe)
serve = _public(options.ServeOptions, run_serve)
trial = _public(options.TrialOptions, run_trial)
verify = _public(options.VerifyOptions, run_verify)
