"""Handing arrays to worker processes without a copy for each."""

from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any

import numpy as np

_BUFFERS = "_shared_buffers"


class SharedWithWorkers:
    """For frozen objects whose attributes include flat arrays.

    A forked worker shares its parent's arrays as they are. A spawned one (macOS, Windows, and
    Python 3.14 anywhere) gets them pickled, so for it they are put into shared memory, once.
    Any other pickle is an ordinary one.
    """

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state = {name: value for name, value in vars(self).items() if name != _BUFFERS}
        if get_spawning_popen() is None:
            return state, {}
        if _BUFFERS not in vars(self):
            arrays = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
            vars(self)[_BUFFERS] = {name: _share(array) for name, array in arrays.items()}
        buffers = vars(self)[_BUFFERS]
        return {name: value for name, value in state.items() if name not in buffers}, buffers

    def __setstate__(self, pickled: tuple[dict[str, Any], dict[str, Any]]) -> None:
        state, buffers = pickled
        vars(self).update(state)
        vars(self).update({name: _view(*shared) for name, shared in buffers.items()})


def _share(array: np.ndarray) -> tuple[BufferWrapper, np.dtype]:
    # The memory behind RawArray, which itself cannot be made while a pickle is being written.
    buffer = BufferWrapper(array.nbytes)
    _view(buffer, array.dtype)[:] = array
    return buffer, array.dtype


def _view(buffer: BufferWrapper, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(buffer.create_memoryview(), dtype)
