"""Rearrange one of llm-compressor's outputs with the code that compressed-tensors has for it from 0.21."""

from compressed_tensors.entrypoints.convert import MoEExpertPacker, convert_checkpoint
from compressed_tensors.utils.consolidate import consolidate_module_names

from tests.support import editing_json, tensors_of, writable_copy


def stacked(source, folder, **options):
    """With one tensor for each part of a projection of all the experts."""
    convert_checkpoint(source, folder, converter=MoEExpertPacker.from_pretrained(source, **options))
    return folder


def listed(source, folder, as_patterns=False, prefix="backbone."):
    """With each quantized module among the targets: by its name, or in a pattern that lists the indices."""
    writable_copy(source, folder)
    scales = (name for name in tensors_of(source) if name.endswith(".weight_scale"))
    names = [name.removesuffix(".weight_scale").replace("backbone.", prefix) for name in scales]
    with editing_json(folder / "config.json") as config:
        (group,) = config["quantization_config"]["config_groups"].values()
        group["targets"] = consolidate_module_names(names) if as_patterns else names
    return folder
