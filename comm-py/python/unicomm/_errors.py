"""One exception for each of the core's errors, under the same name."""

from __future__ import annotations


class Error(RuntimeError):
    """Why a call failed."""

    __module__ = "unicomm"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "unicomm"


class PeerLost(Error):
    """A rank that the call needed has died, raised an exception or left. `rank` is its number in the team."""

    rank: int


class Mismatch(Error):
    """Ranks disagree about a collective. The team fails fast from here on."""


class Revoked(Error):
    """A rank has revoked the team. `shrink` and `agree` still work."""


class Deadlock(Error):
    """The ranks wait for each other, and no thread of theirs could end that."""


class Timeout(Error, TimeoutError):
    """A wait took too long. `waited` is in seconds, and `missing` has the ranks that are known to be late."""

    waited: float
    missing: list[int]


class Truncated(Error):
    """A message was longer than the array for it. The message is used up, and the team is usable."""

    source: int
    tag: int
    message_bytes: int
    buffer_bytes: int


class InvalidArgument(Error, ValueError):
    """An argument was wrong, or the call is not allowed here. The team is usable."""

    operation: str


class Unusable(Error):
    """The team has ended, or a call was given up halfway."""


class OutOfMemory(Error):
    """An allocation cannot be met. The team is usable."""


class Setting(Error, ValueError):
    """The setting `name` has a value that it does not accept."""

    name: str


class Startup(Error):
    """The job could not start, or the launcher stopped answering."""


class KeyNotFound(Error):
    """A rank did not publish a value that another asked the launcher for."""

    rank: int
    key: str


class Library(Error):
    """An outside library that is needed cannot be loaded."""

    library: str


class Backend(Error):
    """An outside library answered with the status `code`."""

    library: str
    code: int


class Bytes(Error):
    """A buffer could not be read or cut."""


class System(Error):
    """The operating system refused something. `errno` is its number, if it gave one."""

    errno: int | None


class Other(Error):
    """An error of the program's own has ended a call that the team cannot go on without."""
