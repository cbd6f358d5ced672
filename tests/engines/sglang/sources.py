"""Checkpoints for the tests of SGLang's verdict."""

from tests.support import editing_json, writable_copy

VERSION = "1.0.1"
SPELLINGS = [
    "--tp 2 --ep 2 --context-length 2Ki --moe-runner-backend marlin",
    "--tp-size=2 --ep-size=2 --context-len 2048 --moe-runner-b marlin",
    "--tensor-parallel-size 4 --tp-size 2 --expert-parallel-size 2 --context-length=2.048k --moe-runner-backend=marlin",
]


def with_config(source, folder, **changes):
    """A copy with these settings changed; None takes one out. Nemotron gets mamba_n_groups, as its users add it."""
    writable_copy(source, folder)
    with editing_json(folder / "config.json") as config:
        if "n_groups" in config:
            config["mamba_n_groups"] = config["n_groups"]
        config |= changes
        for key in (key for key, value in changes.items() if value is None):
            del config[key]
    return folder


def rules(report, severity="error"):
    return {item.rule for item in report.findings if item.severity == severity and item.rule}
