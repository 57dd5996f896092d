"""The key-value store of `jax.distributed`. It has no public name, so only this file reaches in."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from jaxckpt.errors import HostError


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

    if not jax.distributed.is_initialized():
        from jax._src import xla_bridge

        # A TPU pod can be several processes without `jax.distributed`.
        if not xla_bridge.backends_are_initialized():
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
        with _unless("DEADLINE_EXCEEDED", "NOT_FOUND"):
            if wait_secs <= 0:
                return bytes(self._client.key_value_try_get_bytes(key))
            return bytes(self._client.blocking_key_value_get_bytes(key, int(wait_secs * 1000) + 1))
        return None

    def values_in(self, folder: str) -> dict[str, bytes]:
        with _unless():
            found = self._client.key_value_dir_get_bytes(folder)
        return {key.rpartition("/")[2]: bytes(value) for key, value in found}

    def delete(self, folder: str) -> None:
        with _unless():
            self._client.key_value_delete(folder)


@contextlib.contextmanager
def _unless(*expected: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(expected):
            reason = str(error).partition("\n")[0]
            raise HostError(f"Lost contact with host 0's coordination service: {reason}") from error
