"""How traces and scopes learn of each allocation. A pool with no observer pays nothing."""

from typing import Protocol


class Observer(Protocol):
    """Called from any thread and from finalizers, so also in the middle of itself.

    `size` is rounded to 512. `stream` numbers the stream that is current at the call; it
    is 0 for the legacy default stream and for host memory.
    """

    def allocated(self, device: int, address: int, size: int, stream: int) -> None: ...

    def refused(self, device: int, size: int, stream: int) -> None:
        """Memory has run out."""

    def dropped(self, device: int, address: int, stream: int) -> None:
        """Comes before the address can be handed out again."""

    def trimmed(self, device: int, keep: int) -> None:
        """The program asks for idle memory to be released."""

    def entered(self, name: str) -> None:
        """A phase begins in the calling thread."""

    def left(self, name: str) -> None:
        """A phase of the calling thread ends. It may have begun before the observing did."""
