"""Whether a pool is alone enough to release memory that nobody asked it to.

Releasing waits for the whole device. That can deadlock a program whose streams, GPUs or
ranks wait for each other, and MPI keeps released buffers mapped in their receivers.
"""


class Company:
    """Shared by all devices of one pool.

    Attributes:
        is_crowded: It has seen a second stream or device, a capture or a launcher.
        companion: That of the device pool beside a pinned one, which sees more streams.
    """

    def __init__(self) -> None:
        self.is_crowded = False
        self.companion: Company | None = None

    def is_alone(self) -> bool:
        if self.companion is not None and self.companion.is_crowded:
            self.is_crowded = True
        return not self.is_crowded
