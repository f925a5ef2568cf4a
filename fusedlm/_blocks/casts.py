"""The buffers in which a layer's weights stay cast to FP8 from call to call.

C compares a fingerprint before it reads a cast, so nothing here needs to know when a weight changes. This sees that a
buffer serves one layout, one stream and one call at a time. A call that is given none casts afresh, to the same bits.
"""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedlm._compat.torch import stream_of
from fusedlm._ops.torch_library import is_capturing


class Casts:
    def __init__(self) -> None:
        self.most_bytes = 0  # that the buffers may take together
        self.buffers: dict[Hashable, Tensor] = {}
        self.awaits_backward = False  # each backward pass clears this
        self._readers: dict[Hashable, Any] = {}  # weakly: what the pass that last had each buffer saved
        self._lock = threading.Lock()

    def held_bytes(self) -> int:
        return sum(map(len, [*self.buffers.values()]))

    def free(self) -> None:
        self.most_bytes = 0
        self.buffers.clear()

    @contextlib.contextmanager
    def lent(self, layout: Hashable, size: int, x: Tensor, saved: Tensor | None, backward: bool) -> Iterator[Any]:
        """Gives the arguments for one call into C.

        A backward pass skips the fingerprint if `saved` shows that its own forward pass had the buffer last.
        """
        # A graph would outlive the buffer, and be replayed on any stream.
        if is_capturing() or not self._lock.acquire(blocking=False):
            yield {}
            return
        try:
            key, storage = (layout, stream_of(x)), None if saved is None else saved.untyped_storage()
            if (buffer := self.buffers.get(key)) is None:
                if size + self.held_bytes() > self.most_bytes:
                    self.buffers.clear()
                self._readers.clear()
                buffer = self.buffers[key] = x.new_zeros(size, dtype=torch.uint8)
            reader, self._readers[key] = self._readers.get(key), None if storage is None else weakref.ref(storage)
            is_own = reader is not None and reader() is storage
            yield {"casts": buffer, "trusts_casts": is_own} if backward else {"casts": buffer}
        except BaseException:  # C may have entered a fingerprint, and not made its cast
            self.buffers.clear()
            raise
        finally:
            self._lock.release()
