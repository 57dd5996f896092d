"""A whole checkpoint as one safetensors file, with the manifest in its header."""

import contextlib
import json
import struct
from collections.abc import Callable, Generator

from jaxckpt.arrays.streaming import Progress, bytes_in_order
from jaxckpt.buffers import Array, Bytes
from jaxckpt.errors import CheckpointError, ConflictError, CorruptError, UnsupportedError
from jaxckpt.format import manifest as manifests
from jaxckpt.format.array_file import LARGEST_HEADER, FileChunks, FilledFile
from jaxckpt.format.checksums import checksum, hashed
from jaxckpt.format.index import WrittenFile
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.padding import with_zeroed_padding
from jaxckpt.format.removal import abandoned, delete_payload
from jaxckpt.format.scanning import pieces_of
from jaxckpt.health import NonFinite
from jaxckpt.storage import Location, Source
from jaxckpt.storage.base import TEMPORARY_NAME
from jaxckpt.text import listing
from jaxckpt.threads import IO_THREADS, run_all

_METADATA_KEY = "jaxckpt"


class OneFileData(Source):
    """The file after its header. The manifest's offsets count from here."""

    def __init__(self, file: Source, start: int, manifest: str) -> None:
        super().__init__(file.location, file.size - start)
        self.manifest = manifest
        self._file = file
        self._start = start

    def entries(self) -> bytes:
        """What is left of the header without the manifest: see `ArrayFile.entries`."""
        header = self._file.read(8, self._start - 8).rstrip(b" ")
        metadata = '{"__metadata__":' + json.dumps({_METADATA_KEY: self.manifest})
        return header.removeprefix(metadata.encode()).removeprefix(b",").removesuffix(b"}")

    def read_into(self, offset: int, buffer: Array) -> None:
        self._file.read_into(self._start + offset, buffer)

    def close(self) -> None:
        self._file.close()


def open_data(location: Location) -> tuple[Manifest, OneFileData] | None:
    """None if the file is not one of ours."""
    with contextlib.ExitStack() as cleanup:
        if found := data_in(cleanup.enter_context(location.open())):
            cleanup.pop_all()
    return found


def data_in(source: Source) -> tuple[Manifest, OneFileData] | None:
    location = source.location
    start = source.read(0, min(source.size, 64))
    length = struct.unpack("<Q", start[:8].ljust(8, b"\0"))[0]
    if not start[8:].startswith(b"{") or not 0 < length <= min(LARGEST_HEADER, source.size - 8):
        return None
    header = source.read(8, length)
    # By the manifest's own text too: one flipped bit must not make it a file with no checksums.
    if b'{"jaxckpt":' not in header and rb"\"format\":\"jaxckpt\"" not in header:
        return None
    try:
        text = json.loads(header)["__metadata__"][_METADATA_KEY].encode()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptError(f"{location} is damaged: its header cannot be read.") from error
    manifest = manifests.loads(text, location)
    if len(manifest.payload) > 1:
        raise CorruptError(f"{location} is not a valid checkpoint: it names other files.")
    return manifest, OneFileData(source, 8 + length, text.decode())


def write_one_file(
    location: Location,
    file: FilledFile,
    manifest_for: Callable[[WrittenFile], Manifest],
    progress: Progress,
    *,
    replace: bool,
) -> None:
    """The header comes first and holds the checksums, so they take a pass of their own."""
    layout = file.layout
    written = _first_pass(file, progress)
    header = layout.header_with({_METADATA_KEY: manifests.dumps(manifest_for(written)).decode()})
    if len(header) > LARGEST_HEADER:
        raise UnsupportedError(
            f"This state has too many leaves for one file: its header takes {len(header):,} bytes, "
            f"and safetensors allows {LARGEST_HEADER:,}. Save it to a folder."
        )
    folder = location.parent
    folder.make_folder()
    with FileChunks(header, lambda: _second_pass(file, written, location, progress)) as chunks:
        location.publish(chunks, len(header) + layout.data_size, replace=replace)
    with contextlib.suppress(CheckpointError):
        temporary = [entry for entry in folder.entries() if TEMPORARY_NAME.fullmatch(entry.name)]
        delete_payload(folder, abandoned(folder, temporary))


def _first_pass(file: FilledFile, progress: Progress) -> WrittenFile:
    """Hashes and scans the values. Each thread takes a share of the tensors."""
    layout, count = file.layout, len(file.contents)
    threads = IO_THREADS if file.is_at_hand else 1

    def of_share(thread: int) -> tuple[list[list[str]], dict[int, NonFinite]]:
        first, stop = count * thread // threads, count * (thread + 1) // threads
        found, scan = list[list[str]](), layout.new_scan()
        for number, run in _hashed_runs(file, slice(first, stop), found):
            for piece in pieces_of(run):
                scan.add(first + number, piece)
            progress(run.size)
        return found, scan.finish()

    checksums: list[list[str]] = []
    nonfinite: dict[int, NonFinite] = {}
    for share_checksums, share_nonfinite in run_all(of_share, range(threads)):
        checksums += share_checksums
        nonfinite |= share_nonfinite
    return WrittenFile(layout, 0, checksum(layout.entries().encode()), checksums, nonfinite)


def _second_pass(
    file: FilledFile, first_pass: WrittenFile, location: Location, progress: Progress
) -> Generator[Bytes, None, None]:
    """Yields the data. It raises before the last run if the data has other checksums by now."""
    found: list[list[str]] = []
    left = file.layout.data_size
    with contextlib.closing(_hashed_runs(file, slice(None), found)) as runs:
        for _, run in runs:
            left -= run.size
            if not left:
                _check_unchanged(first_pass, found, location)
            progress(run.size)
            yield run


def _check_unchanged(first_pass: WrittenFile, found: list[list[str]], location: Location) -> None:
    # Empty tensors at the end of the file have no entry in `found` yet.
    compared = zip(first_pass.layout.tensors, first_pass.checksums, found, strict=False)
    changed = [tensor.key for tensor, before, now in compared if before != now]
    if changed:
        raise ConflictError(
            f"The values of {listing(changed)} changed while they were saved, so {location} was "
            "left as it was. One file takes two passes over the values: save a copy of them, or "
            "keep other threads and programs from changing them meanwhile."
        )


def _hashed_runs(
    file: FilledFile, share: slice, found: list[list[str]]
) -> Generator[tuple[int, Bytes], None, None]:
    contents, tensors = file.contents[share], file.layout.tensors[share]
    runs = with_zeroed_padding(bytes_in_order(contents), contents)
    return hashed(runs, [(tensor.size, tensor.block) for tensor in tensors], found)
