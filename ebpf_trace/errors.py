"""The one kind of error that users see."""


class TraceError(Exception):
    """A failure that is printed without a traceback: its cause and, where there is one, its cure."""

    status = 1

    def __init__(self, cause: str, cure: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.cure = cure

    def __str__(self) -> str:
        return f"{self.cause}\n{self.cure}" if self.cure else self.cause


class UsageError(TraceError):
    """The command line, or a file that it names, is wrong."""

    status = 2
