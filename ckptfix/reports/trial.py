"""The figures of a trial, and their words for the terminal and the HTML page."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TrialModule:
    """One module of the engine against ours, on the same inputs."""

    name: str
    kind: str
    """`attention`, `mamba`, `mlp`, `moe` or `head`."""
    kernel: str | None
    """The engine's classes that ran it."""
    arithmetic: str
    """What the limit allows for, such as `bf16`, `fp4` or `fp8 cache`."""
    error: float
    """The median relative error of `tokens`."""
    limit: float
    ok: bool
    tokens: str
    """The group of tokens that is furthest over its limit, or nearest to it."""
    median_error: float
    """Over all tokens."""
    diagnosis: str | None = None
    unreached_experts: tuple[int, ...] = ()
    seconds: float | None = None
    """On the GPU, for a batch of the short prompt's tokens."""


@dataclass(frozen=True, kw_only=True)
class TrialKernel:
    """One start of the engine in a search."""

    flags: list[str]
    """Those that were added to the user's."""
    env: dict[str, str] = field(default_factory=dict)
    outcome: str
    """`right`, `wrong`, `refused` or `crashed`."""
    error: float | None = None
    """The largest of any module."""
    seconds: float | None = None
    """Of all modules, for a batch of the short prompt's tokens."""
    kernel: str | None = None
    """What ran the kind of module that the search is for."""
    target: str | None = None
    """What the layers were converted to first, if anything."""
    message: str | None = None
    """The engine's own error."""
    log: str | None = None


MODULE_HEADINGS = ("module", "kernel", "arithmetic", "error", "limit")
KERNEL_HEADINGS = ("tried", "outcome", "kernel", "error", "ms")


def describe_error(error: float | None) -> str:
    """Spell a relative error, however large."""
    if error is None:
        return "-"
    return f"{error:.4f}" if error < 1000 else "overflow"


def module_row(module: TrialModule) -> list[str]:
    """Return the cells under MODULE_HEADINGS."""
    name = module.name.partition("layers.")[2] or module.name
    return [name, module.kernel or "-", module.arithmetic, describe_error(module.error), f"{module.limit:.4f}"]


def kernel_row(kernel: TrialKernel) -> list[str]:
    """Return the cells under KERNEL_HEADINGS."""
    tried = f"--to {kernel.target}" if kernel.target else " ".join(kernel.flags) or "your flags"
    time = "-" if kernel.seconds is None else f"{1000 * kernel.seconds:.3f}"
    return [tried, kernel.outcome, kernel.kernel or "-", describe_error(kernel.error), time]
