"""The manifest, whose presence makes a checkpoint exist. docs/format.md is its specification."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.format import keep_rules, names, values
from jaxckpt.format.checksums import checksum
from jaxckpt.format.values import count, expect
from jaxckpt.health import NonFinite, StepSummary
from jaxckpt.limits import MAX_LEAVES, MAX_MANIFEST_BYTES
from jaxckpt.policy import BestRule
from jaxckpt.storage import Location

VERSION = 3
_SEAL = re.compile(rb'\{"checksum":"([0-9a-f]{32})",')
_LABELS = {
    "checksum", "format", "version", "token", "follows", "step", "saved_at", "hosts", "metrics",
    "metadata", "best", *keep_rules.MEMBERS, "nan_in", "nonfinite", "keyed", "provenance",
}  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = VERSION
    token: str
    follows: str | None = None
    """The token of the step that was the run's newest when this one was saved."""
    step: int | None
    saved_at: float
    hosts: int = 1
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    best: BestRule | None = None
    rules: keep_rules.RunRules = keep_rules.NO_RULES
    """Which steps the run keeps."""
    nonfinite: Mapping[str, NonFinite] | None = None
    """The leaves that hold NaN or infinity. None in formats 1 and 2, which had no scan."""
    nan_in: str | None = None
    """Only in format 2: a chunk in whose sample there was a NaN."""
    is_keyed: bool = False
    """No mapping whose keys could be found is stored by position."""
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    """How the state came from the one that the run started with, for the next `resume`."""
    contents: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The members that describe the tree and the files, as the JSON of that version."""
    payload: frozenset[str] = frozenset()
    """The names in the checkpoint's folder that belong to this manifest."""
    payload_size: int | None = None
    """None if only a listing can tell."""

    def holding(self, contents: Mapping[str, Any]) -> "Manifest":
        of_version = _payload_of_version_1 if self.version == 1 else _payload
        payload, size = of_version(self.token, contents)
        return dataclasses.replace(
            self, contents=contents, payload=frozenset(payload), payload_size=size
        )

    def summary(self, step: int) -> StepSummary:
        """`step` is its folder's number: a checkpoint that was moved there may have none."""
        leaves = {name: leaf for name, leaf in (self.nonfinite or {}).items() if leaf.was_finite}
        if self.nan_in is not None:
            leaves[self.nan_in] = NonFinite(1, 0, was_finite=True)
        return StepSummary(step, self.saved_at, self.metrics, leaves)


def read_manifest(folder: Location, *, with_contents: bool = True) -> Manifest:
    """Raises NotFoundError if the checkpoint is not there, or is unfinished."""
    manifest = read_manifest_file(folder / names.MANIFEST)
    return manifest if with_contents else dataclasses.replace(manifest, contents={})


def read_manifest_file(file: Location) -> Manifest:
    """Reads a manifest under any name, such as one that was set aside."""
    return loads(file.read_bytes(MAX_MANIFEST_BYTES), file)


def has_token(folder: Location, token: str) -> bool:
    """Whether the manifest says that it is of that attempt. It may still be damaged."""
    start = (folder / names.MANIFEST).read_start(200)
    return f'"token":"{token}"'.encode() in start


def write_manifest(folder: Location, manifest: Manifest, *, replace: bool) -> None:
    (folder / names.MANIFEST).publish_bytes(dumps(manifest), replace=replace)


def seal(body: bytes) -> bytes:
    """Puts a JSON object's checksum in as its first member. No later version may change this."""
    return b'{"checksum":"%s",%s' % (checksum(body[1:]).encode(), body[1:])


def dumps(manifest: Manifest) -> bytes:
    labels = {
        "format": "jaxckpt",
        "version": manifest.version,
        "token": manifest.token,
        "follows": manifest.follows,
        "step": manifest.step,
        "saved_at": manifest.saved_at,
        "hosts": manifest.hosts,
        "metrics": values.encode(manifest.metrics),
        "metadata": values.encode(manifest.metadata),
        "best": manifest.best and manifest.best._asdict(),
    }
    labels |= keep_rules.encode(manifest.rules, manifest.step, manifest.version)
    if manifest.version == 2:
        labels["nan_in"] = values.encode(manifest.nan_in)
    if manifest.nonfinite is not None:
        leaves = manifest.nonfinite.items()
        labels["nonfinite"] = [[values.encode(name), *leaf] for name, leaf in leaves]
    if manifest.provenance:
        labels["provenance"] = values.encode(manifest.provenance)
    if manifest.is_keyed:
        labels["keyed"] = True
    return values.within_limits(
        seal(values.text_of({**labels, **manifest.contents})), "The manifest"
    )


