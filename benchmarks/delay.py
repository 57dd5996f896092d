"""Passes connections on to a server on loopback, and holds each request back as distance would."""

import contextlib
import multiprocessing
import socket
import threading
import time


@contextlib.contextmanager
def delayed(server_port, secs):
    """Yields the port to connect to. It runs in a process of its own, apart from any peer's GIL."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(listener, server_port, secs)
        )
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _serve(listener, server_port, secs):
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
        answered = threading.Event()
        answered.set()

        def before_request(answered=answered):
            if answered.is_set():
                answered.clear()
                time.sleep(secs)

        for ends in (client, server, before_request), (server, client, answered.set):
            ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source, target, before_each):
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            before_each()
            target.sendall(buffer[:count])
        target.shutdown(socket.SHUT_WR)
