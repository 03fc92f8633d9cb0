"""Finds the parameters that the loop can reach through another tensor, where no gate would see."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch

from thinwire.hooks.gate import unseen


class Aliases:
    """Counts the tensors on each parameter's storage, less those that we know of."""

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []
        self._handles: list[int] = []
        self._ours = self._known = np.zeros(0, np.int64)

    def follow(self, parameters: Sequence[torch.Tensor], bind: Callable[[], object]) -> None:
        """Watch these. `bind` makes our own aliases of them, in place of any from before."""
        ours = dict(zip(self._handles, self._ours.tolist(), strict=True))
        storages = [unseen(torch.Tensor.untyped_storage, p) for p in parameters]
        handles = [storage._cdata for storage in storages]
        before = _counts(handles)
        bind()
        made = _counts(handles) - before + [ours.get(handle, 0) for handle in handles]
        sharing = Counter(handles)
        known = made + [sharing[handle] + 1 for handle in handles]  # And the storage's own object.
        vars(self).update(_storages=storages, _handles=handles, _ours=made, _known=known)

    def foreign(self, lent: Sequence[int]) -> list[int]:
        """The numbers of those with other aliases. `lent` has one for each alias that is gated."""
        counts = _counts(self._handles) - self._known
        if lent:
            gated = Counter(self._handles[t] for t in lent)
            counts -= [gated[handle] for handle in self._handles]
        return (counts > 0).nonzero()[0].tolist()


def _counts(handles: Sequence[int]) -> np.ndarray:
    return np.fromiter(map(torch._C._storage_Use_Count, handles), np.int64, len(handles))
