from jaxckpt.storage.local import LocalLocation


class WithoutAppend(LocalLocation):
    """Real files that, like a bucket, can be reached only through the storage interface."""

    local_path = None

    def __truediv__(self, name):
        return WithoutAppend(f"{self}/{name}")


def like_a_bucket(folder):
    return WithoutAppend(str(folder))
