"""Agreement between hosts, and preemption."""

from jaxckpt.cluster.agreement import Cluster
from jaxckpt.cluster.client import job_size

__all__ = ["Cluster", "job_size"]
