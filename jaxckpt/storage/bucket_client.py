"""Requests to one bucket: time-outs, retries, and what obstore's errors mean."""

import functools
import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from jaxckpt.errors import CheckpointError, StorageError, UnsupportedError
from jaxckpt.storage.bucket_settings import Environment, cloud_environment, settings_for
from jaxckpt.text import printable

Result = TypeVar("Result")

PATIENCE_SECS = 120.0
"""How long a request is tried again."""
FIRST_PATIENCE_SECS = 10.0
"""The same for a bucket that has never answered, where a wrong address is the likelier cause."""
FIRST_PAUSE_SECS = 0.1
_LONGEST_PAUSE_SECS = 10.0

_STATUS = re.compile(r"status code: (\d{3})")
_WORTH_RETRYING = (408, 429)


def client_for(scheme: str, bucket: str) -> "Client":
    """One client, and so one pool of connections, for each bucket and set of variables."""
    return _cached_client(scheme, bucket, frozenset(cloud_environment().items()))


@functools.lru_cache(maxsize=32)
def _cached_client(scheme: str, bucket: str, environment: frozenset[tuple[str, str]]) -> "Client":
    return Client(scheme, bucket, dict(environment))


class RequestError(StorageError):
    """`status` is that of the HTTP reply, if there was one."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type[StorageError], tuple[str]]:
        return StorageError, (str(self),)


class Client:
    def __init__(self, scheme: str, bucket: str, environment: Environment) -> None:
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError as error:
            raise UnsupportedError(
                f"{scheme}:// needs obstore, which the extra jaxckpt[cloud] installs."
            ) from error
        self.root = f"{scheme}://{bucket}"
        self.has_answered = False
        self._vague_error = obstore.exceptions.GenericError
        self._errors = (obstore.exceptions.BaseError, OSError, NotImplementedError)
        settings = settings_for(scheme, environment)

        def make_store(retries: int, **timeouts: str) -> Any:
            return getattr(obstore.store, settings.store_class)(
                bucket,
                client_options={"timeout": "180s", **timeouts, **settings.client},
                retry_config={
                    "max_retries": retries,
                    # Longer than one time-out, and shorter than a signature's five minutes.
                    "retry_timeout": timedelta(seconds=2 * PATIENCE_SECS),
                    "backoff": {
                        "init_backoff": timedelta(seconds=FIRST_PAUSE_SECS),
                        "max_backoff": timedelta(
                            seconds=min(_LONGEST_PAUSE_SECS, PATIENCE_SECS / 12)
                        ),
                        "base": 4,
                    },
                },
                **settings.store,
            )

        try:
            # obstore retries neither a reply that breaks off nor a cut create-if-absent, so `send`
            # does the retrying. Only obstore can send one part of an upload again.
            self.reader = make_store(0, read_timeout="30s")
            self.writer = make_store(0)
            self.part_writer = make_store(20)
        except (*self._errors, ValueError) as error:
            raise StorageError(f"Cannot use {self.root}: {_reason(error)}") from error

    def send(
        self,
        action: str,
        request: Callable[[], Result],
        *,
        again: Callable[[], bool] = lambda: True,
    ) -> Result:
        """Returns `request()`, repeating it after a failure that may pass while `again()`."""
        patience = PATIENCE_SECS if self.has_answered else FIRST_PATIENCE_SECS
        deadline = time.monotonic() + patience
        pause = FIRST_PAUSE_SECS
        # Not the shared generator, whose state may be a part of the user's run.
        jitter = random.SystemRandom()
        while True:
            try:
                result = request()
            except CheckpointError:
                raise
            except self._errors as error:
                status = _status(error)
                left = deadline - time.monotonic()
                if left <= 0 or not again() or not self._may_pass(error, status):
                    raise RequestError(f"Cannot {action}: {_reason(error)}", status) from error
                time.sleep(min(left, pause * jitter.uniform(0.5, 1)))
                pause = min(2 * pause, _LONGEST_PAUSE_SECS)
            else:
                self.has_answered = True
                return result

    def _may_pass(self, error: Exception, status: int | None) -> bool:
        if status is None:
            return isinstance(error, self._vague_error) and "BareRedirect" not in str(error)
        # S3 answers 409 while another create-if-absent is under way, and 400 to a slow sender.
        busy = re.search("ConditionalRequestConflict|OperationAborted|RequestTimeout<", str(error))
        return (status >= 500 and status != 501) or status in _WORTH_RETRYING or bool(busy)


def _status(error: Exception) -> int | None:
    if isinstance(error, FileNotFoundError):
        return 404
    found = _STATUS.findall(str(error).partition("\n")[0])
    return int(found[-1]) if found else None


def _reason(error: Exception) -> str:
    """One line. The body of a reply can repeat the request's keys and signature, so not that."""
    text, _, details = str(error).partition("\n\nDebug source:")
    summary = text.partition("\n")[0].partition(": <")[0]
    summary = re.sub(r"^.*?(?=Error performing [A-Z]+ )", "", summary)
    causes = re.findall(r"<(?:Code|Message)>([^<\n]*)", text)
    causes = causes or re.findall(r'message: "(.*)"|(TimedOut)', details)[-1:]
    if "BareRedirect" in details:
        causes = ["Set AWS_REGION to the bucket's region"]
    reason = ". ".join(part.strip(" .:") for part in [summary, *map("".join, causes)])
    return printable(reason) + "."
