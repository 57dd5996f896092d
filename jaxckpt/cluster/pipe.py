"""Any amount of bytes from one host to host 0, with one message under way at a time."""

import itertools
from collections.abc import Iterator

from jaxckpt.cluster.agreement import Cluster

_MORE, _END = b"+", b"."


class Pipe:
    """Both ends make one with the same name. The sender uses it in `with`."""

    def __init__(self, cluster: Cluster, name: str, sender: int) -> None:
        self._cluster = cluster
        self._folder = cluster.key(f"pipes/{name}/{sender}/")
        self._sender = sender
        self._sent = 0

    def send(self, message: bytes) -> None:
        self._put(_MORE + message)

    def messages(self) -> Iterator[bytes]:
        """On host 0, until the sender leaves `with`."""
        for number in itertools.count():
            message = self._wait_for(f"{number}/message", self._sender, "send its files")
            if message == _END:
                self._cluster.messages.delete(self._folder)
                return
            self._cluster.messages.delete(f"{self._folder}{number}/")
            self._cluster.messages.put(f"{self._folder}taken/{number}", _MORE)
            yield message[1:]

    def __enter__(self) -> "Pipe":
        return self

    def __exit__(self, *exception: object) -> None:
        self._put(_END)

    def _put(self, message: bytes) -> None:
        if self._sent:
            self._wait_for(f"taken/{self._sent - 1}", 0, "take another host's files")
        self._cluster.messages.put(f"{self._folder}{self._sent}/message", message)
        self._sent += 1

    def _wait_for(self, name: str, host: int, topic: str) -> bytes:
        return self._cluster.expect(self._folder + name, host, topic)
