"""Requests to one bucket: connections, time-outs and retries."""

import contextlib
import functools
import logging
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from jaxckpt.errors import CheckpointError, StorageError, UnsupportedError
from jaxckpt.redaction import REDACTED, redact_text
from jaxckpt.storage import bucket_errors
from jaxckpt.storage.bucket_errors import status_of
from jaxckpt.storage.bucket_settings import Environment, cloud_environment, settings_for
from jaxckpt.storage.google_login import NO_LOGIN, UNSIGNED
from jaxckpt.storage.obstore_runtime import import_obstore

logger = logging.getLogger("jaxckpt")

Result = TypeVar("Result")

PATIENCE_SECS = 120.0
"""How long a request is tried again."""
FIRST_PATIENCE_SECS = 10.0
"""The same for a bucket that has never answered, where a wrong address is the likelier cause."""
FIRST_PAUSE_SECS = 0.1
_LONGEST_PAUSE_SECS = 10.0
_LOG_AFTER_SECS = 30.0

_REFUSED = (401, 403)


def client_for(scheme: str, bucket: str) -> "Client":
    """One client, and so one pool of connections, for each bucket and set of variables."""
    return _cached_client(scheme, bucket, frozenset(cloud_environment().items()))


@functools.lru_cache(maxsize=32)
def _cached_client(scheme: str, bucket: str, environment: frozenset[tuple[str, str]]) -> "Client":
    return Client(scheme, bucket, dict(environment))


class RequestError(StorageError):
    """A request has failed.

    `status` is that of the HTTP reply, if there was one. `may_pass` says whether the same request
    could work later.
    """

    def __init__(self, message: str, status: int | None, may_pass: bool) -> None:
        super().__init__(message)
        self.status = status
        self.may_pass = may_pass

    def __reduce__(self) -> tuple[type[StorageError], tuple[str]]:
        return StorageError, (str(self),)


class _Stores(NamedTuple):
    reader: Any
    writer: Any
    part_writer: Any


