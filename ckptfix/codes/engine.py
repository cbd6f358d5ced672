"""Codes for what vLLM would do with a checkpoint on a deployment."""

from ckptfix.codes.entry import CONVERT, Code
from ckptfix.remedies import by_converting

ENGINE: tuple[Code, ...] = (
    Code(
        "keys-skipped",
        "error",
        "vLLM has no parameter for these keys.",
        "It skips them or stops with a KeyError.",
        CONVERT,
        "automatic",
    ),
    Code(
        "parameters-unfilled",
        "error",
        "No key fills these vLLM parameters.",
        "They would hold uninitialized memory.",
        CONVERT,
        "automatic",
    ),
    Code("engine-cannot-load", "error", "This vLLM cannot load the checkpoint.", "", CONVERT, "automatic"),
    Code(
        "plugin-missing",
        "error",
        "The checkpoint needs the ckptfix plugin.",
        "vLLM without it refuses the method by name.",
        by_converting("Install ckptfix beside vLLM, or run:", "--no-plugin", without=("--to",)),
        "automatic",
    ),
    Code(
        "kernel-size",
        "error",
        "The kernel cannot take these sizes, or the split cuts a group.",
        "vLLM stops at start-up, or serves wrong numbers.",
        by_converting("Run ckptfix convert with the same --tp, --dp and --ep."),
        "automatic",
    ),
    Code(
        "parallel-impossible",
        "error",
        "The model's heads or experts do not divide among the ranks.",
        "vLLM stops at start-up.",
        "Choose another --tp; ckptfix inspect lists those that work.",
    ),
    Code(
        "kernel-drops-bias",
        "error",
        "The MoE kernel leaves out the expert biases.",
        "It serves wrong numbers with no error.",
        CONVERT,
        "automatic",
    ),
    Code(
        "engine-fault",
        "error",
        "This deployment meets a known fault in vLLM.",
        "",
        "Use the workaround that the finding names.",
    ),
    Code(
        "setting-ignored",
        "error",
        "vLLM ignores this setting and uses the family's usual value.",
        "The served model differs from the stored one.",
        "Restore the setting from the original config.json.",
    ),
    Code(
        "engine-not-judged",
        "info",
        "ckptfix does not know how the engine loads this family, and has not judged whether it serves.",
        "",
        "Start the server and check its answers yourself; the checks of the files still hold.",
    ),
    Code(
        "backend-unknown",
        "warning",
        "ckptfix does not know this MoE backend, so its faults and sizes were not judged.",
        "",
        "Check its spelling against vllm serve --help, and the server with ckptfix probe.",
    ),
    Code(
        "vllm-unknown",
        "warning",
        "ckptfix does not know this vLLM release and judges it as the nearest one.",
        "",
        "Upgrade ckptfix, and check the server with ckptfix probe.",
    ),
)
