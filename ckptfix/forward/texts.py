"""The built-in texts. The longer ones are public-domain, and in passages.json."""

import json
from importlib import resources
from typing import NamedTuple


class Exchange(NamedTuple):
    """A question and its answer, of which so many tokens are scored."""

    question: str | None
    """Used only in a chat format. With none, the answer is plain text."""
    answer: str
    length: int
    """The most tokens of the answer that are used."""


_CODE = '''import os
import sys


class Reader:
    """Read the lines of a file."""

    def __init__(self, path, encoding=None):
        self.path = path
        self.encoding = encoding
        self.lines = []

    def read(self):
        """Return the list of lines in the file."""
        if not os.path.exists(self.path):
            raise ValueError("file does not exist: %r" % self.path)
        with open(self.path, encoding=self.encoding) as f:
            for line in f:
                self.lines.append(line.strip())
        return self.lines

    def __len__(self):
        return len(self.lines)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, len(Reader(name).read()))
'''
_PROSE = (
    "A function is a block of code that can be called from other parts of a program. When the function is called, the "
    "arguments are passed to it, and the result is returned to the caller. If there is no return statement, the value "
    "of the call is None. If an error occurs, an exception is raised, and the caller may catch it."
)
_ARITHMETIC = "Le train parcourt 240 km en 3 heures. Sa vitesse est donc 240 / 3 = 80, soit 80 km/h."

# Any model that writes English or Python predicts these well. The first passes a window or a chunk of 128 tokens.
EXCHANGES = (
    Exchange("Write a Python class that reads the lines of a file.", _CODE, 160),
    Exchange("What is a function in Python?", _PROSE, 64),
    Exchange("Un train parcourt 240 km en 3 heures. Quelle est sa vitesse ?", _ARITHMETIC, 32),
)


def _passages(use: str, length: int) -> tuple[Exchange, ...]:
    passages = json.loads(resources.files(__package__).joinpath("passages.json").read_bytes())
    return tuple(Exchange(passage.get("question"), passage["text"], length) for passage in passages[use])


def for_evaluation() -> tuple[Exchange, ...]:
    """Return the texts on which a model's quality is measured. EXCHANGES come first, and the rest are plain text.

    A chat model is too sure of its own way of answering, so that noise would lower its perplexity on other answers.
    """
    return EXCHANGES + _passages("evaluation", 224)


def for_calibration() -> tuple[Exchange, ...]:
    """Return the texts on which scales are calibrated, half of them chats. None of them is used for evaluation."""
    return _passages("calibration", 256)
