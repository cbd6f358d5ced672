"""Work out the architecture of a checkpoint whose family no file describes."""

from collections.abc import Mapping
from dataclasses import replace

from ckptfix.codes import Severity
from ckptfix.findings import Refusal, finding
from ckptfix.formats.floats import DENSE_WEIGHTS
from ckptfix.mappers.names import Contents
from ckptfix.mappers.outlining import beside, implied_outline, outline_of, stored_codes
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.mappers.renaming import rename_tensors
from ckptfix.mappers.side_scales import is_kv_scale
from ckptfix.mappers.stacks import Unstacked, unstack
from ckptfix.models.architecture import Architecture
from ckptfix.models.blueprint import Blueprint, ConfigRejected, NoModules
from ckptfix.models.inferred import Inference, Outline
from ckptfix.models.patterns import Pattern
from ckptfix.models.spelling import Spelling
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG


def _find_blueprint(contents: Contents) -> Blueprint:
    try:
        from ckptfix.models.modules.blueprints import blueprint_of
    except Exception as error:  # Its optional companions break transformers in many ways. The files can still be read.
        raise NoModules(f"transformers cannot be imported ({type(error).__name__}: {str(error)[:200]})") from error
    return blueprint_of(contents.config, contents.wrapper)


def _under_the_models_names(
    contents: Contents, tensors: dict[str, Array], blueprint: Blueprint | None
) -> tuple[Unstacked, Spelling]:
    renamed, spelling = rename_tensors(tensors, blueprint, contents.wrapper is not None)
    unstacked = unstack(renamed, blueprint)
    return unstacked, replace(spelling, stacks=tuple(unstacked.stacks))


def _require_stock_layout(contents: Contents, implied: Outline, tensors: Mapping[str, Array]) -> None:
    """Tensors that have no place are mostly a fault. In two cases they show that transformers' model is not this one.

    `tensors` are those in the language model.
    """
    unplaced = [
        array.origin
        for name, array in tensors.items()
        if not (name in implied.tensors or name.rpartition(".")[0] in implied.matrices or is_kv_scale(name))
    ]
    if contents.config.get("auto_map") and (own := [name for name in unplaced if ".experts." not in name]):
        raise NoModules(f"{own[0][:100]} needs the checkpoint's own code, which ckptfix never runs")
    for name, shape in implied.tensors.items():
        is_as_implied = name in tensors and tensors[name].dtype in DENSE_WEIGHTS
        if unplaced and len(shape) > 1 and not is_as_implied:
            raise NoModules(f"transformers keeps {name} in a form whose quantized or parted layout is not read")


def _by_blueprint(contents: Contents, reader: Reader, dialect: Dialect) -> tuple[Inference, Spelling]:
    """Raises NoModules, and then leaves the reader as it was."""
    blueprint = _find_blueprint(contents)
    unstacked, spelling = _under_the_models_names(contents, reader.unclaimed, blueprint)
    outline = implied_outline(blueprint, unstacked.tensors)
    unimplied = beside(outline, blueprint, unstacked.tensors)
    own = {name: array for name, array in unstacked.tensors.items() if name not in unimplied}
    _require_stock_layout(contents, outline, own)
    reader.unclaimed = unstacked.tensors
    reader.findings += unstacked.findings
    others = outline_of(unimplied, reader, dialect)
    whole = Outline(
        outline.matrices | others.matrices, outline.biased | others.biased, outline.tensors | others.tensors
    )
    return Inference(contents.config, whole, blueprint), spelling


def _by_headers(contents: Contents, reader: Reader, dialect: Dialect) -> tuple[Inference, Spelling]:
    unstacked, spelling = _under_the_models_names(contents, reader.unclaimed, None)
    reader.unclaimed = unstacked.tensors
    outline = outline_of(reader.unclaimed, reader, dialect)
    if not outline.matrices:
        detail = "The model is of no known family, and its tensors include no weight matrix to infer it from."
        raise Refusal(finding("architecture-unknown", (CONFIG, "model_type"), detail))
    return Inference(contents.config, outline), spelling


def infer_architecture(contents: Contents, reader: Reader, dialect: Dialect) -> Architecture:
    """Return the architecture, and leave the reader's tensors under its names."""
    why_no_modules = None
    try:
        inference, spelling = _by_blueprint(contents, reader, dialect)
    except NoModules as reason:
        why_no_modules = str(reason)
        if isinstance(reason, ConfigRejected):
            severity: Severity = "error" if reason.is_certain else "warning"
            reader.findings.append(finding("config-invalid", CONFIG, f"{reason}.", severity=severity))
        inference, spelling = _by_headers(contents, reader, dialect)
    for item in Pattern(inference, stored_codes(reader.unclaimed)).findings():
        reader.findings.append(replace(item, where=tuple(map(spelling.stored_name, item.where))))
    config = contents.config
    key, stored = inference.mtp_count()
    if key and stored < config[key]:
        detail = f"{key} is {config[key]}, and the tensors hold {stored}. Only speculative decoding needs them."
        reader.findings.append(finding("mtp-count-mismatch", (CONFIG, key), detail, severity="warning"))
        config = {**config, key: stored}
    model_type = contents.wrapper.config.get("model_type") if contents.wrapper else None
    architecture = inference.family(model_type).architecture(config)
    return replace(architecture, spelling=spelling, why_no_modules=why_no_modules)
