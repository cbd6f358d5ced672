"""A change to the command that starts an engine, which avoids a fault."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment


@dataclass(frozen=True)
class Workaround:
    """Flags and variables to set. A flag whose value is None is taken out."""

    flags: Mapping[str, str | None] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    """For a flag that is taken out: the value that overrules it in a config file, where that is not `auto`."""
    backend_flag: str | None = None
    """The one of its flags that names the experts' kernel."""

    def __or__(self, later: "Workaround") -> "Workaround":
        return Workaround(
            flags={**self.flags, **later.flags},
            env={**self.env, **later.env},
            defaults={**self.defaults, **later.defaults},
            backend_flag=later.backend_flag or self.backend_flag,
        )

    def applied_to(self, deployment: Deployment) -> Deployment:
        """Return the deployment with this change made."""
        changed = deployment.engine_flags
        for name, value in self.flags.items():
            changed = flags.with_value(changed, name, value, self.defaults.get(name, "auto"))
        if self.backend_flag:
            deployment = replace(deployment, moe_backend=self.flags[self.backend_flag])
            deployment = deployment.with_origin("moe_backend", "chosen")
        return replace(deployment, engine_flags=changed, engine_env={**deployment.engine_env, **self.env})

    def overrules_the_user(self, deployment: Deployment) -> bool:
        """Whether it changes a flag that the deployment already has."""
        return any(flags.has(deployment.engine_flags, name) for name in self.flags)

    def describe(self) -> str:
        """Say how to serve, as in `with --dtype bfloat16 and without --quantization`."""
        added = [
            name if value == flags.ON else f"{name} {value}" for name, value in self.flags.items() if value is not None
        ]
        added += [f"{name}={value}" for name, value in self.env.items()]
        dropped = [name for name, value in self.flags.items() if value is None]
        parts = (f"{word} {' '.join(items)}" for word, items in (("with", added), ("without", dropped)) if items)
        return " and ".join(parts)


def setting(name: str, value: object) -> Workaround:
    """Return the workaround that sets one flag."""
    return Workaround({name: str(value)})


def dropping(name: str, default: str = "auto") -> Workaround:
    """Return the workaround that takes one flag out."""
    return Workaround({name: None}, defaults={name: default})


def choosing_backend(name: str, backend: str | None) -> Workaround:
    """Return the workaround that names the experts' kernel with this flag, or leaves it to the engine."""
    return Workaround({name: backend}, backend_flag=name)
