"""Codes for differences from a reference, by cause."""

from ckptfix.codes.entry import EXPORT_AGAIN, Code

REFERENCE: tuple[Code, ...] = (
    Code(
        "weights-differ",
        "error",
        "Weights are further from the reference than their format explains, and no known misreading fits.",
        "The model would serve wrong numbers.",
        "Check that the reference is the model that was quantized; else export again.",
    ),
    Code(
        "nibbles-swapped",
        "error",
        "The weights match the reference once the two nibbles of each byte are swapped.",
        "The model would serve garbage.",
        "Export again with the even column in the low nibble.",
    ),
    Code(
        "gate-up-swapped",
        "error",
        "Gate matches the reference's up, and up its gate.",
        "The model would serve garbage.",
        "Pass the order that the files really have with --source-gate-up.",
    ),
    Code(
        "gate-up-misordered",
        "error",
        "Gate and up are stored as halves but read as interleaved, or the reverse.",
        "The model would serve garbage.",
        "Pass the order that the files really have with --source-gate-up.",
    ),
    Code(
        "matrix-transposed",
        "error",
        "A square matrix matches the reference once transposed.",
        "The model would serve garbage.",
        "Export again; the producer quantized the matrix in the wrong orientation.",
    ),
    Code(
        "experts-reordered",
        "error",
        "Experts match other experts of the reference, in another order.",
        "The router would send tokens to the wrong ones.",
        "Export again; a tool may have sorted the experts' names as text.",
    ),
    Code(
        "scale-factor",
        "error",
        "The weights match the reference but for a constant factor: a scale is off.",
        "The model would serve wrong numbers.",
        EXPORT_AGAIN,
    ),
    Code(
        "bias-zeroed",
        "error",
        "A bias is zero where the reference's is not.",
        "The model would serve wrong numbers.",
        "Export again with a producer that keeps the biases.",
    ),
    Code(
        "bias-misordered",
        "error",
        "A bias holds the reference's values in another order: it was not reordered with its rows.",
        "The model would serve wrong numbers.",
        "Convert from the original export, which moves biases with their rows.",
    ),
    Code(
        "zero-point-off-by-one",
        "error",
        "The weights match the reference once the zero points are moved by one.",
        "The model would serve wrong numbers.",
        "Correct checkpoint_format (gptq or gptq_v2) in the config, or export again.",
    ),
    Code(
        "rows-damaged",
        "error",
        "A few rows or columns are damaged, and the rest match the reference.",
        "The model would serve wrong numbers.",
        EXPORT_AGAIN,
    ),
    Code(
        "reference-mismatch",
        "error",
        "The reference is another model.",
        "Nothing can be concluded from the comparison.",
        "Pass the checkpoint that this one was quantized from.",
    ),
    Code(
        "setting-differs",
        "error",
        "A setting that changes the output differs from the reference's.",
        "The model would serve wrong numbers with intact weights.",
        "Copy the setting from the reference's config.json.",
    ),
)
