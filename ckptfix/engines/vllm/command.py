"""The command that starts vLLM: the user's own flags, with what the deployment and the model need."""

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import Endpoint
from ckptfix.engines.vllm import flags
from ckptfix.engines.vllm.flags import SETTING_FLAGS, EngineFlags
from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.server import declared_cache_flag
from ckptfix.findings import usage_error
from ckptfix.models.model import Model
from ckptfix.remedies import as_argument
from ckptfix.storage.sources import Place

_DEFAULT_PORT = 8000
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_DEFAULT_LOGPROBS = 20


def _needed(profile: Profile | None, model: Model, deployment: Deployment, place: Place) -> dict[str, str | None]:
    needed = {
        "--revision": place.revision,
        SETTING_FLAGS["tp"]: str(deployment.tp) if deployment.tp > 1 else None,
        SETTING_FLAGS["dp"]: str(deployment.dp) if deployment.dp > 1 else None,
        SETTING_FLAGS["ep"]: "true" if deployment.ep else None,
        SETTING_FLAGS["moe_backend"]: deployment.moe_backend,
    }
    if profile:
        is_float16 = "float16" in (model.config.get("dtype"), model.config.get("torch_dtype"))
        needed["--dtype"] = "bfloat16" if is_float16 and model.architecture.family.overflows_float16 else None
        needed["--kv-cache-dtype"] = declared_cache_flag(profile.loader, model, deployment)
        needed["--trust-remote-code"] = "true" if profile.needs_remote_code(model.architecture) else None
    return needed


def serve_command(profile: Profile | None, model: Model, deployment: Deployment, place: Place) -> list[str]:
    """Return the command for the model at this place. What the user set stays as they spelled it."""
    command: EngineFlags = deployment.engine_flags
    if place.revision is None or flags.value_of(command, "--revision") != place.revision:
        command = tuple(flag for flag in command if flag.name != "--revision")  # That was the source's.
    for name, value in _needed(profile, model, deployment, place).items():
        is_left_open = flags.value_of(command, name) in (None, "auto", "false")
        if value is not None and is_left_open:
            command = flags.with_value(command, name, value)
    return ["vllm", "serve", as_argument(place.name), *(word for flag in command for word in flag.words)]


def suggested_flags(profile: Profile, model: Model, deployment: Deployment) -> list[str]:
    """Return the flags for the family's reasoning and tool calls, less those that the user has set."""
    if not model.architecture.expert_groups:  # A family's older, dense models write other formats.
        return []
    given, suggested = deployment.engine_flags, []
    if not flags.has(given, "--reasoning-parser"):
        suggested += ["--reasoning-parser", profile.reasoning_parser]
    if not flags.has(given, "--tool-call-parser"):
        suggested += ["--tool-call-parser", profile.tool_parser]
        suggested += [] if flags.has(given, "--enable-auto-tool-choice") else ["--enable-auto-tool-choice"]
    return suggested


def endpoint(deployment: Deployment) -> Endpoint:
    """Return where the server will listen. Raises UsageError for one that the probe could not ask."""
    given = deployment.engine_flags
    for name in ("--uds", "--ssl-certfile", "--headless"):
        if flags.has(given, name):
            detail = f"--probe asks over plain HTTP on this machine, which the engine's {name} rules out."
            raise usage_error("--probe", detail, "Leave it out, and run ckptfix probe on the server's public URL.")
    if flags.count(given, "--max-logprobs") in range(_DEFAULT_LOGPROBS):
        detail = f"--probe needs {_DEFAULT_LOGPROBS} log-probabilities for each token."
        raise usage_error("--probe", detail, "Leave out the engine's --max-logprobs.")
    host = flags.value_of(given, "--host") or ""
    host = _LOOPBACK.get(host, host)
    address = f"[{host}]" if ":" in host else host
    return Endpoint(
        url=f"http://{address}:{flags.count(given, '--port') or _DEFAULT_PORT}",
        api_key=flags.value_of(given, "--api-key"),
        has_fp8_cache=(flags.choice(given, "--kv-cache-dtype") or "").startswith("fp8"),
    )
