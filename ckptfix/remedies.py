"""What to do about a finding: prose, and a command that is spelled out last, with the run's paths and options."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Keywords = Mapping[str, Any]
"""Options by their Python keywords, such as {"tp": 8}."""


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
    options: Keywords = field(default_factory=dict)
    """The deployment, and any other option that both `convert` and `verify` take."""
    convert_options: Keywords = field(default_factory=dict)
    serve_options: Keywords | None = None
    """Those of `serve`, if that was the command. It then converts by itself."""
    engine_flags: Mapping[str, list[str]] = field(default_factory=dict)
    """What followed `--`, each under the option of ckptfix that takes its place."""


@dataclass(frozen=True)
class Command:
    """A ckptfix command, less the paths and options that an invocation supplies."""

    verb: Literal["convert", "verify", "trial"]
    changes: Keywords = field(default_factory=dict, hash=False)
    """The options that it sets. None leaves one out, and a list adds to what the invocation has."""
    needs_reference: bool = False
    needs_original: bool = False
    """It is run on the checkpoint that this one was converted from, whose path is not known."""

    def can_run(self, invocation: Invocation) -> bool:
        """Whether the invocation gives every path that it needs, but for DST."""
        return not self.needs_original and not (self.needs_reference and invocation.reference is None)

    def applied_to(self, options: Keywords) -> dict[str, Any]:
        """Return the options with these changes made. Those that it sets come last."""
        changed = dict(options)
        for name, value in self.changes.items():
            before = changed.pop(name, None)
            changed[name] = list(dict.fromkeys([*(before or ()), *value])) if isinstance(value, list) else value
        return changed

    def merged_with(self, other: "Command") -> "Command":
        """Return the command that does what both do. Where both set an option, the other's value holds."""
        changes = other.applied_to(self.changes)
        for name, value in self.changes.items():
            if changes[name] is None:
                changes[name] = value
        return replace(self, changes=changes, needs_reference=self.needs_reference or other.needs_reference)

    def template(self) -> list[str]:
        """Return its arguments with placeholders for the paths."""
        paths = ["SRC", "DST"] if self.verb == "convert" else ["CKPT"]
        reference = ["--reference", "REF"] if self.needs_reference else []
        return ["ckptfix", self.verb, *paths, *reference, *as_flags(self.changes)]

    def arguments(self, invocation: Invocation) -> list[str]:
        """Return its arguments for this run."""
        verb: str = self.verb
        paths = [invocation.source]
        options = dict(invocation.options)
        if verb == "convert" and invocation.serve_options is not None:
            verb = "serve"
            options |= {**invocation.serve_options, **invocation.convert_options}
        elif verb == "convert":
            paths.append(invocation.destination or "DST")
            options |= invocation.convert_options
            if invocation.is_occupied:
                options["force"] = True
        elif invocation.is_written and invocation.destination:
            paths = [invocation.destination]
            options.pop("source_gate_up", None)
        if self.needs_reference or (verb == "verify" and invocation.reference):
            options["reference"] = as_argument(invocation.reference or "REF")

        arguments = ["ckptfix", verb, *map(as_argument, paths), *as_flags(self.applied_to(options))]
        kept = [words for option, words in invocation.engine_flags.items() if option not in self.changes]
        if any(kept):
            arguments += ["--", *(word for words in kept for word in words)]
        return arguments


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


def as_remedy(fix: Remedy | str) -> Remedy:
    """Return prose as a remedy with no command."""
    return Remedy(fix) if isinstance(fix, str) else fix


def by_converting(prose: str, **changes: Any) -> Remedy:
    """Return a remedy that converts the checkpoint, with these options changed."""
    return Remedy(prose, Command("convert", changes))


def by_verifying(prose: str, **changes: Any) -> Remedy:
    """Return a remedy that verifies the checkpoint, with these options changed."""
    return Remedy(prose, Command("verify", changes))


def by_trying(prose: str, **changes: Any) -> Remedy:
    """Return a remedy that runs a trial of the checkpoint, with these options changed."""
    return Remedy(prose, Command("trial", changes))


def flag_name(keyword: str) -> str:
    """Spell a keyword as its flag."""
    return f"--{keyword.replace('_', '-')}"


def as_flags(options: Keywords) -> list[str]:
    """Spell options as a command line. None is left out, and a list repeats its flag."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}".removeprefix("no_no_")))
        elif isinstance(value, list | tuple):
            words += [word for item in value for word in (flag_name(name), str(item))]
        elif value is not None:
            words += [flag_name(name), str(value)]
    return words


def shell_line(arguments: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """Spell a command, and the variables that it needs, as one line for a shell."""
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in (env or {}).items()), shlex.join(arguments)])


def as_argument(path: str) -> str:
    """Spell a path so that no command takes it for an option."""
    return f"./{path}" if path.startswith("-") else path
