"""Objects in S3, Google Cloud Storage and Azure, through obstore. A folder is only a prefix."""

import contextlib
import re
import secrets
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxckpt.buffers import MIB, Bytes
from jaxckpt.errors import StorageError, UnsupportedError
from jaxckpt.storage.base import Chunks, Entry, Location, NewFile, Source, temporary_name
from jaxckpt.storage.bucket_client import Client, RequestError, client_for
from jaxckpt.storage.claims import Claim, wait_for_claims
from jaxckpt.threads import one_ahead, run_all, threads_within

Result = TypeVar("Result")

PART_SIZE = 8 * MIB
PARTS_IN_FLIGHT = 16
"""For all the files of one save together."""
_MOST_PARTS = 10_000
_LARGEST_CREATE = 64 * MIB
"""A create-if-absent is one request, and so is held in memory."""
_LARGEST_RANGE = 16 * MIB
_COPY_SECS = 60.0
"""How long to wait for a copy that the service has only begun."""
_REFUSED_COPY = (400, 401, 403, 405, 413, 501)
"""GCS answers 413 if a copy would take too long."""
_STAMP = "jaxckpt"
"""The name of the metadata by which a writer knows its own object."""
_ABSENT_NAME = ".jaxckpt-absent"


def locate_in_bucket(scheme: str, rest: str) -> "BucketLocation":
    if scheme not in ("s3", "gs", "az"):
        raise UnsupportedError(f"obstore opens s3://, gs:// and az:// paths, not {scheme}://.")
    bucket, *names = rest.split("/")
    if not re.fullmatch(r"[A-Za-z0-9$][A-Za-z0-9._-]*", bucket):
        raise ValueError(f"{f'{scheme}://{rest}'!r} does not start with the name of a bucket.")
    key = "/".join(name for name in names if name not in ("", "."))
    return BucketLocation(client_for(scheme, bucket), key)


