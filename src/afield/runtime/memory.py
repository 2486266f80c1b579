"""Recognising exhausted memory, which PyTorch reports in several ways."""

import errno
import re

_EXHAUSTED = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|ALLOC_FAILED"
    r"|can't start new thread",
    re.IGNORECASE,
)

OUT_OF_MEMORY = (
    "Ran out of memory. Close other programs and give the same command again, or use a "
    "smaller --batch-size, --image-size or --backbone (in another --out, or with --overwrite)."
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that the host's or a GPU's memory has run out."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    stated = isinstance(error, RuntimeError) and _EXHAUSTED.search(str(error))
    return isinstance(error, MemoryError) or bool(stated)
