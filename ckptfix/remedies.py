"""What to do about a finding: prose, and a command that is filled in with the real paths and deployment."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

Flags = Mapping[str, tuple[str, ...]]
"""The words on a command line for each option that was given, such as {"--tp": ("--tp", "8")}."""


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """The paths and options of the run that made a finding. Its remedies repeat them."""

    source: str
    destination: str | None = None
    is_written: bool = False
    """Whether the destination holds this run's output."""
    is_occupied: bool = False
    """Whether it holds any output, which another conversion has to replace."""
    reference: str | None = None
    shared_flags: Flags = field(default_factory=dict)
    """The deployment, and any other option that both `convert` and `verify` take."""
    convert_flags: Flags = field(default_factory=dict)
    engine_flags: Flags = field(default_factory=dict)
    """What followed `--`, each under the option of ckptfix that takes its place."""
    serve_flags: Flags | None = None
    """The options of `serve`, if that was the command. It then converts by itself."""


@dataclass(frozen=True)
class Command:
    """A ckptfix command, less the paths and options that an invocation supplies."""

    verb: str
    options: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    """The options of the invocation that it leaves out."""
    needs_reference: bool = False
    needs_original: bool = False
    """It is run on the checkpoint that this one was converted from, whose path is not known."""

    def can_run(self, invocation: Invocation) -> bool:
        """Whether the invocation gives every path that it needs, but for DST."""
        return not self.needs_original and not (self.needs_reference and invocation.reference is None)

    def values(self) -> dict[str, list[str]]:
        """Return each of its options with the values given for it."""
        values: dict[str, list[str]] = {}
        for word in self.options:
            if word.startswith("--"):
                current = values.setdefault(word, [])
            else:
                current.append(word)
        return values

    def merged_with(self, other: "Command") -> "Command":
        """Return the command that does what both do. Where they set one option, the other's value holds."""
        values = self.values() | other.values()
        if "--undo" in values:
            values["--undo"] = list(dict.fromkeys([*self.values().get("--undo", ()), *values["--undo"]]))
        words = ([word for value in given for word in (name, value)] or [name] for name, given in values.items())
        return replace(
            self,
            options=tuple(word for group in words for word in group),
            without=tuple(dict.fromkeys((*self.without, *other.without))),
            needs_reference=self.needs_reference or other.needs_reference,
        )

    def template(self) -> list[str]:
        """Return its arguments with placeholders for the paths."""
        paths = ["SRC", "DST"] if self.verb == "convert" else ["CKPT"]
        reference = ["--reference", "REF"] if self.needs_reference else []
        return ["ckptfix", self.verb, *paths, *reference, *self.options]

    def arguments(self, invocation: Invocation) -> list[str]:
        """Return its arguments for this run. Its own options take the place of the invocation's."""
        flags, verb = dict(invocation.shared_flags), self.verb
        if verb == "convert" and invocation.serve_flags is not None:
            paths, verb = [invocation.source], "serve"
            flags |= {**invocation.serve_flags, **invocation.convert_flags}
        elif verb == "convert":
            paths = [invocation.source, invocation.destination or "DST"]
            flags |= invocation.convert_flags
            if invocation.is_occupied:
                flags["--force"] = ("--force",)
        elif invocation.is_written and invocation.destination:
            paths = [invocation.destination]
            flags.pop("--source-gate-up", None)
        else:
            paths = [invocation.source]
        if self.needs_reference or (self.verb == "verify" and invocation.reference):
            flags["--reference"] = ("--reference", as_argument(invocation.reference or "REF"))
        replaced = {*self.without, *self.options} - {"--undo"}  # A second misreading adds to the first.
        kept = [word for option, words in flags.items() if option not in replaced for word in words]
        engine = [word for option, words in invocation.engine_flags.items() if option not in replaced for word in words]
        return [
            "ckptfix",
            verb,
            *map(as_argument, paths),
            *kept,
            *self.options,
            *(["--", *engine] if engine else []),
        ]


@dataclass(frozen=True)
class Remedy:
    """Prose that ends in a colon leads into the choices, or else into the command."""

    prose: str
    command: Command | None = None
    choices: tuple[str, ...] = ()

    @property
    def leads_into_command(self) -> bool:
        return self.command is not None and self.prose.endswith(":") and not self.choices

    def arguments(self, invocation: Invocation | None = None) -> list[str]:
        """Return the command as far as it can be filled in, or nothing where there is none."""
        if self.command is None:
            return []
        if invocation is None or self.command.needs_original:
            return self.command.template()
        return self.command.arguments(invocation)

    def text(self, invocation: Invocation | None = None) -> str:
        """Return the remedy as one line."""
        if self.choices:
            return f"{self.prose} {'; '.join(self.choices)}."
        if self.leads_into_command:
            return f"{self.prose} {shlex.join(self.arguments(invocation))}"
        return self.prose

    def after(self, sentence: str) -> "Remedy":
        """Return this remedy with a sentence before it."""
        return Remedy(f"{sentence} {self.prose}".strip(), self.command, self.choices)


def by_converting(prose: str, *options: str, without: tuple[str, ...] = ()) -> Remedy:
    """Return a remedy that converts the checkpoint, with these options added."""
    return Remedy(prose, Command("convert", options, without))


def by_verifying(prose: str, *options: str, without: tuple[str, ...] = ()) -> Remedy:
    """Return a remedy that verifies the checkpoint, with these options added."""
    return Remedy(prose, Command("verify", options, without))


def shell_line(arguments: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """Spell a command, and the variables that it needs, as one line for a shell."""
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in (env or {}).items()), shlex.join(arguments)])


def as_argument(path: str) -> str:
    """Spell a path so that no command takes it for an option."""
    return f"./{path}" if path.startswith("-") else path


def flags_of(**values: object) -> dict[str, tuple[str, ...]]:
    """Spell keyword options as flags. None and False are left out, and a list repeats its flag."""
    flags: dict[str, tuple[str, ...]] = {}
    for name, value in values.items():
        option = f"--{name.replace('_', '-')}"
        if value is True:
            flags[option] = (option,)
        elif isinstance(value, list):
            flags[option] = tuple(word for item in value for word in (option, str(item)))
        elif value is not None and value is not False:
            flags[option] = (option, str(value))
    return flags