def loads(data: bytes, where: object) -> Manifest:
    """Parses a manifest that anyone may have written. `where` names it in errors."""
    # An editor may add a last newline, or a byte order mark, which the JSON parser passes over.
    data = data.rstrip(b" \t\r\n")
    sealed = _SEAL.search(data, endpos=64)
    if not sealed or checksum(memoryview(data)[sealed.end() :]) != sealed[1].decode():
        raise CorruptError(f"{where} is damaged, or was edited: its checksum does not match.")
    document = values.parse(data, where)
    with values.decoding(where):
        if count(document["version"]) > VERSION:
            raise UnsupportedError(
                f"It has format version {document['version']}, and this jaxckpt reads up to "
                f"version {VERSION}. Upgrade jaxckpt."
            )
        return _labels(document).holding({k: v for k, v in document.items() if k not in _LABELS})


def _labels(document: dict[str, Any]) -> Manifest:
    best, follows = document["best"], document.get("follows")
    nan_in = values.decode(document.get("nan_in"))
    manifest = Manifest(
        version=document["version"],
        token=_named(names.TOKEN, document["token"]),
        follows=None if follows is None else expect(str, follows),
        step=None if document["step"] is None else count(document["step"]),
        saved_at=float(document["saved_at"]),
        hosts=count(document["hosts"]),
        metrics=expect(dict, values.decode(document["metrics"])),
        metadata=expect(dict, values.decode(document["metadata"])),
        best=None if best is None else BestRule(expect(str, best["metric"]), best["mode"]),
        rules=keep_rules.decode(document),
        nonfinite=_nonfinite(document),
        nan_in=None if nan_in is None else expect(str, nan_in),
        is_keyed=document.get("keyed") is True,
        provenance=expect(dict, values.decode(document.get("provenance", {}))),
    )
    if not (
        document["format"] == "jaxckpt"
        and 0 <= manifest.saved_at < 1e11
        and (best is None or best["mode"] in ("min", "max"))
        and all(type(k) is str and type(v) in (int, float) for k, v in manifest.metrics.items())
    ):
        raise ValueError("a field is out of range")
    return manifest


def _nonfinite(document: dict[str, Any]) -> dict[str, NonFinite] | None:
    if "nonfinite" not in document:
        return None
    leaves = {}
    for name, nan_blocks, infinite_blocks, was_finite in expect(list, document["nonfinite"]):
        leaf = NonFinite(count(nan_blocks), count(infinite_blocks), expect(bool, was_finite))
        leaves[expect(str, values.decode(name))] = leaf
    return leaves


def _payload(token: str, contents: Mapping[str, Any]) -> tuple[list[str], int | None]:
    writers, objects = expect(list, contents["writers"]), contents["objects"]
    if not writers or sum(count(writer["files"]) for writer in writers) > MAX_LEAVES:
        raise ValueError("an impossible number of files")
    found, size = ([names.objects_file(token)], count(objects[0])) if objects else ([], 0)
    for host, writer in enumerate(writers):
        found += [names.arrays_file(token, host, number) for number in range(writer["files"])]
        found += [names.index_file(token, host)] * (type(writer["index"]) is list)
        size += count(writer["bytes"])
    return found, size


def _payload_of_version_1(token: str, contents: Mapping[str, Any]) -> tuple[list[str], int | None]:
    sharded, objects = contents["sharded"], contents["objects"]
    others = {""}  # How a one-file checkpoint names itself.
    if objects is not None:
        others.add(_named(names.OBJECTS, objects))
    if sharded is not None:
        others |= {f"{_named(names.SHARDED, sharded)}/{n}" for n in ("manifest.ocdbt", "_METADATA")}
    files = {file["name"]: count(file["size"]) for file in expect(list, contents["files"])}
    found = [name if name in others else _named(names.ARRAYS, name) for name in files]
    return [name.partition("/")[0] for name in found], None if sharded else sum(files.values())


def _named(pattern: re.Pattern[str], name: Any) -> str:
    if not pattern.fullmatch(name):
        raise ValueError(f"the name {name!r}")
    return str(name)
