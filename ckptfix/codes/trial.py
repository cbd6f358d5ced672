"""Codes from a trial of the installed engine."""

from ckptfix.codes.entry import Code
from ckptfix.remedies import by_trying

_SEARCH = by_trying("To find a backend that is right, run:", search=True)

TRIAL: tuple[Code, ...] = (
    Code(
        "kernel-wrong",
        "error",
        "The engine's module gives other outputs than ckptfix's own for the same inputs and weights.",
        "It would serve wrong numbers with no error.",
        _SEARCH,
    ),
    Code("engine-refused", "error", "The engine would not start on the checkpoint's first layers.", "", _SEARCH),
    Code("engine-crashed", "error", "The engine started, and then failed on a request.", "", _SEARCH),
    Code(
        "engine-hung",
        "error",
        "The engine did not go on, and was stopped.",
        "",
        "Read its log. If it was still compiling kernels, raise --trial-timeout.",
    ),
    Code(
        "trial-incomplete",
        "error",
        "The trial could not compare these modules, so nothing says that their kernels are right.",
        "",
        "Check the running server with ckptfix probe.",
    ),
    Code(
        "kernel-rounds-inputs",
        "warning",
        "The kernel adds noise of the size that FP8 inputs give, although the checkpoint leaves these inputs in bf16.",
        "Some kernels do so by design, and the model may answer a little worse.",
        "Nothing to do if you chose this kernel for its speed. Otherwise, name another backend.",
    ),
    Code(
        "window-one-short",
        "info",
        "When decoding, the engine's sliding window holds one token fewer than the config says.",
        "That changes little, and the module is judged with such a window.",
        "Nothing to do.",
    ),
    Code(
        "backend-changed",
        "info",
        "The engine's own choice of kernel failed the trial, so the command names the fastest that passed.",
        "",
        "Nothing to do. To see the fault, run ckptfix trial on the served checkpoint.",
    ),
    Code(
        "rule-overruled",
        "info",
        "A rule predicts a fault here, and the trial measured none.",
        "",
        "Nothing to do: the measurement holds for this engine and GPU.",
    ),
    Code(
        "reproducer-not-written",
        "warning",
        "No reproducer was written.",
        "",
        "For a report to the engine's maintainers, use this trial's --json and the engine's log.",
    ),
)
