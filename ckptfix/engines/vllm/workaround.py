"""A change to the command that starts vLLM, which avoids a fault."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.vllm import flags


@dataclass(frozen=True)
class Workaround:
    """Flags and variables to set. A flag whose value is None is taken out."""

    flags: Mapping[str, str | None] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)

    def __or__(self, later: "Workaround") -> "Workaround":
        return Workaround({**self.flags, **later.flags}, {**self.env, **later.env})

    def applied_to(self, deployment: Deployment) -> Deployment:
        """Return the deployment with this change made."""
        changed = deployment.engine_flags
        for name, value in self.flags.items():
            changed = flags.with_value(changed, name, value)
        if "--moe-backend" in self.flags:
            deployment = replace(deployment, moe_backend=self.flags["--moe-backend"])
            deployment = deployment.with_origin("moe_backend", "chosen")
        return replace(deployment, engine_flags=changed, engine_env={**deployment.engine_env, **self.env})

    def overrules_the_user(self, deployment: Deployment) -> bool:
        """Whether it changes a flag that the deployment already has."""
        return any(flags.has(deployment.engine_flags, name) for name in self.flags)

    def describe(self) -> str:
        """Say how to serve, as in `with --dtype bfloat16 and without --quantization`."""
        added = [
            name if value == "true" else f"{name} {value}" for name, value in self.flags.items() if value is not None
        ]
        added += [f"{name}={value}" for name, value in self.env.items()]
        dropped = [name for name, value in self.flags.items() if value is None]
        parts = (f"{word} {' '.join(items)}" for word, items in (("with", added), ("without", dropped)) if items)
        return " and ".join(parts)


def setting(name: str, value: object) -> Workaround:
    """Return the workaround that sets one flag."""
    return Workaround({name: str(value)})


def dropping(name: str) -> Workaround:
    """Return the workaround that takes one flag out."""
    return Workaround({name: None})


def on_backend(backend: str) -> Workaround:
    """Return the workaround that names the experts' kernel."""
    return setting("--moe-backend", backend)
