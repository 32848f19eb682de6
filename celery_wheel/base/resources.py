"""What a process has to work with, as nodes and workers report it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """A process's CPU and memory. Shares are of the container's limits if it has any, or else of the host's."""

    cpus: float = 1.0
    """Cores that the process may use. A quota can make it a fraction."""
    cpu: float = 0.0
    """The share of those cores in use by anything, from 0 to 1."""
    memory: float = 0.0
    """The share of memory in use by anything, from 0 to 1."""
    process_cpu: float = 0.0
    """Cores in use by this process."""
    cpu_wait: float = 0.0
    """Seconds a second that its threads were ready to run but had no core. Only Linux tells."""
    rss_bytes: int = 0