class Client:
    def __init__(self, scheme: str, bucket: str, environment: Environment) -> None:
        try:
            import_obstore()
        except ImportError as error:
            raise UnsupportedError(
                f"{scheme}:// needs obstore, which the extra jaxckpt[cloud] installs."
            ) from error
        self.root = f"{scheme}://{bucket}"
        self.has_answered = False
        self._bucket = bucket
        self._read_settings = functools.partial(settings_for, scheme, environment)
        self._settings = self._read_settings()
        self._secrets = _secrets_in(self._settings.store, environment)
        self._has_logged_in = False
        self._is_unsigned = False
        """Requests go without a login, because the machine turned out to have no identity."""
        self._connections: dict[tuple[int, bool], _Stores] = {}
        self._stores()

    @property
    def reader(self) -> Any:
        return self._stores().reader

    @property
    def writer(self) -> Any:
        return self._stores().writer

    @property
    def part_writer(self) -> Any:
        return self._stores().part_writer

    def _stores(self) -> _Stores:
        """A forked child needs its own. It keeps the parent's, which it could not close."""
        process, is_unsigned = os.getpid(), self._is_unsigned
        stores = self._connections.get((process, is_unsigned))
        if stores is None:
            stores = self._connections[process, is_unsigned] = self._connect(is_unsigned)
        return stores

    def _connect(self, is_unsigned: bool) -> _Stores:
        settings, obstore = self._settings, import_obstore()
        arguments = settings.store | UNSIGNED if is_unsigned else settings.store
        self._errors = (obstore.exceptions.BaseError, OSError, NotImplementedError)

        def make_store(retries: int, **timeouts: str) -> Any:
            return getattr(obstore.store, settings.store_class)(
                self._bucket,
                client_options={"timeout": "180s", **timeouts, **settings.client},
                retry_config={
                    "max_retries": retries,
                    "retry_timeout": timedelta(seconds=PATIENCE_SECS),
                    "backoff": {
                        "init_backoff": timedelta(seconds=FIRST_PAUSE_SECS),
                        "max_backoff": timedelta(
                            seconds=min(_LONGEST_PAUSE_SECS, PATIENCE_SECS / 12)
                        ),
                        "base": 4,
                    },
                },
                **arguments,
            )

        try:
            # obstore retries neither a reply that breaks off nor a cut create-if-absent, so `send`
            # does the retrying. Only obstore can send one part of an upload again.
            return _Stores(make_store(0, read_timeout="30s"), make_store(0), make_store(10_000))
        except (*self._errors, ValueError) as error:
            raise StorageError(f"Cannot use {self.root}: {self._reason(error)}") from None

    def send(
        self,
        action: str,
        request: Callable[[], Result],
        *,
        again: Callable[[], bool] = lambda: True,
        advanced_at: Sequence[float] = (),
    ) -> Result:
        """Returns `request()`, repeating it after a failure that may pass while `again()`.

        A long request adds to `advanced_at` as it goes, and the patience counts from there.
        """
        patience = PATIENCE_SECS if self.has_answered else FIRST_PATIENCE_SECS
        started, has_logged = time.monotonic(), False
        pause = FIRST_PAUSE_SECS
        # Not the shared generator, whose state may be a part of the user's run.
        jitter = random.SystemRandom()
        while True:
            is_unsigned, stores = self._is_unsigned, self._stores()
            try:
                result = request()
            except CheckpointError:
                raise
            except self._errors as error:
                is_first_try = pause == FIRST_PAUSE_SECS
                changes_login = self._changes_login(error, is_unsigned)
                if changes_login and not is_unsigned:
                    continue
                if is_first_try and self.has_answered and "TimedOut" in str(error):
                    started = time.monotonic()  # Or one time-out would use up all the patience.
                left = max([started, *advanced_at[-1:]]) + patience - time.monotonic()
                if changes_login:
                    may_pass = time.monotonic() - started < FIRST_PATIENCE_SECS
                elif self._has_expired(error, is_first_try):
                    self._log_in_again(stores)
                    may_pass = True
                else:
                    may_pass = bucket_errors.may_pass(error)
                if left <= 0 or not again() or not may_pass:
                    # Not chained: obstore's error holds the signed URL and the whole reply.
                    message = f"Cannot {action}: {self._reason(error, is_unsigned)}"
                    raise RequestError(message, status_of(error), may_pass) from None
                if patience - left > _LOG_AFTER_SECS and not has_logged:
                    has_logged = True
                    logger.warning("Still trying to %s: %s", action, self._reason(error))
                time.sleep(min(left, pause * jitter.uniform(0.5, 1)))
                pause = min(2 * pause, _LONGEST_PAUSE_SECS)
            else:
                self.has_answered = True
                self._has_logged_in |= not is_unsigned
                return result

    def _changes_login(self, error: Exception, was_unsigned: bool) -> bool:
        """With no login set up, takes turns between the machine's identity and none at all.

        A machine without an identity can still read a public bucket, as with TensorFlow. One that
        has just started may give its identity at a later try.
        """
        if not self._settings.lacks_login or self._has_logged_in:
            return False
        if was_unsigned and status_of(error) in _REFUSED:
            self._is_unsigned = False
            return True
        if not was_unsigned and bucket_errors.lacks_identity(error):
            self._is_unsigned = True
            return True
        return False

    def _has_expired(self, error: Exception, is_first_try: bool) -> bool:
        """A login that has never worked is more likely wrong, so a hint gets it one more try."""
        if bucket_errors.says_expired(error):
            return True
        return bucket_errors.hints_at_expiry(error) and (self.has_answered or is_first_try)

    def _log_in_again(self, expired: _Stores) -> None:
        """obstore and botocore keep a token while they think it valid, so both start afresh."""
        if self._stores() is not expired:  # Another thread has done it.
            return
        with contextlib.suppress(StorageError):  # Another program may be rewriting the keys' file.
            self._settings = self._read_settings()
            self._connections[os.getpid(), self._is_unsigned] = self._connect(self._is_unsigned)

    def _reason(self, error: Exception, was_unsigned: bool = False) -> str:
        reason = bucket_errors.summary(error)
        for secret in self._secrets:
            reason = reason.replace(secret, REDACTED)
        has_no_login = was_unsigned or "skip_signature" in self._settings.store
        if has_no_login and status_of(error) in _REFUSED:
            reason += f" {NO_LOGIN}"
        return redact_text(reason)


def _secrets_in(*settings: Mapping[str, Any]) -> list[str]:
    """The keys and tokens, which a server's reply may repeat.

    A short value is a placeholder, and hiding it would garble the words that hold it.
    """
    return [
        value
        for each in settings
        for name, value in each.items()
        if name.lower().endswith(("_key", "_token")) and len(value) >= 8
    ]
