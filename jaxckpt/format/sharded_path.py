"""A path to the Orbax folder that Orbax and TensorStore take literally."""

import os
import re
import shutil
import tempfile
import weakref

from jaxckpt.errors import UnsupportedError
from jaxckpt.storage import Location

# Orbax takes brackets and wildcards for a pattern, and TensorStore a backslash for a slash.
_MISREAD = re.compile(r"[][*?\\]")


class ShardedPath:
    """`text` is valid while this object lives."""

    def __init__(self, folder: Location) -> None:
        # TensorStore refuses "..".
        self.text = os.path.realpath(folder.local_path) if folder.local_path else str(folder)
        is_misread = _MISREAD.search(self.text) is not None
        if folder.local_path and is_misread:
            links = tempfile.mkdtemp(prefix="jaxckpt-")
            weakref.finalize(self, shutil.rmtree, links, ignore_errors=True)
            os.symlink(self.text, f"{links}/shards")
            self.text = f"{links}/shards"
        elif is_misread or not self.text.startswith(("/", "gs://")):
            raise UnsupportedError(
                "Arrays that are sharded across hosts need a mounted folder, or a gs:// one with "
                f"no brackets or wildcards in its name, and {folder.parent} is neither. Save with "
                "gather=True, which works on any storage."
            )
