"""A command's --help: the options that most people need, and then the others by what they are for."""

from typing import Any

from typer.core import TyperCommand

MOST_USED = {
    "serve": ("dry_run", "cache", "reference", "ready_file", "strict"),
    "convert": ("gpu", "vllm", "reference", "to", "force", "dry_run"),
    "verify": ("reference", "gpu", "vllm", "quick", "report"),
    "trial": ("search", "reproducer"),
    "probe": ("wait", "save", "expected"),
}
GROUPS = {
    "Where it is served": ("vllm", "sglang", "gpu", "gpu_memory", "tp", "dp", "ep", "moe_backend", "no_plugin"),
    "The server": ("model", "kv_cache_dtype", "timeout"),
    "Checks": (
        *("forward", "trial", "probe", "strict", "ignore", "max_kl", "min_cosine"),
        *("prompts", "device", "expected", "layers", "trial_timeout"),
    ),
    "Repairs": ("recalibrate", "restore", "weight_only", "allow_lossy", "undo", "source_gate_up"),
    "The converted files": ("to", "gate_up", "pad_hidden", "pad_intermediate", "max_shard_size", "link"),
    "Resources": ("cache_size", "wait", "workers"),
    "Output": ("verbose", "as_json", "report", "help"),
}


class GroupedCommand(TyperCommand):
    """Typer groups options only in the boxes of its rich help, which suit no log."""

    def _arguments(self) -> list[Any]:
        return [parameter for parameter in self.params if parameter.param_type_name == "argument"]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        names = [argument.metavar for argument in self._arguments()]
        flags = [name for name in names if name.startswith("[--")]
        return [*(name for name in names if name not in flags), "[OPTIONS]", *flags]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Arguments"):
            formatter.write_dl([(argument.metavar.strip("[]"), argument.help) for argument in self._arguments()])
        left = {option.name: option for option in self.get_params(ctx) if option.param_type_name == "option"}
        groups = {"Most used": MOST_USED[self.name], **GROUPS} if self.name in MOST_USED else {"Options": tuple(left)}
        for title, names in groups.items():
            if records := [left.pop(name).get_help_record(ctx) for name in names if name in left]:
                with formatter.section(title):
                    formatter.write_dl(records)
