"""Settings for the whole process, which only the commands and the server may choose for their users."""

import ctypes
import os
import platform

ONEDNN_SHAPES = 256  # that it keeps code for. Its default of 1,024 fills most of a gigabyte as batches change size
M_TOP_PAD, M_MMAP_THRESHOLD = -2, -3  # glibc's malloc.h


def configure_host_memory() -> None:
    """Call before the first product. Whatever the environment has set stays."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's, and torch's in front of it
        os.environ.setdefault(cache, str(ONEDNN_SHAPES))
    # glibc gives each layer's activations back to the system, and the next layer then faults the pages in again.
    if platform.libc_ver()[0] == "glibc" and not os.environ.keys() & {"MALLOC_TOP_PAD_", "MALLOC_MMAP_THRESHOLD_"}:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TOP_PAD, 64 << 20)
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
