from tests.guarantees.conftest import free_syncs, writes

__all__ = ["free_syncs", "writes"]
