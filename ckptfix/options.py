"""Every option of every command, declared once. The command line and the Python functions are both made from these.

A field is a keyword in Python, and with hyphens a flag. Checks that need no file are made here; the deployment's are
in `engines/resolution.py`, as its settings also come from variables and from the engine's flags.
"""

import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, NamedTuple

from ckptfix.codes import CODES
from ckptfix.engines.gpus import CARDS
from ckptfix.engines.registry import RULES, is_retired
from ckptfix.findings import usage_error
from ckptfix.models.model import GATE_UP_ORDERS, GateUp
from ckptfix.remedies import as_flags, flag_name
from ckptfix.reports import ServeReport
from ckptfix.secrecy import shown_command
from ckptfix.storage.locating import refuse_url
from ckptfix.storage.sources import PathLike
from ckptfix.transforms.layout_faults import KINDS, LayoutFault
from ckptfix.units import parse_bytes

TARGET_NAMES = (
    "auto",
    "nvfp4",
    "marlin",
    "cutlass",
    "humming",
    "modelopt",
    "int4",
    "int8",
    "fp8",
    "mxfp4",
    "same",
    "bf16",
)
LONGEST_WAIT = 7 * 86400
RECORDED = (
    *("to", "gate_up", "source_gate_up", "pad_hidden", "pad_intermediate", "weight_only", "allow_lossy"),
    *("max_shard_size", "reference", "undo", "min_cosine", "ignore", "link", "recalibrate", "restore"),
)
"""The options that decide what a conversion writes. The manifest stores them."""
_LARGEST_PAD = 1 << 16
_ORDERS = ", ".join(GATE_UP_ORDERS)
_PLACE = "A folder, a file in it, or a Hub id (org/name[@revision])."
_LEAVE_ONE_OUT = "Leave one out."


class Help(NamedTuple):
    """How the command line shows an option."""

    text: str
    metavar: str | None = None
    choices: Iterable[str] | None = None
    """The words that the shell offers for its value."""


MoeBackend = Annotated[str | None, Help("The engine's MoE backend, if you name one.", "NAME")]
Page = Annotated[PathLike | None, Help("Also write the report as one HTML page.", "FILE.html")]
TrialTimeout = Annotated[float, Help("How long the trial waits for the engine. Default: 900.", "SECONDS")]
Workers = Annotated[int | None, Help("How many threads to use. Default: the CPU quota, up to 16.", "N")]


def _as_tuple(values: str | Iterable[str] | None) -> tuple[str, ...]:
    """Python callers may give one string for a repeatable option."""
    return (values,) if isinstance(values, str) else tuple(values or ())


def _require_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise usage_error(option, f"{option} is {str(value)[:40]!r}; it must be one of {', '.join(choices)}.")


def _require_number(option: str, value: object, least: float, most: float, wanted: str) -> None:
    if not (isinstance(value, int | float) and least <= value <= most):
        raise usage_error(option, f"{option} must be {wanted}.")


def _require_trial_timeout(seconds: float) -> None:
    _require_number("--trial-timeout", seconds, 1, LONGEST_WAIT, f"from 1 to {LONGEST_WAIT} seconds")


@dataclass(kw_only=True)
class ReadOptions:
    """What every command that reads a checkpoint takes."""

    source_gate_up: Annotated[
        GateUp | None,
        Help(
            f"How the checkpoint stores the gate and up rows, if that is detected wrongly: {_ORDERS}.",
            "ORDER",
            GATE_UP_ORDERS,
        ),
    ] = None

    def __post_init__(self) -> None:
        _require_choice("--source-gate-up", self.source_gate_up, GATE_UP_ORDERS)

    def given(self, *names: str) -> dict[str, Any]:
        """Return those of these options that the command has, and that are not at their defaults."""
        defaults = {option.name: option.default for option in fields(self)}
        return {name: getattr(self, name) for name in names if getattr(self, name, None) != defaults.get(name)}

    def command(self, verb: str) -> list[str]:
        """Return the command line that gives these options, less its secrets."""
        paths = [getattr(self, option.name) for option in fields(self) if not option.kw_only]
        flags = self.given(*(option.name for option in fields(self) if option.kw_only and option.repr))
        engine_flags = flags.pop("engine_flags", ())
        words = ["ckptfix", verb, *map(str, filter(None, paths)), *as_flags(flags)]
        return shown_command([*words, "--", *engine_flags] if engine_flags else words)

    def refuse(self, names: Iterable[str], reason: str, fix: str | None = _LEAVE_ONE_OUT) -> None:
        """Raise UsageError if one of these options is given."""
        if given := self.given(*names):
            option = flag_name(next(iter(given)))
            raise usage_error(option, f"{option} {reason}.", fix)


