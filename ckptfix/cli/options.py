"""The options that several commands share. The functions behind the commands check their values."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from ckptfix.codes import CODES
from ckptfix.engines.gpus import CARDS
from ckptfix.engines.registry import RULES
from ckptfix.findings import usage_error
from ckptfix.models.matrix import GATE_UP_ORDERS
from ckptfix.targets import TARGETS
from ckptfix.transforms.misreadings import KINDS

_ALSO_AN_ENGINES = {"--tp", "--dp", "--ep", "--moe-backend", "--gpu-memory", "--device"}


def offering(words: Iterable[str]) -> Callable[[str], list[str]]:
    """Shell completion from a list of words."""

    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return complete


def option(name: str, metavar: str | None, text: str, words: Iterable[str] | None = None) -> Any:
    """Declare an option, with the words that the shell offers for its value."""
    completion = None if words is None else offering(list(words))
    return typer.Option(name, metavar=metavar, help=text, show_default=False, autocompletion=completion)


def place(metavar: str, text: str = "A folder, a file in it, or a Hub id (org/name[@revision]).") -> Any:
    """Declare an argument that names a checkpoint, a folder or a server."""
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def _without_own_options(context: typer.Context, words: list[str] | None) -> list[str] | None:
    """Passed on to the engine, a --reference or a --dry-run would be dropped with no word."""
    own = {name for parameter in context.command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    for name in (word.partition("=")[0] for word in words or ()):
        if name.startswith("--") and name in own - _ALSO_AN_ENGINES:
            raise usage_error(
                name, f"{name} is ckptfix's option, and what follows -- goes to the engine.", "Put it before --."
            )
    return words


Vllm = Annotated[
    str | None,
    option(
        "--vllm", "VERSION", "The vLLM release, or none to judge the files alone. Default: the installed or newest."
    ),
]
Sglang = Annotated[
    str | None,
    option("--sglang", "VERSION", "The SGLang release, in place of --vllm. Default: the installed, if vLLM is not."),
]
Gpu = Annotated[
    str | None,
    option("--gpu", "NAME,...", "Such as a100-40gb, h100, b200 or sm90. Default: the one present, or sm90.", CARDS),
]
GpuMemory = Annotated[str | None, option("--gpu-memory", "SIZE", "Such as 80GB. Default: that of the card.")]
EngineFlags = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[-- ENGINE FLAGS]",
        help="Your own flags for the engine, after --.",
        show_default=False,
        callback=_without_own_options,
    ),
]
Tp = Annotated[int | None, option("--tp", "N", "Tensor parallel size. Default: 1.")]
Dp = Annotated[int | None, option("--dp", "N", "Data parallel size. Default: 1.")]
Ep = Annotated[bool | None, option("--ep/--no-ep", None, "Whether expert parallelism is on.")]
MoeBackend = Annotated[str | None, option("--moe-backend", "NAME", "The engine's MoE backend, if you name one.")]
NoPlugin = Annotated[bool | None, option("--no-plugin/--plugin", None, "ckptfix will not be installed beside vLLM.")]
SourceGateUp = Annotated[
    str | None,
    option("--source-gate-up", "ORDER", f"Override the order read: {', '.join(GATE_UP_ORDERS)}.", GATE_UP_ORDERS),
]
Device = Annotated[
    str | None,
    option("--device", "DEVICE", "For the forward pass: cpu or cuda[:N]. Default: a GPU if any.", ("cpu", "cuda")),
]
Forward = Annotated[
    bool | None, option("--forward/--no-forward", None, "Run tokens through it and REF, layer by layer. Default: on.")
]
MaxKl = Annotated[
    float | None, option("--max-kl", "X", "The largest mean KL to REF, in nats. Default: what suits its formats.")
]
Strict = Annotated[bool, option("--strict", None, "Fail on warnings too.")]
Page = Annotated[str | None, option("--report", "FILE.html", "Also write the report as one HTML page.")]
Prompts = Annotated[
    str | None, option("--prompts", "FILE", "One prompt a line, or a JSON list of texts, chats or lists of token ids.")
]
MinCosine = Annotated[
    float | None, option("--min-cosine", "X", "The least cosine for a matrix. Default: what suits its format.")
]
Ignore = Annotated[
    list[str] | None, option("--ignore", "CODE", "Leave out this code or rule; repeatable.", [*CODES, *RULES])
]
Workers = Annotated[int | None, option("--workers", "N", "Threads. Default: the CPU quota, up to 16.")]
Json = Annotated[bool, option("--json", None, "Print one JSON object on standard output, also on failure.")]

_TARGETS = ("auto", *TARGETS)
To = Annotated[str, option("--to", "TARGET", f"One of {', '.join(_TARGETS)}. Default: auto.", _TARGETS)]
GateUp = Annotated[
    str | None, option("--gate-up", "ORDER", f"The order written: {', '.join(GATE_UP_ORDERS)}.", GATE_UP_ORDERS)
]
PadHidden = Annotated[int | None, option("--pad-hidden", "N", "Round the hidden size up to a multiple of N.")]
PadIntermediate = Annotated[
    int | None, option("--pad-intermediate", "N", "Round the intermediate size up to a multiple of N.")
]
WeightOnly = Annotated[
    bool, option("--weight-only", None, "Drop the input scales: NVFP4's, or if there is no NVFP4, FP8's.")
]
Donor = Annotated[
    str | None,
    option("--reference", "REF", "Take missing tokenizer files from REF, and compare with its weights if it has any."),
]
AllowLossy = Annotated[bool, option("--allow-lossy", None, "Allow repairs that guess or lose precision.")]
Undo = Annotated[
    list[str] | None,
    option("--undo", "FAULT[:SCOPE]", f"Undo a misreading that verify named: {', '.join(KINDS)}.", KINDS),
]
MaxShardSize = Annotated[str, option("--max-shard-size", "SIZE", "The largest shard. Default: 5GB.")]
Link = Annotated[bool, option("--link", None, "Hard-link the files that do not change, in place of copying them.")]
