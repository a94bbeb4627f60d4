"""How long work tells its caller what is happening."""


class Progress:
    """Reports nothing. The command line overrides it with a bar or with plain lines."""

    #: Whether to hear of single images. That costs a process, so logs go by whole units.
    detailed = False

    def say(self, message: str) -> None:
        """A line that is worth keeping."""

    def start(self, stage: str, total: float) -> None:
        """A stage of `total` work begins, and the previous one is over."""

    def advance(self, work: float, images: int) -> None:
        """That much more work is done, on that many images."""


SILENT = Progress()
