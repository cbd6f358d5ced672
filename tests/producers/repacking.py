"""Rearrange one of llm-compressor's outputs with the code that compressed-tensors has for it from 0.21.

That is imported late, since an engine may bring an older release.
"""

from tests.support import editing_json, tensors_of, writable_copy


def stacked(source, folder, **options):
    """With one tensor for each part of a projection of all the experts."""
    from compressed_tensors.entrypoints.convert import MoEExpertPacker, convert_checkpoint

    convert_checkpoint(source, folder, converter=MoEExpertPacker.from_pretrained(source, **options))
    return folder


def as_one_pattern(names):
    from compressed_tensors.utils.consolidate import consolidate_module_names

    return consolidate_module_names(names)


def listed(source, folder, as_patterns=False, prefix="backbone."):
    """With each quantized module among the targets: by its name, or in a pattern that lists the indices."""
    writable_copy(source, folder)
    scales = (name for name in tensors_of(source) if name.endswith(".weight_scale"))
    names = [name.removesuffix(".weight_scale").replace("backbone.", prefix) for name in scales]
    with editing_json(folder / "config.json") as config:
        (group,) = config["quantization_config"]["config_groups"].values()
        group["targets"] = as_one_pattern(names) if as_patterns else names
    return folder