class BucketLocation(Location):
    requests_at_once = 64
    reads_at_once = 32
    largest_copy = 5 * 10**9
    """S3's limit. Google and Azure state none, but a larger copy would pass our time-outs."""

    def __init__(self, client: Client, key: str) -> None:
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]|(^|/)\.\.?(/|$)", key):
            raise UnsupportedError(
                f"{f'{client.root}/{key}'!r} cannot be a path in a bucket: "
                'it has "..", a control character or bytes that are not UTF-8.'
            )
        self._client = client
        self._key = key

    def __str__(self) -> str:
        return f"{self._client.root}/{self._key}".rstrip("/")

    def __truediv__(self, name: str) -> "BucketLocation":
        return BucketLocation(self._client, f"{self._key}/{name}".strip("/"))

    @property
    def parent(self) -> "BucketLocation":
        return BucketLocation(self._client, self._key.rpartition("/")[0])

    def entries(self) -> list[Entry]:
        listing = self._list("list")
        files = [each["path"] for each in listing["objects"]]
        # Consoles and FUSE mounts mark a folder with an empty object of the folder's own name.
        entries = [
            Entry(path.rpartition("/")[2], is_folder)
            for is_folder, paths in ((True, listing["common_prefixes"]), (False, files))
            for path in paths
            if path != self._key
        ]
        if not entries:
            self._check_is_a_store()
        return entries

    def size(self) -> int | None:
        found = self._head()
        return None if found is None else int(found.meta["size"])

    def written_at(self) -> float | None:
        found = self._head()
        return None if found is None else float(found.meta["last_modified"].timestamp())

    def version(self) -> Hashable:
        found = self._head()
        return None if found is None else (found.meta["e_tag"], found.meta["size"])

    def open(self) -> Source:
        size = self.size()
        if size is None:
            raise self.gone()
        return _BucketSource(self, size)

    def read_bytes(self, limit: int | None = None) -> bytes:
        def get(store: Any) -> bytes:
            reply = store.get(self._key)
            self._check_size(reply.meta["size"], limit)
            return bytes(reply.bytes())

        return self._content_or_missing(self._if_present("read", get))

    def read_start(self, size: int) -> bytes:
        def get(store: Any) -> bytes:
            return bytes(store.get(self._key, options={"range": (0, size)}).bytes())

        try:
            data = self._if_present("read", get)
        except RequestError as error:
            if error.status != 416:
                raise
            return self.read_bytes()[:size]  # An empty object has no range.
        return self._content_or_missing(data)

    def make_folder(self) -> None:
        # There is nothing to make, but an unusable bucket should show before any training.
        if not self._client.has_answered:
            self._check_bucket("use")

    def write(self, chunks: Chunks, size: int) -> None:
        self._upload(chunks, size, PARTS_IN_FLIGHT)

    def write_files(self, files: Sequence[NewFile], memory: int | None = None) -> None:
        # Beside those in flight, each upload holds a part that is being filled and one that waits.
        threads = threads_within(memory, 4 * PART_SIZE)
        uploads = max(1, min(sum(file.size > PART_SIZE for file in files), threads))
        share = PARTS_IN_FLIGHT // uploads
        if memory is not None:
            share = max(1, min(share, memory // uploads // PART_SIZE - 2))
        run_all(
            lambda file: (self / file.name)._upload(file.chunks, file.size, share), files, threads
        )

    def publish(self, chunks: Chunks, size: int, *, replace: bool) -> None:
        if replace:
            self.write(chunks, size)
        elif size > _LARGEST_CREATE:
            self._upload_if_absent(chunks, size)
        else:
            stamp = self._create(_joined(chunks, size))
            # A rival's upload in parts may have found the name free, and would replace this.
            wait_for_claims(self)
            found = self._head()
            if found is not None and found.attributes.get(_STAMP, stamp) != stamp:
                raise self.taken()

    def publish_bytes(self, data: bytes, *, replace: bool) -> None:
        if replace:
            self.write([data], len(data))
        else:
            self._create(data)

    def copy_from(self, source: Location, size: int) -> None:
        assert isinstance(source, BucketLocation)
        client = self._client
        try:
            # No second try: the caller can still write the bytes.
            client.send(
                f"copy {source}",
                lambda: client.writer.copy(source._key, self._key),
                again=lambda: False,
            )
        except RequestError as error:
            is_out_of_reach = error.status is None and not client.has_answered
            if is_out_of_reach or (error.status in _REFUSED_COPY and not error.may_pass):
                raise UnsupportedError(str(error)) from error
            raise
        # Azure may answer before it has copied, and shows an empty object until then.
        deadline, pause = time.monotonic() + _COPY_SECS, 0.05
        while (found := self.size()) == 0 != size and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 2))
        if found != size:
            raise StorageError(f"The service's copy of {source} does not have its {size:,} bytes.")

    def delete(self) -> None:
        self._if_present("delete", lambda store: store.delete(self._key))

    def remove_folder(self) -> None:
        pass

    def _content_or_missing(self, data: bytes | None) -> bytes:
        # SeaweedFS serves a folder as an empty file.
        if data is None or (not data and self._head() is None):
            raise self.missing()
        return data

    def _upload(
        self,
        chunks: Chunks,
        size: int,
        parts_in_flight: int,
        before_end: Callable[[], None] = lambda: None,
    ) -> None:
        client, action = self._client, f"write {self}"
        if size <= PART_SIZE:
            data = _joined(chunks, size)
            before_end()
            client.send(action, lambda: client.writer.put(self._key, data, use_multipart=False))
            return
        self.make_folder()
        part_size = max(PART_SIZE, -(-size // _MOST_PARTS))
        reached: list[float] = []  # When each part was first taken.

        def parts() -> Iterator[Bytes]:
            for number, part in enumerate(_parts(chunks, part_size)):
                reached.extend([time.monotonic()] * (number == len(reached)))
                yield part
            before_end()

        # obstore sends a part again, but not after S3's RequestTimeout. Then all starts over.
        with self._stamped() as attributes:
            client.send(
                action,
                lambda: client.part_writer.put(
                    self._key,
                    parts(),
                    attributes=attributes,
                    chunk_size=part_size,
                    max_concurrency=parts_in_flight,
                ),
                again=lambda: not (reached and isinstance(chunks, Iterator)),
                advanced_at=reached,
            )

    def _upload_if_absent(self, chunks: Chunks, size: int) -> None:
        """An upload in parts takes no condition, so it claims the name just before it ends."""
        if self._head() is not None:
            raise self.taken()
        with Claim(self, self.parent / temporary_name()) as claim:

            def take_claim() -> None:
                # On another thread, as obstore cannot be called from inside its own upload.
                list(one_ahead(Claim.take, [claim]))

            self._upload(chunks, size, PARTS_IN_FLIGHT, take_claim)
            claim.confirm()

    def _create(self, data: bytes | Bytes) -> str:
        """Returns the new object's stamp."""
        client = self._client
        try:
            with self._stamped() as attributes:
                client.send(
                    f"write {self}",
                    lambda: client.writer.put(
                        self._key, data, mode="create", attributes=attributes
                    ),
                )
        except RequestError as error:
            if error.status in (304, 409, 412):
                raise self.taken() from None
            raise
        return attributes[_STAMP]

    @contextlib.contextmanager
    def _stamped(self) -> Iterator[dict[str, str]]:
        """Forgives a write that failed only because a try that worked got no answer."""
        stamp = secrets.token_hex(16)
        try:
            yield {_STAMP: stamp}
        except RequestError as error:
            found = self._head() if error.status in (None, 304, 400, 404, 409, 412) else None
            if found is None or found.attributes.get(_STAMP) != stamp:
                raise

    def _list(self, action: str, name: str = "") -> Any:
        prefix = f"{self._key}/{name}".strip("/")
        client = self._client
        return client.send(f"{action} {self}", lambda: client.reader.list_with_delimiter(prefix))

    def _head(self) -> Any:
        return self._if_present(
            "look at", lambda store: store.get(self._key, options={"head": True})
        )

    def _if_present(self, action: str, request: Callable[[Any], Result]) -> Result | None:
        """Returns `request(store)`, or None if the bucket is there and this object is not."""
        try:
            if self._key:
                return self._client.send(f"{action} {self}", lambda: request(self._client.reader))
        except RequestError as error:
            if error.status != 404:
                raise
        self._check_bucket(action)
        return None

    def _check_bucket(self, action: str) -> None:
        # A missing bucket and a missing object both give 404. Only a listing tells them apart.
        self._list(action, _ABSENT_NAME)

    def _check_is_a_store(self) -> None:
        # obstore takes any web page for an empty listing, such as a storage console's.
        key = f"{self._key}/{_ABSENT_NAME}".strip("/")
        try:
            self._client.send(f"list {self}", lambda: self._client.reader.head(key))
        except RequestError as error:
            if error.status in (403, 404):
                return
            raise
        raise StorageError(f"Cannot list {self}: the endpoint does not answer as a bucket does.")


class _BucketSource(Source):
    location: BucketLocation

    def read_into(self, offset: int, buffer: Bytes) -> None:
        if buffer.size and offset + buffer.size > self.size:
            raise self.cut_short()
        for start in range(0, buffer.size, _LARGEST_RANGE):
            self._fill(offset + start, buffer[start : start + _LARGEST_RANGE])

    def close(self) -> None:
        pass

    def _fill(self, offset: int, buffer: Bytes) -> None:
        place = self.location
        try:
            data = place._if_present(
                "read", lambda store: store.get_range(place._key, start=offset, length=buffer.size)
            )
        except RequestError as error:
            if error.status == 416:
                raise self.ended_early() from None
            raise
        if data is None or len(data) != buffer.size:
            raise self.ended_early()
        buffer[:] = np.frombuffer(data, np.uint8)


def _parts(chunks: Chunks, part_size: int) -> Generator[Bytes, None, None]:
    """Copies of the content, as obstore still holds a part when the next chunk is taken."""
    part, filled = np.empty(part_size, np.uint8), 0
    for chunk in chunks:
        data = np.frombuffer(chunk, np.uint8) if isinstance(chunk, bytes) else chunk
        while data.size:
            count = min(data.size, part_size - filled)
            part[filled : filled + count] = data[:count]
            data, filled = data[count:], filled + count
            if filled == part_size:
                yield part
                part, filled = np.empty(part_size, np.uint8), 0
    if filled:
        yield part[:filled]


def _joined(chunks: Chunks, size: int) -> bytes | Bytes:
    parts = list(_parts(chunks, size + 1))
    return parts[0] if len(parts) == 1 else b"".join(part.tobytes() for part in parts)
