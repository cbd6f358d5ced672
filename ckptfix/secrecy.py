"""Keys, tokens and passwords reach the engine, and nothing that is printed or stored."""

import re
from collections.abc import Iterable

HIDDEN = "-***-"
"""The engines refuse a value that starts with a hyphen, so a pasted command cannot start with this as its key."""

_SECRET_NAME = (
    r"(?:(?:api|access|secret|private|account)[-_]?keys?"
    r"|(?:hf|hub|auth|access|api|bearer|session|sas|security|refresh)[-_]?token"
    r"|(?<![\w-])token|password|passwd|secret|authorization)"
)
# The engines take any start of a flag's name that is not ambiguous. Each is listed with its shortest.
_SECRET_FLAGS = {
    "--api-key": "--api",
    "--admin-api-key": "--adm",
    "--hf-token": "--hf-t",
    "--ssl-keyfile-password": "--ssl-keyfile-",
}
_FLAG = re.compile(r"--[A-Za-z]|-[a-z]{1,4}(?:[.=]|$)")
# pathlib leaves one of a URL's two slashes.
_LOGIN = re.compile(r"(?<=\w):(//?)(?:[^\s/]+|[^\s/:]+:\S*)@")
_QUERY = re.compile(r"(://[^\s?]+\?)[^\s'\"]*=[^\s'\"]*")
_JSON_MEMBER = re.compile(rf'({_SECRET_NAME}"\s*:\s*)(?:"(?:\\.|[^"\\])*"?|\[[^\]]*\]?)', re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"({_SECRET_NAME}=)[^\s'\"]+", re.IGNORECASE)


def without_logins(text: str) -> str:
    """Hide the user, password and query of each URL in the text."""
    if ":/" not in text:
        return text
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(rf":\1{HIDDEN}@", text))


def without_secrets(text: str) -> str:
    """Hide the secrets in URLs, in JSON, and in assignments such as HF_TOKEN=..."""
    text = _JSON_MEMBER.sub(rf'\1"{HIDDEN}"', without_logins(text))
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", text)


def _takes_secret(flag: str) -> bool:
    name = flag.replace("_", "-")
    is_abbreviation = any(full.startswith(name) and name.startswith(least) for full, least in _SECRET_FLAGS.items())
    return is_abbreviation or bool(re.search(rf"{_SECRET_NAME}$", flag, re.IGNORECASE))


def shown_word(word: str) -> str:
    """Return one argument as it may be printed. A slip in quoting may have put a whole command line into it."""
    parts = word.split()
    if len(parts) > 1 and any(_FLAG.match(part) and _takes_secret(part.partition("=")[0]) for part in parts):
        return " ".join(shown_command(parts))
    return without_secrets(word)


def shown_command(words: Iterable[str]) -> list[str]:
    """Return a command line as it may be printed."""
    shown = []
    is_secret = False
    for word in words:
        if not _FLAG.match(word):
            shown.append(HIDDEN if is_secret else shown_word(word))
            continue
        flag, equals, _ = word.partition("=")
        is_secret = _takes_secret(flag)
        shown += [flag, HIDDEN] if is_secret and equals else [shown_word(word)]
    return shown
