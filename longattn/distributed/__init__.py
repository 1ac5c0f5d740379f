"""Window attention on a sequence that is split across the ranks of a process group."""

from longattn.distributed._attention import attention

__all__ = ["attention"]
