"""Codes from the forward pass and the probe of a live server."""

from ckptfix.codes.entry import CALIBRATE_INPUTS, CALIBRATE_KV, Code
from ckptfix.remedies import by_trying

_WRONG = "It serves wrong numbers with no error."
RUN_A_TRIAL = by_trying(
    "To find the wrong module and a backend that is right, run this on the server's machine, with its flags after --:",
    search=True,
)
_BETTER_PROMPTS = "Compute the expected values with --prompts, on text that the model predicts well."

BEHAVIOUR: tuple[Code, ...] = (
    Code(
        "forward-diverges",
        "error",
        "A layer's output is further from the reference's than quantization explains.",
        "The model would serve wrong numbers.",
        "Compare the two config.json files, and the findings on that layer's weights.",
    ),
    Code(
        "forward-not-finite",
        "error",
        "The forward pass gives NaN or infinity.",
        "The model would serve one token over and over, or errors.",
        "Download or export the checkpoint again; ckptfix verify names the tensors that are not finite.",
    ),
    Code(
        "forward-drifts",
        "warning",
        "No layer is wrong by itself, but their errors add up to logits far from the reference's.",
        "The model may answer worse than the reference.",
        "Evaluate it on your own task, or leave the layers that add most error unquantized.",
    ),
    Code(
        "forward-garbage",
        "error",
        "The model predicts plain text no better than a broken one does.",
        "It would serve garbage.",
        "To find the tensors at fault, run ckptfix verify with --reference; else export the checkpoint again.",
    ),
    Code(
        "perplexity-high",
        "warning",
        "The model predicts the text badly, and no known layout fault makes it better.",
        "That may be the text's doing, or damage.",
        "To decide, run ckptfix verify with --reference, or with --prompts on text like the model's training data.",
    ),
    Code(
        "kl-exceeded",
        "error",
        "The mean KL divergence from the reference is over --max-kl, or else far over what the formats explain.",
        "",
        "Give the first patterns of the ranking to ckptfix convert --restore, or raise --max-kl.",
    ),
    Code(
        "kv-scale-unfit",
        "error",
        "The real keys or values do not fit their scale in the FP8 KV cache.",
        "The cache clips them or rounds them away, and the model serves wrong numbers with no error.",
        CALIBRATE_KV.after("With --kv-cache-dtype bfloat16 it does no harm."),
    ),
    Code(
        "forward-failed",
        "error",
        "The forward pass could not be run.",
        "",
        "Check config.json against the original model's, and upgrade transformers. To do without, pass --no-forward.",
    ),
    Code(
        "check-not-run",
        "warning",
        "A check could not run, so nothing says that it would have passed.",
        "",
        "Check the answers yourself. To do without the check and this finding, pass its --no- option.",
    ),
    Code(
        "activations-clipped",
        "warning",
        "A projection's inputs exceed the range that its input scale allows.",
        "A kernel that quantizes activations clips them.",
        CALIBRATE_INPUTS,
    ),
    Code(
        "activations-vanish",
        "warning",
        "A projection's input scale is far too large for its inputs.",
        "A kernel that quantizes activations rounds many of them to zero.",
        CALIBRATE_INPUTS,
    ),
    Code(
        "server-differs",
        "error",
        "The server's log-probabilities are further from those of the checkpoint's weights than rounding explains.",
        _WRONG,
        RUN_A_TRIAL,
    ),
    Code("server-not-finite", "error", "The server computes NaN or infinity.", "Its answers are garbage.", RUN_A_TRIAL),
    Code(
        "server-uniform",
        "error",
        "The server finds every token equally likely, as when its hidden states are zero or have overflowed.",
        "Greedy decoding then repeats token 0, which many tokenizers print as '!'.",
        RUN_A_TRIAL,
    ),
    Code(
        "server-repeats-token",
        "error",
        "The server predicts one token whatever the prompt.",
        "It writes that token over and over.",
        RUN_A_TRIAL,
    ),
    Code(
        "server-decode-differs",
        "error",
        "The server reads prompts correctly, but gives other numbers for the same tokens when it generates them.",
        _WRONG,
        "Serve with --enforce-eager, which rules out CUDA graphs, and without speculative decoding; then probe again.",
    ),
    Code(
        "server-gpu-unknown",
        "error",
        "The server is right only if its kernels round activations to FP4, and its GPU is not known.",
        "On any GPU before Blackwell, a difference of this size is a fault.",
        "Name the server's GPU with --gpu.",
    ),
    Code(
        "probe-insensitive",
        "warning",
        "Rounding alone moves this model's log-probabilities a good part of the way to garbage.",
        "The probe can see only gross faults.",
        _BETTER_PROMPTS,
    ),
    Code(
        "probe-inconclusive",
        "error",
        "Rounding alone moves this model's log-probabilities most of the way to garbage.",
        "The probe cannot tell a correct server from a wrong one.",
        _BETTER_PROMPTS,
    ),
    Code(
        "server-unreachable",
        "error",
        "The server cannot be reached, or does not answer in time.",
        "",
        "Check the URL. For a server that is still starting, pass --wait SECONDS.",
    ),
    Code(
        "port-taken",
        "error",
        "Another process listens on the engine's port.",
        "Clients would get its answers, so the probe sent it nothing.",
        "Stop that process, or give the engine another --port.",
    ),
    Code(
        "clients-not-held",
        "warning",
        "The engine did not hold its clients back until the probe had passed.",
        "A wrong server would have answered them for that time.",
        "Send it traffic only once --ready-file exists.",
    ),
    Code("server-refused", "error", "The server refused the request.", "", "Read the server's log."),
    Code(
        "server-reply-invalid",
        "error",
        "The reply is not that of an OpenAI-compatible server with prompt log-probabilities.",
        "",
        "Give the URL of the engine itself; a gateway may drop the prompt's log-probabilities.",
    ),
)
