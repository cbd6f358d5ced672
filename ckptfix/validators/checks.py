"""The checks that need no reference and no engine, which `verify` reports and `convert` acts on."""

from collections.abc import Container
from dataclasses import dataclass

from ckptfix.codes import CODES
from ckptfix.context import Context, Team
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding, errors, finding
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.transforms.padding import unpadded
from ckptfix.transforms.repairs import for_marlin
from ckptfix.validators import side_scales
from ckptfix.validators.experts import check_copies, check_unquantized
from ckptfix.validators.holes import check_holes
from ckptfix.validators.labels import check_labels
from ckptfix.validators.linears import check_tied_head, loadable_only_dense
from ckptfix.validators.side_files import check_stop_tokens
from ckptfix.validators.tokenizer import check_encodings, check_stop_token_range
from ckptfix.validators.values import Faults, check_padding, scan_values

# In quadrature, this adds a twentieth to NVFP4's own error. docs/limits.md has the measurements.
_HARMLESS_FLUSH = 0.03


@dataclass(frozen=True)
class FileChecks:
    """The findings that need no reference and no engine, by what can repair them."""

    structure: list[Finding]
    """From the headers and configs."""
    values: Faults
    """In the weights and their own scales."""
    side_scales: list[Finding]
    """In input scales, KV scales and shared global scales, which only some targets keep."""

    @property
    def findings(self) -> list[Finding]:
        return [*self.structure, *(item for items in self.values.values() for item in items), *self.side_scales]

    @property
    def damage(self) -> list[Finding]:
        """The errors with which the model, even as ckptfix reads it, is not the one that was meant."""
        found = errors(self.findings)
        return [item for item in found if CODES[item.code].repair != "automatic" or item.code == "scale-inverted"]


def check_files(reading: Reading, context: Context, known_finite: Container[str] = (), scan: bool = True) -> FileChecks:
    """Run those checks. Tensors in `known_finite` are not scanned for NaN, and without `scan` only scalars are read."""
    model = reading.model
    source = reading.checkpoint.source
    structure = [*reading.findings, *check_labels(reading)]
    structure += check_stop_tokens(reading.checkpoint.documents, model.architecture.family)
    structure += side_scales.check_act_order(model)
    structure += side_scales.check_input_factors(model)
    structure += check_unquantized(model)
    structure += [item for _, item in loadable_only_dense(model)]
    structure += check_tied_head(model)
    structure += check_stop_token_range(reading)
    if source and source.path(CONFIG):
        structure += check_encodings(source)
    scales = [item for _, item in side_scales.check_input_scales(model)]
    scales += side_scales.check_kv_cache(model)
    if model.has_data:
        scales += [item for _, item in side_scales.unshared_global_scales(model)]
    original = unpadded(model)
    if not (model.has_data and scan):
        return FileChecks(structure, {}, scales)
    for expert_group in model.architecture.expert_groups:
        structure += check_copies(model, expert_group, known_finite)
    structure += check_holes(reading, context.team, known_finite)
    if original is not model:
        structure += check_padding(model, original)
    return FileChecks(structure, scan_values(model, context.team, context.progress, known_finite=known_finite), scales)


def check_input_scales_for_kernels(model: Model, fleet: Fleet) -> list[Finding]:
    """Report the faults in input scales that only a kernel which reads them would meet."""
    if not model.has_data:
        return []
    return fleet.findings_of(lambda gpu: side_scales.check_calibration(model, gpu.verdict.quantizes_expert_inputs))


def check_scales_for_marlin(model: Model, fleet: Fleet, team: Team) -> list[Finding]:
    """Report the weights that Marlin would lose as it loads them, on the GPUs where it runs the experts."""
    if model.dialect == "marlin" or not any(gpu.verdict.kernel == "marlin" for gpu in fleet.cards):
        return []
    _, flushed = for_marlin(model, team)
    if not flushed.blocks:
        return []
    detail = f"{flushed.describe()}. That adds an error of up to {flushed.error:.2%} of an expert's usual weights."
    if flushed.error > _HARMLESS_FLUSH:
        item = finding("scale-flushed", flushed.blocks, detail)
    else:
        item = finding("scale-flushed", flushed.blocks, detail, severity="info", fix="Nothing to do.")
    return fleet.findings_of(lambda gpu: [item] if gpu.verdict.kernel == "marlin" else [])
