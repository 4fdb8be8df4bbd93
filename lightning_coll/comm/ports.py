"""A free port for rank 0's store."""

import socket
import weakref


class ReservedPort:
    """While this object lives, Linux gives port ``number`` to no socket that asks for any free one.

    A port that is merely found free can be taken by another job before the store opens. The store can still listen
    on this one, as it sets ``SO_REUSEADDR`` too.
    """

    def __init__(self) -> None:
        holder = socket.socket()
        weakref.finalize(self, holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        self.number: int = holder.getsockname()[1]
