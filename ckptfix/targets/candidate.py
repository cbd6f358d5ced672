"""Plan one target, read the plan back as any checkpoint would be, and judge it as the engine would."""

from dataclasses import dataclass, replace
from functools import cached_property

from ckptfix.engines.fleet import Fleet
from ckptfix.engines.prediction import Verdict
from ckptfix.findings import Finding, errors, finding
from ckptfix.formats.schemes import Dense
from ckptfix.mappers.reading import Reading, read_model
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import cast
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.storage.plan import headers_of
from ckptfix.targets import TARGETS, recalibration, restoration, shaping
from ckptfix.targets.conversion import Conversion, Formats, Unsuitable
from ckptfix.transforms.repairs import with_settings
from ckptfix.validators.checks import check_scales_for_marlin
from ckptfix.validators.labels import check_labels
from ckptfix.validators.side_scales import check_calibration

_FEWEST_BITS = 4.25


@dataclass(frozen=True)
class Candidate:
    """One target's planned output, and the engine's verdict on it."""

    conversion: Conversion
    checkpoint: Checkpoint
    reading: Reading
    """The plan, read back as any checkpoint would be."""
    fleet: Fleet
    """Under the flags that avoid the engine's faults."""
    scale_faults: list[Finding]
    """The errors in its input scales that the deployment's kernel would meet."""

    @property
    def stored(self) -> Model:
        return self.reading.model

    @property
    def verdict(self) -> Verdict:
        return self.fleet.verdict

    @cached_property
    def lost_at_load(self) -> list[Finding]:
        """Of weights that the kernel would drop. It takes a scan of the scales, which a dry run does without."""
        if self.conversion.options.dry_run:
            return []
        model = replace(self.conversion.model, dialect=self.stored.dialect)
        return check_scales_for_marlin(model, self.fleet, self.conversion.context.team)

    @property
    def faults(self) -> list[Finding]:
        """All the errors that it would have on the deployment."""
        return [*errors(self.verdict.findings), *self.scale_faults, *errors(self.lost_at_load)]

    @property
    def requantizes(self) -> bool:
        return any(step.name == "requantize" for step in self.conversion.steps)

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.checkpoint.tensors.values())

    @property
    def no_target_fits(self) -> bool:
        """Whether these weights would overflow a GPU even as MXFP4. That saves planning every target."""
        if not any(item.code == "weights-do-not-fit" for item in self.conversion.not_ignored(self.faults)):
            return False
        least = self.conversion.source.model.weight_count * _FEWEST_BITS / 8 / self.size
        memories = filter(None, (gpu.verdict.memory for gpu in self.fleet.cards))
        return any(memory.gpu_bytes and memory.weight_bytes * least > memory.gpu_bytes for memory in memories)


def _fold_input_factors(conversion: Conversion) -> None:
    """No engine applies a pre_quant_scale, so it goes into the weights of every module that has one."""
    model = conversion.model
    smoothed = {name for name, matrix in model.matrices.items() if matrix.input_factors}
    if not smoothed:
        return
    modules = [*model.modules().values(), *model.architecture.fused_sets()]
    names = [name for module in modules if smoothed.intersection(module) for name in module]
    shaping.dequantize(conversion, dict.fromkeys(names), report=conversion.target != "bf16")


def _join_slices(conversion: Conversion) -> None:
    """Only the source's own layout has a place for an in_proj in slices."""
    sliced = {name: matrix for name, matrix in conversion.model.matrices.items() if matrix.slices}
    joined = {
        name: Matrix(Dense(), cast(matrix.codes, "BF16"), bias=matrix.bias, earlier_formats=matrix.earlier_formats)
        for name, matrix in sliced.items()
    }
    description = "Joined the slices of Mamba's in_proj, as bf16"
    if conversion.apply(conversion.model.with_matrices(joined), "dequantize", description, "rounding"):
        conversion.notes.append(finding("modules-dequantized", list(sliced)))


