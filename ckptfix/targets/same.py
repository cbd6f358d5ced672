"""--to same: the source's own layout and formats, repaired. Whatever needed no repair is copied as it is."""

from dataclasses import replace

from ckptfix.findings import errors
from ckptfix.formats.schemes import Fp8
from ckptfix.mappers.reading import read_model
from ckptfix.mappers.rewriting import rewritten_tensors
from ckptfix.mappers.stacks import CannotRewrite
from ckptfix.mappers.writing import checkpoint_of
from ckptfix.models.architecture import text_config_of
from ckptfix.models.model import Model
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, QUANTIZATION_FILES, Checkpoint
from ckptfix.storage.documents import Document, section
from ckptfix.storage.plan import headers_of
from ckptfix.targets.conversion import Conversion, Formats, Target, Unsuitable, quantized_matrices
from ckptfix.targets.side_scales import repair_side_scales
from ckptfix.validators.labels import check_labels
from ckptfix.validators.side_scales import check_act_order

_LABEL_FAULTS = {"label-mismatch", "label-conflict", "exclude-list-wrong", "zero-point-convention"}
_LABEL_FAULTS |= {"actorder-without-groups", "mtp-from-reference"}


def _suits(formats: Formats, model: Model) -> bool:
    """For the formats that no other target keeps in their own layout."""
    if model.dialect == "compressed-tensors":
        return any(m.format.name in ("fp8", "mxfp8") or m.activations == "int8" for m in quantized_matrices(model))
    if model.dialect == "modelopt":
        matrices = model.matrices.values()
        return any(matrix.slices or (matrix.format == Fp8() and not matrix.input_scale) for matrix in matrices)
    return model.dialect in ("fp8", "awq")


def _own_labels(conversion: Conversion) -> dict[str, Document]:
    documents = conversion.source.checkpoint.documents
    labels = {file: documents[file] for file in QUANTIZATION_FILES if file in documents}
    configs = (documents[CONFIG], text_config_of(documents[CONFIG]))
    own = next(filter(None, (section(config, "quantization_config") for config in configs)), None)
    return {CONFIG: own, **labels} if own else labels


def _labelled(conversion: Conversion, tensors: dict[str, Array], labels: dict[str, Document]) -> Checkpoint:
    dtype = "bfloat16" if any(step.name == "dtype-float16" for step in conversion.steps) else None
    checkpoint = checkpoint_of(conversion.model, tensors, labels.get(CONFIG), dtype)
    checkpoint.documents |= {file: document for file, document in labels.items() if file != CONFIG}
    return checkpoint


def _has_true_labels(checkpoint: Checkpoint, model: Model) -> bool:
    reading = read_model(headers_of(checkpoint))
    read = reading.model
    reads_every_scale = all(read.matrices[name].input_scale for name, own in model.matrices.items() if own.input_scale)
    return reads_every_scale and read.kv_cache == model.kv_cache and not errors(check_labels(reading))


def _recipe(conversion: Conversion) -> Checkpoint:
    """Plan the output. Its labels are the source's, unless those are wrong or a repair has outdated them."""
    source, options = conversion.source, conversion.options
    if source.dialect.relabel is None or source.model.record.get("original") or source.model.orders:
        raise Unsuitable(f"this {source.dialect.name} checkpoint is in a layout that has a target of its own")
    if options.pad_hidden or options.pad_intermediate:
        raise Unsuitable("it keeps the sizes, and so cannot pad")
    repair_side_scales(conversion)
    model = conversion.model
    try:
        tensors = rewritten_tensors(source, model, has_own_order=options.source_gate_up is None)
        checkpoint = _labelled(conversion, tensors, _own_labels(conversion))
    except CannotRewrite as reason:
        raise Unsuitable(str(reason)) from None
    faults = {step.name for step in conversion.steps}
    gains_fp8_cache = model.kv_cache and not source.model.kv_cache
    if faults & _LABEL_FAULTS or gains_fp8_cache or not _has_true_labels(checkpoint, model):
        if any(matrix.slices for matrix in model.matrices.values()):
            raise Unsuitable("ckptfix writes no labels for an in_proj in slices")
        labels = source.dialect.relabel(model, faults) if quantized_matrices(model) else {}
        checkpoint = _labelled(conversion, tensors, labels)
        if not _has_true_labels(checkpoint, model):
            raise Unsuitable(f"no {source.dialect.name} config describes these tensors")
        conversion.record("labels", "Wrote the quantization config anew, from the tensors")
    return replace(checkpoint, findings=list(check_act_order(model)))


TARGET = Target(
    name="same", recipe=_recipe, suits=_suits, rank=0, keeps_codes=False, keeps_input_factors=True, needs_profile=False
)
