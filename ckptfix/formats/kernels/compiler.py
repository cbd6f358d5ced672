"""Turn a kernel's Python source into machine code that needs neither numba nor the interpreter."""

import inspect
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numba
from llvmlite import binding as llvm

# What the C library has; LLVM may call these for a loop that it recognizes.
_LIBRARY = re.compile(r"llvm\.|mem(set|cpy|move)$|rintf?$")
_DECLARATION = re.compile(r"^declare (.*@\"?([\w.$]+)\"?\(.*\))[^()\n]*$", re.MULTILINE)
_DATA = re.compile(r"^(@\S+) = external global (\S+?),?( .*)?$", re.MULTILINE)


def part(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function)


def _without_interpreter(assembly: str) -> str:
    """numba declares what it would call to raise an exception or free an array. Kernels do neither."""

    def define(match: re.Match[str]) -> str:
        return match[0] if _LIBRARY.match(match[2]) else f"define internal {match[1]} {{ unreachable }}"

    return _DATA.sub(r"\1 = internal global \2 zeroinitializer", _DECLARATION.sub(define, assembly))


def compile_kernel(name: str, machine: Any, entry: str) -> bytes:
    """Return an object file in which `entry` is the kernel `module.function`."""
    module, function = name.split(".")
    source = getattr(import_module(f"{__package__}.{module}"), function)
    signature = numba.void(*[numba.int64] * len(inspect.signature(source).parameters))
    compiled = numba.cfunc(signature, error_model="numpy")(source)
    code = llvm.parse_assembly(_without_interpreter(compiled.inspect_llvm()))
    code.get_function(compiled.native_name).name = entry
    code.verify()
    return bytes(machine.emit_object(code))