@dataclass(kw_only=True)
class DeploymentOptions(ReadOptions):
    """What the commands that judge a deployment share."""

    engine_flags: Annotated[
        Sequence[str], Help("The flags of your vllm serve or sglang serve line.", "[-- ENGINE FLAGS]")
    ] = ()
    vllm: Annotated[
        str | None,
        Help("The vLLM release; none checks only the files. Default: the installed one, else the newest.", "VERSION"),
    ] = None
    sglang: Annotated[
        str | None,
        Help(
            "The SGLang release, to serve with it and not vLLM. Default: the installed one, if vLLM is not.", "VERSION"
        ),
    ] = None
    gpu: Annotated[
        str | None,
        Help(
            "The GPU, or several, such as a100-40gb, h100 or b200. Default: this machine's, else Hopper (sm90).",
            "NAME,...",
            CARDS,
        ),
    ] = None
    gpu_memory: Annotated[str | int | None, Help("The GPU's size, such as 80GB, if its name does not say.", "SIZE")] = (
        None
    )
    tp: Annotated[int | None, Help("Tensor parallel size. Default: 1.", "N")] = None
    dp: Annotated[int | None, Help("Data parallel size. Default: 1.", "N")] = None
    ep: Annotated[bool | None, Help("Whether expert parallelism is on.")] = None
    moe_backend: MoeBackend = None
    no_plugin: Annotated[bool | None, Help("ckptfix will not be installed beside vLLM.")] = None
    ignore: Annotated[
        Sequence[str], Help("Do not report or fail on this finding code or rule; repeatable.", "CODE", [*CODES, *RULES])
    ] = ()
    workers: Workers = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ignore = tuple(sorted({name for entry in _as_tuple(self.ignore) for name in entry.split(",")}))
        for name in self.ignore:
            if name not in CODES and name not in RULES and not is_retired(name):
                raise usage_error("--ignore", f"{name[:60]!r} is not a finding code or a rule.", "Run: ckptfix explain")
        try:
            words = shlex.split(self.engine_flags) if isinstance(self.engine_flags, str) else self.engine_flags
        except ValueError as error:
            raise usage_error("engine_flags", f"The engine's flags are not a whole command line: {error}.") from None
        self.engine_flags = tuple(map(str, words or ()))