def _note_dtype(conversion: Conversion, stored: Model) -> None:
    before, after = (model.config.get("dtype", model.config.get("torch_dtype")) for model in (conversion.model, stored))
    if before not in (None, after) and not any(step.name == "dtype-float16" for step in conversion.steps):
        conversion.record("dtype", f"Labelled the model {after}, where the source says {str(before)[:20]}")


def _run_recipe(conversion: Conversion) -> Checkpoint:
    target = TARGETS[conversion.target]
    order = conversion.options.gate_up
    family = conversion.family
    if target.needs_profile and not conversion.engine.supports(family):
        if not target.is_layout_of(conversion.model):
            raise Unsuitable(f"ckptfix does not know how the engine loads {family.title}")
        target = TARGETS["same"]
    if family.is_gated and order and order not in target.gate_up:
        raise Unsuitable(f"its gate and up are always {target.gate_up[0]}; only nvfp4 follows --gate-up {order}")
    if not target.keeps_input_factors:
        _fold_input_factors(conversion)
        _join_slices(conversion)
    if target.keeps_codes:
        shaping.give_each_layer_one_format(conversion)
    return target.recipe(conversion)


def plan(base: Conversion, target: str) -> Candidate:
    """Plan and judge one target, fixing the settings and linear layers that the engine refuses. Raises Unsuitable."""
    candidate = _plan_as_it_is(base.branch(target))
    settings = candidate.verdict.config_repairs
    unfit = () if target == "same" else candidate.verdict.unfit_matrices
    if not (settings or unfit):
        return candidate
    conversion = base.branch(target)
    description = f"Wrote {', '.join(settings)} as the engine reads {'it' if len(settings) == 1 else 'them'}"
    conversion.apply(with_settings(conversion.model, settings), "settings", description)
    shaping.dequantize(conversion, dict.fromkeys(unfit))
    return _plan_as_it_is(conversion)


def _plan_as_it_is(conversion: Conversion) -> Candidate:
    checkpoint = _run_recipe(conversion)
    if conversion.options.restore:
        restoration.require_mix_kept(conversion)
    if conversion.options.recalibrate:
        recalibration.require_scales_kept(conversion)
    conversion.notes += checkpoint.findings
    reading = read_model(headers_of(checkpoint))
    if own_faults := conversion.blocking([*reading.findings, *check_labels(reading)]):
        raise RuntimeError(f"the planned {conversion.target} output is unsound: {own_faults[0]}")
    _note_dtype(conversion, reading.model)
    fleet = Fleet.judge(reading.model, conversion.deployment, conversion.options.ignore).corrected()
    scale_faults = []
    if conversion.model.has_data:
        scale_faults = errors(check_calibration(conversion.model, fleet.verdict.quantizes_expert_inputs))
    return Candidate(conversion, checkpoint, reading, fleet, scale_faults)


def _source_formats(model: Model) -> Formats:
    experts = {type(matrix.format) for matrix in model.served_experts() if not matrix.is_dense}
    if experts or model.architecture.family.stacks_experts:
        return experts or {Dense}
    return {type(matrix.format) for matrix in model.matrices.values() if not matrix.is_dense}


def preferences(base: Conversion) -> tuple[str, ...]:
    """Return the targets that `auto` tries, the best first."""
    if not base.engine.supports(base.family):
        return "same", "bf16"
    formats = _source_formats(base.model)
    served = (TARGETS[name] for name in base.requirements.targets or TARGETS)
    suitable = [target for target in served if target.suits(formats, base.model)]
    return tuple(target.name for target in sorted(suitable, key=lambda target: target.rank))


def serving(base: Conversion, targets: tuple[str, ...]) -> list[Candidate]:
    """Plan the targets that work, less those that give the same output as an earlier one."""
    candidates: dict[tuple[str, int], Candidate] = {}
    for target in targets:
        try:
            candidate = plan(base, target)
        except Unsuitable:
            continue
        is_for_the_engine = candidate.conversion.deployment.has_engine == base.deployment.has_engine
        if is_for_the_engine and not candidate.faults:
            candidates.setdefault((candidate.stored.dialect, candidate.size), candidate)
    return list(candidates.values())
