"""Codes from the forward pass and the probe of a live server."""

from ckptfix.codes.entry import Code

BEHAVIOUR: tuple[Code, ...] = (
    Code('forward-diverges', 'error', "A layer's output is further from the reference's than quantization explains.", 'The model would serve wrong numbers.', "Compare the two config.json files, and the findings on that layer's weights."),
)