@dataclass(kw_only=True)
class CheckOptions(DeploymentOptions):
    """What `verify`, `convert` and `serve` share: the deployment, and the reference."""

    reference: Annotated[
        PathLike | None,
        Help("The model before it was quantized, to compare with. It also supplies a missing tokenizer.", "REF"),
    ] = None
    min_cosine: Annotated[
        float | None, Help("Fail a matrix whose cosine with REF's is under X. Default: a limit for each format.", "X")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_cosine is not None:
            _require_number("--min-cosine", self.min_cosine, 0, 1, "a number from 0 to 1")


@dataclass(kw_only=True)
class TokenOptions(ReadOptions):
    """What the commands that run tokens share."""

    device: Annotated[
        str | None,
        Help("Where ckptfix runs tokens: cpu or cuda[:N]. Default: a GPU if any.", "DEVICE", ("cpu", "cuda")),
    ] = None
    prompts: Annotated[
        PathLike | None,
        Help("Your own text to run: one prompt a line, or a JSON list of texts, chats or lists of token ids.", "FILE"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device is not None and not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", str(self.device), re.ASCII):
            detail = f"--device is {str(self.device)[:40]!r}; it must be auto, cpu, cuda or cuda:N."
            raise usage_error("--device", detail)


@dataclass(kw_only=True)
class ConversionOptions(TokenOptions, CheckOptions):
    """What `convert` and `serve` share."""

    to: Annotated[
        str,
        Help(
            f"The layout to write: {', '.join(TARGET_NAMES)}. Default: auto, the best that serves with nothing lost.",
            "TARGET",
            TARGET_NAMES,
        ),
    ] = "auto"
    gate_up: Annotated[
        GateUp | None, Help(f"The order of the gate and up rows to write: {_ORDERS}.", "ORDER", GATE_UP_ORDERS)
    ] = None
    pad_hidden: Annotated[int | None, Help("Round the hidden size up to a multiple of N.", "N")] = None
    pad_intermediate: Annotated[int | None, Help("Round the intermediate size up to a multiple of N.", "N")] = None
    weight_only: Annotated[bool, Help("Drop the input scales, so that activations stay in bf16.")] = False
    recalibrate: Annotated[bool, Help("Compute the input and KV scales afresh, on built-in text or --prompts.")] = False
    restore: Annotated[Sequence[str], Help("Take these modules from REF, in bf16; repeatable.", "PATTERN")] = ()
    allow_lossy: Annotated[bool, Help("Allow repairs that guess or lose precision.")] = False
    undo: Annotated[
        Sequence[str], Help(f"Undo a layout fault that verify named: {', '.join(KINDS)}.", "FAULT[:SCOPE]", KINDS)
    ] = ()
    max_shard_size: Annotated[str | int, Help("The largest shard. Default: 5GB.", "SIZE")] = "5GB"
    link: Annotated[bool, Help("Hard-link the files that do not change, in place of copying them.")] = False
    dry_run: Annotated[bool, Help("Print the plan and the engine's command; write and start nothing.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_choice("--to", str(self.to), TARGET_NAMES)
        _require_choice("--gate-up", self.gate_up, GATE_UP_ORDERS)
        for option, value in (("--pad-hidden", self.pad_hidden), ("--pad-intermediate", self.pad_intermediate)):
            if value is not None and (type(value) is not int or not 1 <= value <= _LARGEST_PAD):
                raise usage_error(option, f"{option} must be a whole number from 1 to {_LARGEST_PAD}.")
        if not self.shard_bytes:
            detail = f"--max-shard-size is {str(self.max_shard_size)[:40]!r}; write it like 5GB or 500MiB."
            raise usage_error("--max-shard-size", detail)
        self.undo = tuple(str(LayoutFault.parse(text)) for text in _as_tuple(self.undo))
        self.restore = tuple(map(str, _as_tuple(self.restore)))
        if self.reference is None:
            self.refuse(["restore"], "takes weights from the bf16 model", "Name that model with --reference.")
        self.recalibrate = bool(self.recalibrate)
        self.weight_only = bool(self.weight_only)
        self.allow_lossy = bool(self.allow_lossy)
        self.link = bool(self.link)

    @property
    def shard_bytes(self) -> int:
        return parse_bytes(self.max_shard_size) or 0

    def recorded(self, reference: str | None) -> dict[str, Any]:
        """Return the options as a manifest holds them, with the reference by this name."""
        return {name: getattr(self, name) for name in RECORDED} | {
            "max_shard_size": self.shard_bytes,
            "reference": reference,
            "undo": list(self.undo) or None,
            "ignore": list(self.ignore) or None,
            "link": self.link or None,
            "recalibrate": self.recalibrate or None,
            "restore": list(self.restore) or None,
        }


@dataclass(kw_only=True)
class VerdictOptions(TokenOptions, CheckOptions):
    """What `verify` and `serve` share."""

    forward: Annotated[
        bool | None, Help("Run tokens through the weights, to see that the model makes sense. Default: on.")
    ] = None
    max_kl: Annotated[
        float | None,
        Help("Fail if the mean KL divergence from REF is over X nats. Default: a limit for its formats.", "X"),
    ] = None
    strict: Annotated[bool, Help("Fail on warnings too.")] = False
    report: Page = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_kl is not None:
            _require_number("--max-kl", self.max_kl, 0, sys.float_info.max, "a number of nats, 0 or more")
        if self.forward is False:
            self.refuse(["max_kl"], "needs the forward pass, which --no-forward leaves out")


@dataclass
class InspectOptions(ReadOptions):
    """The arguments of `inspect`."""

    ckpt: Annotated[PathLike, Help(_PLACE, "CKPT")]


@dataclass
class VerifyOptions(VerdictOptions):
    """The arguments of `verify`."""

    ckpt: Annotated[PathLike, Help(_PLACE, "CKPT")]
    _: KW_ONLY
    quick: Annotated[bool, Help("Read only headers and configs, and download no weights.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quick:
            self.refuse(["min_cosine"], "needs the weights, which --quick leaves out")
            for_tokens = ["device", "prompts", "max_kl"]
            if self.forward:
                for_tokens.insert(0, "forward")
            self.refuse(for_tokens, "needs the forward pass, which --quick leaves out")
        elif self.forward is False:
            self.refuse(["device", "prompts"], "needs the forward pass, which --no-forward leaves out")


@dataclass
class ConvertOptions(ConversionOptions):
    """The arguments of `convert`."""

    src: Annotated[PathLike, Help(_PLACE, "SRC")]
    dst: Annotated[PathLike, Help("The folder to write. It appears whole or not at all.", "DST")]
    _: KW_ONLY
    force: Annotated[bool, Help("Replace an earlier conversion in DST.")] = False
    forward: Annotated[bool, Help("Run tokens through the output; keep it only if it passes.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_url(self.dst, "DST")
        if self.forward and self.dry_run:
            raise usage_error("--forward", "--forward runs the output, and --dry-run writes none.", _LEAVE_ONE_OUT)
        if not (self.forward or self.recalibrate or self.restore):
            self.refuse(
                ["device", "prompts"], "needs --recalibrate, --restore or --forward", "Add one, or leave it out."
            )


@dataclass
class ServeOptions(VerdictOptions, ConversionOptions):
    """The arguments of `serve`."""

    src: Annotated[PathLike, Help(_PLACE, "SRC")]
    _: KW_ONLY
    cache: Annotated[PathLike | None, Help("Where conversions are kept. Default: ~/.cache/ckptfix/models.", "DIR")] = (
        None
    )
    cache_size: Annotated[
        str | int | None, Help("Delete unused conversions when the cache is larger. Default: 200GB.", "SIZE")
    ] = None
    trial: Annotated[bool | None, Help("Test the engine's kernels on the first layers. Default: on.")] = None
    trial_timeout: TrialTimeout = 900
    probe: Annotated[bool | None, Help("Hold clients back until the server's numbers are right. Default: on.")] = None
    expected: Annotated[
        PathLike | None, Help("Take the right answers from a file of ckptfix probe --save.", "FILE")
    ] = None
    wait: Annotated[
        float, Help("How long to wait for the server, or for another replica's conversion. Default: 3600.", "SECONDS")
    ] = 3600
    ready_file: Annotated[
        PathLike | None,
        Help("Create FILE once the server has passed, for a readiness check, and delete it at the end.", "FILE"),
    ] = None
    announce: Callable[[ServeReport], None] | None = field(default=None, repr=False)
    """It has no flag. It gets the report before the engine starts, and again once the probe has passed it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_number("--wait", self.wait, 0, math.inf, "a number of seconds, 0 or more")
        self.wait = min(self.wait, LONGEST_WAIT)
        _require_trial_timeout(self.trial_timeout)
        if self.probe is False:
            self.refuse(["expected", "ready_file"], "needs the probe, which --no-probe leaves out")
        if self.probe is False and self.forward is False and not (self.recalibrate or self.restore):
            self.refuse(["device", "prompts"], "needs the probe, which --no-probe leaves out")


@dataclass
class TrialOptions(DeploymentOptions):
    """The arguments of `trial`."""

    ckpt: Annotated[PathLike, Help(_PLACE, "CKPT")]
    _: KW_ONLY
    layers: Annotated[
        int | None, Help("Test the first N layers. Default: the fewest with every kind of module.", "N")
    ] = None
    search: Annotated[bool, Help("If a kernel is wrong, find a backend or a conversion that is right.")] = False
    reproducer: Annotated[
        PathLike | None, Help("Write a bug report for the engine, on random weights, into a new folder.", "DIR")
    ] = None
    trial_timeout: TrialTimeout = 900
    report: Page = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers is not None and (type(self.layers) is not int or self.layers < 1):
            raise usage_error("--layers", "--layers must be a whole number, at least 1.")
        _require_trial_timeout(self.trial_timeout)
        if self.reproducer is not None:
            refuse_url(self.reproducer, "--reproducer")


@dataclass
class ProbeOptions(TokenOptions):
    """The arguments of `probe`."""

    url: Annotated[str | None, Help("The server, such as http://localhost:8000.", "[URL]")] = None
    ckpt: Annotated[PathLike | None, Help("The checkpoint that it serves: a folder or a Hub id.", "[CKPT]")] = None
    _: KW_ONLY
    save: Annotated[PathLike | None, Help("Save the right answers for CKPT, with no server.", "FILE")] = None
    expected: Annotated[
        PathLike | None, Help("Take the right answers from --save's file, in place of CKPT.", "FILE")
    ] = None
    wait: Annotated[float, Help("How long to wait for a server that is still starting. Default: 0.", "SECONDS")] = 0
    timeout: Annotated[float, Help("How long to wait for each reply. Default: 120.", "SECONDS")] = 120
    model: Annotated[str | None, Help("Which model, if the server has several.", "NAME")] = None
    gpu: Annotated[str | None, Help("The server's GPU. Default: the one present, for a local server.", "NAME")] = None
    moe_backend: MoeBackend = None
    kv_cache_dtype: Annotated[str | None, Help("The engine's --kv-cache-dtype, if any.", "TYPE", ("auto", "fp8"))] = (
        None
    )
    report: Page = None
    workers: Workers = None
    api_key: str | None = field(default=None, repr=False)
    """It has no flag, as other users of the machine can see those."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ckpt is None and self.expected is None and self.url is not None and "://" not in os.fspath(self.url):
            self.url, self.ckpt = None, self.url  # CKPT may be the only argument.
        forms = (
            "Run: ckptfix probe URL CKPT, or ckptfix probe CKPT --save FILE and then ckptfix probe URL --expected FILE"
        )
        if self.expected is not None:
            if self.ckpt is not None or self.save is not None:
                raise usage_error(
                    "--expected", "--expected stands in for CKPT, and goes with neither it nor --save.", forms
                )
            reason = "is for computing the expected values, which --expected already has"
            self.refuse(["prompts", "device", "source_gate_up"], reason)
        elif self.ckpt is None:
            raise usage_error("CKPT", "The probe needs CKPT or --expected to know what is right.", forms)
        if self.url is None and self.save is None:
            raise usage_error("URL", "The probe needs a URL such as http://localhost:8000, or --save.", forms)
        _require_number("--wait", self.wait, 0, LONGEST_WAIT, f"from 0 to {LONGEST_WAIT} seconds")
        _require_number("--timeout", self.timeout, 0.01, LONGEST_WAIT, f"from 0.01 to {LONGEST_WAIT} seconds")
        self.kv_cache_dtype = str(self.kv_cache_dtype or "auto").lower()
        _require_choice("--kv-cache-dtype", self.kv_cache_dtype, ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3"))
