"""The shape of one piece of knowledge about an engine, and of the case that it is asked about."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import groupby
from typing import ClassVar

from ckptfix.codes import CODES
from ckptfix.codes.entry import Severity
from ckptfix.engines.deployment import Deployment, Workaround, spell_release
from ckptfix.engines.evidence import LoadOutcome, read
from ckptfix.engines.gpus import generation_of
from ckptfix.engines.modules import ModuleClass, ModuleTraits
from ckptfix.engines.requirements import TRTLLM_WIDTH
from ckptfix.engines.settings import EngineSettings, Loader
from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import Dense, Fp8, Integer
from ckptfix.models.architecture import ROW_PARALLEL_ROLES, Family
from ckptfix.models.model import PLUGIN_DIALECTS, Matrix, Model
from ckptfix.remedies import Remedy, as_remedy
from ckptfix.storage.documents import Document

PADDABLE = {"experts": "intermediate", "shared experts": "shared", "mlp": "mlp"}
"""The kinds of module that have an intermediate size, and its axis."""
EVERY_RELEASE = range(100_000)


def since(release: int) -> range:
    """Return this release and all later ones."""
    return EVERY_RELEASE[release:]


def before(release: int) -> range:
    """Return all the releases before this one."""
    return EVERY_RELEASE[:release]


@dataclass(frozen=True)
class Case:
    """One class of modules, in one model, on one deployment."""

    settings: EngineSettings
    module_class: ModuleClass
    outcomes: Mapping[str, LoadOutcome | None] = field(default_factory=dict)
    """For each of the modules' layouts, their own first: what the engine did with it, if it was ever asked."""
    kernel: str | None = None
    """The MoE kernel, for routed experts that have one."""
    was_tried: bool = False
    """Whether a GPU has borne those outcomes out."""
    loads_from: int | None = None
    """Where this release does not load the modules: the first later one that does."""

    @cached_property
    def outcome(self) -> LoadOutcome:
        """That of the first layout that the engine does not load, or else that of the first."""
        known = [outcome for outcome in self.outcomes.values() if outcome]
        return next((outcome for outcome in known if not outcome.loads), known[0] if known else LoadOutcome())

    @property
    def refused_layout(self) -> str:
        return next((layout for layout, outcome in self.outcomes.items() if outcome is self.outcome), "")

    @property
    def release(self) -> int:
        return self.settings.release

    @property
    def loader(self) -> Loader:
        return self.settings.loader

    @property
    def ranks(self) -> int:
        """How many ranks share each of this module's matrices."""
        return self.settings.ranks.get(self.traits.kind, self.deployment.tp)

    @cached_property
    def by_plugin(self) -> bool:
        return self.quantized and self.dialect in PLUGIN_DIALECTS

    @property
    def rounds_inputs(self) -> bool:
        """Whether the experts' kernel reads their input scales."""
        is_scaled = self.traits.has_input_scale and self.traits.activations in self.deployment.input_formats
        is_weight_only = self.kernel in ("marlin", "humming") or self.outcome.lacks_backend
        return (is_scaled or (self.kernel == "emulation" and self.traits.has_input_scale)) and not is_weight_only

    @property
    def generation(self) -> int:
        return generation_of(self.deployment.sm)

    @property
    def matrices(self) -> list[Matrix]:
        """Those of the first module; for experts, of its first expert."""
        return next(iter(self.module_class.modules.values()))

    @cached_property
    def model(self) -> Model:
        return self.settings.model

    @cached_property
    def deployment(self) -> Deployment:
        return self.settings.deployment

    @cached_property
    def traits(self) -> ModuleTraits:
        return self.module_class.traits

    @property
    def family(self) -> Family:
        return self.model.architecture.family

    @cached_property
    def dialect(self) -> str:
        return self.model.dialect

    @property
    def method(self) -> str:
        return str(self.model.quantization_config.get("quant_method"))

    @cached_property
    def algorithm(self) -> str:
        return self.module_class.algorithm

    @cached_property
    def experts(self) -> bool:
        return self.traits.kind == "experts"

    @cached_property
    def is_attention(self) -> bool:
        return self.traits.role == "qkv_proj"

    @cached_property
    def is_whole_model(self) -> bool:
        """True for one class in each model, which stands for the whole of it."""
        return self.traits.kind == "lm_head"

    @cached_property
    def format(self) -> str:
        return "dense" if isinstance(self.traits.format, Dense) else self.traits.format.name

    @cached_property
    def quantized(self) -> bool:
        return self.format != "dense"

    @cached_property
    def integer(self) -> bool:
        """Whether the weights are integers and the inputs are not quantized."""
        return isinstance(self.traits.format, Integer) and self.traits.activations is None

    @property
    def fp8_scaling(self) -> str | None:
        """What the scales of FP8 weights cover: a `tensor`, a `channel` or a `block`."""
        return self.traits.format.scaling if isinstance(self.traits.format, Fp8) else None

    @property
    def asymmetric(self) -> bool:
        return isinstance(self.traits.format, Integer) and not self.traits.format.symmetric

    @property
    def group(self) -> int:
        """The inputs that share a scale; 1 where no split can cut a group."""
        return 1 if self.traits.per_channel else self.traits.format.group_size or 1

    @property
    def splits_inputs(self) -> bool:
        return self.traits.role in ROW_PARALLEL_ROLES

    @property
    def split_size(self) -> int:
        """The length of the axis that the ranks share."""
        return self.traits.columns if self.splits_inputs else self.traits.rows

    def number(self, key: str, default: int | None = None) -> int:
        """Return a setting of the config, as it is in these modules' layer."""
        return self.module_class.layer_view(self.model.architecture).number(key, default)

    @property
    def local_outputs(self) -> list[int]:
        """One rank's rows of each of the matrices that the engine takes this linear layer to be made of."""
        rows = self.traits.rows
        if self.traits.role == "qkv_proj":
            heads = self.number("num_attention_heads")
            keys = max(1, self.number("num_key_value_heads", heads) // self.ranks) * (rows // heads)
            return [rows // self.ranks, keys, keys]
        if self.traits.role == "in_proj":
            heads = self.number("mamba_num_heads")
            inner = heads * self.number("mamba_head_dim")
            state = (rows - heads - 2 * inner) // 2
            return [part // self.ranks for part in (inner, inner, state, state, heads)]
        return [rows if self.splits_inputs else rows // self.ranks]

    @property
    def local_shape(self) -> tuple[int, int]:
        """One rank's [out, in]; for experts, its intermediate size and their width."""
        rows, columns = self.traits.rows, self.traits.columns
        if self.traits.role == "qkv_proj":
            return sum(self.local_outputs), columns
        return (rows, columns // self.ranks) if self.splits_inputs else (rows // self.ranks, columns)

    @property
    def is_padded_by_trtllm(self) -> bool:
        return self.kernel == "flashinfer_trtllm" and self.traits.columns % TRTLLM_WIDTH != 0

    def share_is_multiple_of(self, multiple: int) -> bool:
        """Whether each rank's part of the split axis is a whole multiple of this."""
        return self.split_size % (self.ranks * multiple) == 0


@dataclass(frozen=True, kw_only=True)
class RuleDescription:
    """One piece of knowledge about an engine, as `explain` and the manual show it."""

    name: str
    code: str
    severity: Severity
    summary: str
    fix: str
    releases: str
    evidence: str


def describe_releases(releases: Container[int], known: Iterable[int]) -> str:
    """Spell some of the known releases as ranges, such as `0.20 to 0.25, 0.28`."""
    runs = [list(map(spell_release, run)) for is_in, run in groupby(known, releases.__contains__) if is_in]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else run[0] for run in runs)


@dataclass(frozen=True, eq=False)
class Rule:
    """A condition under which the engine fails or serves wrong numbers."""

    name: str
    """The id that findings carry."""
    code: str
    when: Callable[[Case], bool]
    says: str
    """What holds for any checkpoint. `{engine}` stands for the engine."""
    releases: Container[int] = EVERY_RELEASE
    _: KW_ONLY
    here: str = ""
    """What a finding adds about the case, which is `{c}`."""
    reported: Container[int] = ()
    """The releases for which a report in the engine's tracker is the evidence. For the rest it is their source."""
    where: Callable[[Case], Sequence[str]] = lambda case: case.module_class.keys("codes")
    severity: Severity | None = None
    fix: Remedy | str | None = None
    workaround: Workaround | Callable[[Case], Workaround | None] | None = None
    config_repair: Callable[[Case], Document] = lambda case: {}
    """The settings that `convert` should write in the config, which mean the same and avoid it."""
    avoided_in_bf16: bool | Callable[[Case], bool] = False
    """Whether `convert` should dequantize the linear layers that meet it."""

    found_by: ClassVar[str] = "read in the source"

    @property
    def measured(self) -> list[int]:
        """The releases on which this was seen on a GPU."""
        return list(read("faults").get(self.name, ()))

    @property
    def is_error(self) -> bool:
        return (self.severity or CODES[self.code].severity) == "error"

    def workaround_for(self, case: Case) -> Workaround | None:
        """Return the change to the command that should avoid it."""
        return self.workaround(case) if callable(self.workaround) else self.workaround

    def dequantizes(self, case: Case) -> bool:
        """Whether `convert` should write these modules as bf16."""
        return self.avoided_in_bf16(case) if callable(self.avoided_in_bf16) else self.avoided_in_bf16

    def _remedy(self, workaround: Workaround | None, case: Case | None = None) -> Remedy:
        if workaround is None:
            return as_remedy(self.fix or CODES[self.code].remedy)
        return as_remedy(self.fix or "").after(f"Serve {workaround.describe()}.")

    def _evidence(self, case: Case) -> str:
        if case.deployment.release in self.measured:
            return "measured"
        return "reported" if case.release in self.reported else "source"

    def report(self, case: Case, workaround: Workaround | None) -> Finding:
        """Make the finding for a case that the rule applies to."""
        engine = f"{case.deployment.engine_title} {spell_release(case.release)}"
        return finding(
            self.code,
            self.where(case),
            f"{self.says} {self.here}".format(c=case, engine=engine).strip(),
            severity=self.severity,
            fix=self._remedy(workaround, case),
            evidence=self._evidence(case),
            rule=self.name,
        )

    def describe(self, engine: str, known: Sequence[int]) -> RuleDescription:
        """Put the rule in words that hold for any checkpoint."""
        releases = describe_releases(self.releases, known) or f"before {spell_release(known[0])}"
        reported = describe_releases(self.reported, known)
        evidence = "reported by others" if reported == releases else self.found_by
        if measured := describe_releases(self.measured, known):
            evidence += f"; measured on {measured}"
        elif reported not in ("", releases):
            evidence += f"; reported for {reported}"
        return RuleDescription(
            name=self.name,
            code=self.code,
            severity=self.severity or CODES[self.code].severity,
            summary=self.says.format(engine=engine),
            fix=self._remedy(None if callable(self.workaround) else self.workaround).text(),
            releases=f"{engine} {releases}",
            evidence=evidence,
        )


def config_key(*keys: str) -> Callable[[Case], Sequence[str]]:
    """Place a finding at these config keys or flags."""
    return lambda case: keys


def stored(*pieces: str) -> Callable[[Case], Sequence[str]]:
    """Place a finding at the tensors that hold these pieces of each matrix, such as `scales`."""
    return lambda case: case.module_class.keys(*pieces)


def size_key(case: Case) -> Sequence[str]:
    """Place a finding at the config key of the modules' intermediate size, and at their tensors."""
    keys = {str(axis): key for axis, key in case.family.size_keys.items()}
    key = keys.get(PADDABLE.get(case.traits.kind, ""))
    return [*filter(None, [key]), *case.module_class.keys("codes")]


AT_METHOD = config_key("quant_method")
