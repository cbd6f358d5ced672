"""How long work tells its caller where it stands. The base class says nothing; the command line overrides it."""


class Progress:
    """Receives an operation's progress, and shows nothing. The command line puts a display in its place."""

    def start(self, activity: str, total_bytes: int) -> None:
        """A new stage begins."""

    def advance(self, count: int) -> None:
        """So many more bytes are done. Any thread may call this."""

    def note(self, message: str) -> None:
        """Something worth a line in the log."""

    def finish(self) -> None:
        """The current stage is over."""
