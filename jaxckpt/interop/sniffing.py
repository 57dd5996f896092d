"""Tells what a file is from its first bytes."""

import pickletools
import re
import warnings
from typing import Literal, TypeAlias

from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.interop.flax_msgpack import starts_like_msgpack
from jaxckpt.interop.npz import NPY_MAGIC
from jaxckpt.storage import Location
from jaxckpt.text import decoded

Kind: TypeAlias = Literal["safetensors", "zip", "npy", "torch-legacy", "pickle", "msgpack", "json"]

HEAD_SIZE = 1024

_TORCH_LEGACY = re.compile(
    rb"(\x80.(\x95.{8})?)?(\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L)", re.DOTALL
)
_DECOMPRESS = "Decompress it first."
_OTHER_KINDS = {
    rb"\x1f\x8b": f"is compressed with gzip. {_DECOMPRESS}",
    rb"BZh[1-9]": f"is compressed with bzip2. {_DECOMPRESS}",
    rb"\xfd7zXZ": f"is compressed with xz. {_DECOMPRESS}",
    rb"\x28\xb5\x2f\xfd": f"is compressed with Zstandard. {_DECOMPRESS}",
    rb"\x04\x22\x4d\x18": f"is compressed with LZ4. {_DECOMPRESS}",
    rb"(?s).{257}ustar": "is a tar archive. Unpack it first.",
    rb"\x89HDF": "is an HDF5 file, which jaxckpt does not read.",
    rb"GGUF": "is a GGUF file, which jaxckpt does not read.",
    rb"\x89PNG|\xff\xd8\xff|GIF8": "is a picture, not a checkpoint.",
    rb"model_checkpoint_path:": "lists TensorFlow checkpoints, which jaxckpt does not read.",
}
_HTML = re.compile(
    r"(<!--.*?-->\s*|<\?xml[^>]*>\s*)?<(!doctype\s+html|html|head|body|h1|title|meta)"
)


def sniff(head: bytes) -> Kind | None:
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if head.startswith(NPY_MAGIC):
        return "npy"
    if _TORCH_LEGACY.match(head):
        return "torch-legacy"
    if _other_kind(head):
        return None
    if (head[:1] == b"\x80" and b"\x02" <= head[1:2] < b"\x10") or _is_old_pickle(head):
        return "pickle"
    if starts_like_msgpack(head) and head != b"\x80":
        return "msgpack"
    return "json" if _text(head).startswith("{") else None


def not_a_checkpoint(location: Location, head: bytes) -> CheckpointError:
    """The error for a file of no kind that we read, which says what it is instead."""
    text = _text(head).lower()
    if not head:
        return CorruptError(f"{location} is empty (0 bytes). Its save or download did not finish.")
    if text.startswith(("version https://git-lfs", "version https://hawser")):
        return CorruptError(
            f"{location} is a Git LFS pointer, not the checkpoint itself. "
            "Run `git lfs pull` to fetch it."
        )
    if _HTML.match(" ".join(text.split())):
        return CorruptError(
            f"{location} is an HTML page, not a checkpoint. "
            "Its download probably got an error or sign-in page."
        )
    if text.startswith(("<?xml", "<error")):
        return CorruptError(f"{location} is an XML document, such as a server's error reply.")
    if other := _other_kind(head):
        return UnsupportedError(f"{location} {other}")
    if not head.strip(b"\0") and len(head) >= 16:
        return CorruptError(
            f"{location} starts with nothing but zeros. Its data was never written."
        )
    is_text = "\ufffd" not in text[:-1] and "".join(text.split()).isprintable()
    if len(head) < 10:
        return CorruptError(f"{location} is cut off: it has only {len(head)} bytes.")
    if is_text:
        start = " ".join(_text(head).split())[:60]
        return UnsupportedError(f"{location} is text, not a checkpoint. It starts with {start!r}.")
    return UnsupportedError(
        f"{location} is not a checkpoint of a kind that jaxckpt reads: pickle, dill, "
        "Flax msgpack, Orbax, safetensors, .npz, .npy or PyTorch."
    )


def _other_kind(head: bytes) -> str | None:
    return next((text for start, text in _OTHER_KINDS.items() if re.match(start, head)), None)


def _text(head: bytes) -> str:
    return decoded(head, "replace").lstrip()


def _is_old_pickle(head: bytes) -> bool:
    """Protocols 0 and 1 have no mark of their own, but soon put a value in the memo."""
    if head[:1] not in (b"(", b"}", b"]", b"c"):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            for opcode, _, position in pickletools.genops(head):
                if opcode.name in ("PUT", "BINPUT"):
                    return True
                if opcode.name == "STOP":
                    return position == len(head) - 1
    except (ValueError, OverflowError):
        pass
    return False
