"""Codes for faults in the tensors and the config."""

from ckptfix.codes.entry import CONVERT, CONVERT_LOSSY, EXPORT_AGAIN, Code

NAMES: tuple[Code, ...] = (
    Code('format-unsupported', 'error', 'ckptfix does not read this quantization format.', 'It cannot say whether the checkpoint serves.', 'Quantize to NVFP4, MXFP4, FP8, or 4-bit or 8-bit GPTQ.'),
    Code('tensor-missing', 'error', 'Tensors that the config implies are absent.', 'The engine would serve uninitialized memory in their place.', EXPORT_AGAIN),
    Code('tensor-unexpected', 'error', 'The config has no place for these tensors.', 'The engine skips them or refuses to load.', 'If the model does not need them, drop them: ckptfix convert SRC DST --allow-lossy', 'lossy'),
    Code('tensor-misnamed', 'error', 'Tensors are spelled another way than the engine expects.', 'The engine skips them or refuses to load.', CONVERT, 'automatic'),
    Code('tensor-leftover', 'error', 'The quantizer left its own state among the weights.', 'The engine may refuse to load.', CONVERT, 'automatic'),
    Code('tensor-shape', 'error', 'A tensor has a shape or dtype that the config and its format rule out.', 'The engine would fail to load it, or misread it.', 'Check config.json against the original model; else export the checkpoint again.'),
    Code('scale-encoding', 'error', "Scales are stored in another dtype than their format's.", 'The engine would cast or misread them.', CONVERT, 'automatic'),
    Code('gate-up-reading', 'info', 'Nothing in the tensors says which rows are gate and which are up.', '', 'To check the reading, pass --reference REF; to override it, --source-gate-up ORDER.'),
)

VALUES: tuple[Code, ...] = (
    Code('scale-not-finite', 'error', 'A scale is NaN or infinite.', 'It turns the output into NaN, often printed as "!!!!".', CONVERT_LOSSY, 'lossy'),
    Code('scale-negative', 'error', 'An FP8 block scale is negative.', 'Marlin drops the sign and serves wrong numbers.', CONVERT, 'automatic'),
    Code('scale-degenerate', 'error', 'A global or input scale is zero, negative, or so small that its reciprocal overflows.', 'The layer gives zeros or NaN.', CONVERT_LOSSY, 'lossy'),
    Code('scale-inverted', 'error', 'A global scale implies absurd weights, and its reciprocal implies ordinary ones.', "The layer's output overflows.", CONVERT, 'automatic'),
    Code('scale-implausible', 'error', 'The scales imply weights far outside the range of any trained model.', "The layer's output overflows or vanishes.", EXPORT_AGAIN),
    Code('scale-not-shared', 'error', 'Matrices that the engine fuses have different global scales.', 'The engine applies one of them to all and serves wrong numbers.', CONVERT, 'automatic'),
    Code('scale-flushed', 'warning', 'Some block scales are too small for Marlin, which sets them to zero.', 'Those blocks of weights are lost.', 'To keep them, run: ckptfix convert SRC DST --to humming (gpt-oss) or --to bf16'),
    Code('input-scale-missing', 'error', 'Some experts have no input scale, as when calibration never reached them.', 'A kernel that quantizes activations reads uninitialized memory.', "Run ckptfix convert with --weight-only, or with --allow-lossy to take the layer's largest.", 'lossy'),
    Code('input-scale-copied', 'warning', "The down projection's input scale is a copy of the gate and up projection's, not calibrated.", 'A kernel that quantizes activations clips them.', 'Run: ckptfix convert SRC DST --weight-only'),
    Code('zero-point-convention', 'error', 'The GPTQ zero points follow the other convention than the config names.', 'Every weight would be off by one step.', CONVERT, 'automatic'),
    Code('act-order', 'warning', 'The columns were quantized out of order (g_idx).', 'vLLM refuses such a checkpoint from 0.30, and ignores the order in 0.35.', CONVERT, 'automatic'),
    Code('value-not-finite', 'error', 'A tensor holds NaN or infinity.', 'It turns the output into NaN.', EXPORT_AGAIN),
    Code('matrix-blank', 'error', 'Every weight of a matrix is zero, or the same.', 'Tokens that reach it get wrong numbers.', EXPORT_AGAIN),
    Code('padding-not-zero', 'error', 'Rows that ckptfix added as padding are not zero.', "They change the model's output.", 'Convert the original again: ckptfix convert SRC DST --force'),
)

CONFIG: tuple[Code, ...] = (
    Code('config-missing', 'error', 'The folder has no config.json.', 'The engine cannot tell what model it holds.', 'Copy config.json from the original model.'),
    Code('config-invalid', 'error', 'A setting in config.json is absent or has an impossible value.', 'The engine cannot build the model.', 'Restore config.json from the original model.'),
    Code('architecture-unknown', 'error', 'The model is neither gpt-oss nor Nemotron-H.', 'ckptfix cannot say whether it serves.', 'Use a checkpoint whose model_type is gpt_oss or nemotron_h.'),
    Code('label-mismatch', 'error', 'The quantization config does not describe the tensors.', 'The engine would build the wrong parameters for them.', CONVERT, 'automatic'),
    Code('label-conflict', 'error', 'Two quantization configs disagree.', 'What is served depends on which one the engine reads.', CONVERT, 'automatic'),
    Code('weight-only-mislabelled', 'error', 'The config says that activations are quantized, but there are no input scales.', 'A kernel that quantizes activations reads uninitialized memory.', CONVERT, 'automatic'),
    Code('exclude-list-wrong', 'error', 'The list of unquantized modules does not match the tensors.', 'The engine would fail to load them, or misread them.', CONVERT, 'automatic'),
    Code('kv-scales-missing', 'error', 'The config declares an FP8 KV cache, but scales for it are absent.', 'The cache would be quantized with a scale of 1.', CONVERT, 'automatic'),
    Code('count-mismatch', 'error', 'The tensors hold another number of layers or experts than the config says.', 'The engine would serve another model than the one stored.', 'Restore config.json from the original model.'),
    Code('mtp-count-mismatch', 'error', 'num_nextn_predict_layers differs from the MTP layers stored.', 'Speculative decoding would draft with missing weights.', CONVERT, 'automatic'),
)
