"""On a CPU, oneDNN keeps code for its last 1,024 shapes, which fills most of a gigabyte as batches change size."""

import os

SHAPES = 256


def bound_cpu_caches() -> None:
    """For a process that is Stretto's own, before its first product."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's, and torch's in front of it
        os.environ.setdefault(cache, str(SHAPES))
