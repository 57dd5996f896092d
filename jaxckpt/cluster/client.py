"""The key-value store of `jax.distributed`. It has no public name, so only this file reaches in."""

import atexit
import contextlib
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from jaxckpt.errors import HostError

LONGEST_DEAF_SECS = 5.0
"""How long the main thread may wait inside JAX, where it hears neither Ctrl-C nor a signal."""
_GONE = b""
"""No message is empty. This one frees the threads that wait for a key, as a process exits."""


class Messages(Protocol):
    def put(self, key: str, value: bytes) -> bool:
        """False if the key was already set."""

    def replace(self, key: str, value: bytes) -> None: ...

    def get(self, key: str, wait_secs: float) -> bytes | None: ...

    def values_in(self, folder: str) -> dict[str, bytes]: ...

    def delete(self, folder: str) -> None: ...


def job_size() -> tuple[int, int]:
    """This process's index and the number of processes, without starting a back end."""
    import jax

    from jaxckpt import jax_versions

    # A TPU pod can be several processes without `jax.distributed`.
    if not (jax.distributed.is_initialized() or jax_versions.has_started_a_back_end()):
        return 0, 1
    return jax.process_index(), jax.process_count()


def connect() -> Messages:
    from jax._src.distributed import global_state

    if global_state.client is None:
        raise HostError(
            "This job has several processes but no way for them to agree. Call "
            "jax.distributed.initialize() first, or pass coordinate=False."
        )
    return _JaxMessages(global_state.client)


class _JaxMessages:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> bool:
        with _unless("ALREADY_EXISTS"):
            self._client.key_value_set_bytes(key, value)
            return True
        return False

    def replace(self, key: str, value: bytes) -> None:
        with _unless():
            self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str, wait_secs: float) -> bytes | None:
        if wait_secs > LONGEST_DEAF_SECS and threading.current_thread() is threading.main_thread():
            value = self._get_in_a_thread(key, wait_secs)
        else:
            value = self._get(key, wait_secs)
        if value == _GONE:
            raise HostError("Another host was interrupted while it waited, and has ended.")
        return value

    def values_in(self, folder: str) -> dict[str, bytes]:
        with _unless():
            found = self._client.key_value_dir_get_bytes(folder)
        return {key.rpartition("/")[2]: bytes(value) for key, value in found}

    def delete(self, folder: str) -> None:
        with _unless():
            self._client.key_value_delete(folder)

    def _get(self, key: str, wait_secs: float) -> bytes | None:
        with _unless("DEADLINE_EXCEEDED", "NOT_FOUND"):
            if wait_secs <= 0:
                return bytes(self._client.key_value_try_get_bytes(key))
            return bytes(self._client.blocking_key_value_get_bytes(key, int(wait_secs * 1000) + 1))
        return None

    def _get_in_a_thread(self, key: str, wait_secs: float) -> bytes | None:
        outcomes: queue.SimpleQueue[bytes | HostError | None] = queue.SimpleQueue()

        def wait() -> None:
            try:
                outcomes.put(self._get(key, wait_secs))
            except HostError as error:
                outcomes.put(error)
            finally:
                _waiting.pop(thread, None)

        thread = threading.Thread(target=wait, name="jaxckpt-wait", daemon=True)
        _waiting[thread] = self, key
        try:
            thread.start()
        except RuntimeError:  # Some Pythons start none as they end.
            del _waiting[thread]
            return self._get(key, LONGEST_DEAF_SECS)
        while True:
            # In slices, as a signal that reaches another thread does not wake this one.
            with contextlib.suppress(queue.Empty):
                outcome = outcomes.get(timeout=1)
                break
        if isinstance(outcome, HostError):
            raise outcome
        return outcome


_waiting: dict[threading.Thread, tuple[Messages, str]] = {}
os.register_at_fork(after_in_child=_waiting.clear)


@atexit.register
def _free_the_waiting_threads() -> None:
    """An interrupt leaves one inside JAX, where it would crash the process as that exits."""
    for thread, (messages, key) in list(_waiting.items()):
        with contextlib.suppress(HostError):
            messages.put(key, _GONE)
        if thread.is_alive():
            thread.join(LONGEST_DEAF_SECS)


@contextlib.contextmanager
def _unless(*expected: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(expected):
            reason = str(error).partition("\n")[0]
            raise HostError(f"Lost contact with host 0's coordination service: {reason}") from error
