"""This rank's copy of the trained weights: x, e and the lead behind the model's own tensors.

The model's tensor w holds the view x + α·e while it trains, and x (α = 0) while it is saved or
scored. Anything else that it holds is the loop's own write, and stays until `absorb`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch

from thinwire.compress.entries import Blocks, Update
from thinwire.compress.residual import Residual
from thinwire.errors import ThinwireError
from thinwire.weights.atomic import commit
from thinwire.weights.backends import passes_for
from thinwire.weights.backends.passes import GAIN, KEEP, Write
from thinwire.weights.pieces import checksum, pieces, sample, storage_of
from thinwire.weights.writes import Comparison, view

_SAMPLE = 256  # Weights of each tensor, from which its movement is estimated.
_FEW = 4  # Tensors that are quicker to compare one by one than in a pass over all.

type Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
type Entry = Mapping[str, Any]


class NotFinite(ThinwireError):
    """A tensor's change was NaN or infinite. It has been left out."""


class Clears(Enum):
    """How much of a tensor's residual a claimed write makes obsolete."""

    NOTHING, WRITTEN, ALL = range(3)


class Replica:
    """Tensors are numbered in the order in which they joined.

    Every method may be called again after an exception, and then loses and doubles nothing.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], alpha: float) -> None:
        self.names, self._alpha = list(tensors), alpha
        self.weights = [storage_of(tensor) for tensor in tensors.values()]
        self.edits = np.zeros(len(self.names), np.int64)
        """For each tensor, the steps before which the loop wrote to it. After the first, it shows
        its whole residual (α = 1), as only so can the model keep what is written."""
        self.claims: dict[int, torch.Tensor] = {}
        """The x from before a write that was taken to be the same on all ranks: see `absorb`."""
        self.spare: dict[str, torch.Tensor] = {}
        """Saved residuals of tensors that are not being trained yet."""
        self._expected: dict[int, int] = {}  # Checksums of weights that a loaded state awaits.
        self._passes = passes_for(self.weights)
        self._passes.alpha[:] = alpha
        for x, w in zip(self._passes.x, self.weights, strict=True):
            x.copy_(w)
        self._origins = [_some(x) for x in self._passes.x]  # Where their movement is measured from.

    # A round's work.

    @property
    def residual(self) -> Residual:
        return self._passes.residual

    def holding(self) -> np.ndarray:
        """Coefficients that pass a change straight to e, and leave the lead as it is."""
        coefficients = np.zeros((len(self.names), 4), np.float32)
        coefficients[:, GAIN] = coefficients[:, KEEP] = 1
        return coefficients

    def accumulate(self, coefficients: np.ndarray) -> float:
        """Move the optimizer's change into e. Returns its product with the lead before it."""
        (failed,) = self._passes.accumulate(coefficients).nonzero()
        if len(failed):
            raise NotFinite(self.names[failed[0]])
        return self._passes.persistence

    def add(
        self, updates: Iterable[tuple[Update, float]], blocks: Blocks, shared: bool
    ) -> Iterator[Write]:
        """The writes that add each update times its scale to x, or else to e."""
        return self._passes.add(updates, blocks, shared)

    def drain(self, blocks: Blocks, out: np.ndarray) -> Iterator[Write]:
        """The writes that move all of e in these blocks to `out`."""
        return self._passes.drain(blocks, out)

    @property
    def on_host(self) -> bool:
        return self._passes.on_host

    @property
    def queued_seconds(self) -> float:
        """The time so far for which the passes waited for work that was not theirs."""
        return self._passes.queued_seconds

    def dense_dtype(self, blocks: Blocks) -> Any:
        return self._passes.dense_dtype(blocks)

    def checksum(self) -> int:
        return self._passes.checksum()

    def shared(self, t: int) -> torch.Tensor:
        """x itself, to be read."""
        return self._passes.x[t]

    def sample(self, tensors: Iterable[int], count: int) -> np.ndarray:
        """Some values of x, at places that are the same on all ranks."""
        return sample([self._passes.x[t] for t in tensors], count)

    def movement(self) -> float:
        """About the squared distance that x has come in training."""
        pairs = zip(self._passes.x, self._origins, strict=True)
        return float(
            sum(x.numel() * (_some(x) - old).square().mean() for x, old in pairs if x.numel())
        )

    def owed(self, t: int, lo: int, hi: int) -> np.ndarray:
        """A part of e, on the host."""
        return self._passes.e[t].view(-1)[lo:hi].cpu().numpy()

    # What the model holds.

    @property
    def showing(self) -> np.ndarray:
        """For each tensor, whether it was last given x, and not the view."""
        return self._passes.alpha == 0

    def _own_alphas(self) -> np.ndarray:
        return np.where(self.edits > 0, 1, self._alpha)

    def compare(self, t: int, alpha: float | None = None) -> Comparison:
        """Tensor t beside the view at `alpha`: by default, beside what it was last given."""
        passes = self._passes
        alpha = passes.alpha[t] if alpha is None else alpha
        return Comparison(self.weights[t], passes.x[t], passes.e[t], float(alpha))

    def written(self, tensors: Collection[int] | None = None, undone: bool = True) -> list[int]:
        """Those that hold the loop's own values. With `undone`, a return to x is no write."""
        if tensors is None or len(tensors) > _FEW:
            edited = set(self._passes.edited().nonzero()[0].tolist())
            tensors = sorted(edited if tensors is None else edited.intersection(tensors))
        return [t for t in tensors if not self._holds_ours(t, undone)]

    def _holds_ours(self, t: int, undone: bool) -> bool:
        passes = self._passes
        if t in self._expected and checksum([self.weights[t]]) == self._expected[t]:
            passes.x[t].copy_(self.weights[t])
            passes.alpha[t] = 0
            self._origins[t] = _some(passes.x[t])
            del self._expected[t]
        own = 1 if self.edits[t] else self._alpha
        for alpha in dict.fromkeys([passes.alpha[t], own, self._alpha, 0 if undone else own]):
            if self.compare(t, alpha).is_equal():
                passes.alpha[t] = alpha
                return True
        if self.compare(t).is_rounding():
            self._change(t, lambda w, shown, x, e, lead: (x, e + (w - shown).to(e), lead))
            return True
        return False

    def show(self, shared: bool, tensors: Collection[int] | None = None) -> None:
        """Give these tensors x, or else the view. What the loop has written stays."""
        wanted = np.zeros(len(self.names)) if shared else self._own_alphas()
        self._switch(
            wanted, range(len(wanted)) if tensors is None else tensors, self.written(tensors)
        )

    def _switch(
        self, wanted: np.ndarray, tensors: Iterable[int], but: Collection[int] = ()
    ) -> None:
        differing = set(np.flatnonzero(self._passes.alpha != wanted).tolist())
        if due := sorted(differing.intersection(tensors).difference(but)):
            self._passes.alpha[due] = wanted[due]
            self._passes.show(due)

    def resume(self) -> None:
        """Give the view to all that show x. No tensor may hold a write."""
        if np.count_nonzero(self._passes.alpha != self._alpha) or np.count_nonzero(self.edits):
            self._switch(self._own_alphas(), range(len(self.names)))

    def _change(self, t: int, new: Callable[..., Triple]) -> None:
        """Set x, e and the lead to `new(w, shown, x, e, lead)`, and w to their view."""
        passes = self._passes
        alpha = float(passes.alpha[t])
        for w, *old in pieces(self.weights[t], passes.x[t], passes.e[t], passes.lead[t]):
            x, e, lead = new(w, view(old[0], old[1], alpha, w), *old)
            commit(partial(torch.foreach.copy_, [*old, w], [x, e, lead, view(x, e, alpha, w)]))

    # The loop's writes.

    def absorb(self, written: Iterable[int], claimed: Mapping[int, Clears]) -> None:
        """Take in these writes, and give every tensor its view.

        A write goes into the residual, and so to the others in time. One that all ranks are likely
        to have made, such as a load, is `claimed` instead: it becomes x at once. The next round
        tells whether they did; see `settle`.
        """
        for t in written:
            if not all(w.isfinite().all() for (w,) in pieces(self.weights[t])):
                self._passes.show([t])
                raise NotFinite(self.names[t])
            if t in claimed:
                self.claims.setdefault(t, self._passes.x[t].clone())
                self._change(t, partial(_claiming, claimed[t]))
                self._origins[t] = _some(self._passes.x[t])
            else:
                self._change(t, _owing)
                self.edits[t] += 1
        self._expected = {}
        self.resume()

    def settle(self, agreed: Collection[int]) -> None:
        """Keep the claims that all ranks made alike, and turn the others into residuals."""
        passes = self._passes
        for t, before in list(self.claims.items()):
            if t not in agreed:
                alpha = float(passes.alpha[t])
                for w, x, e, old in pieces(self.weights[t], passes.x[t], passes.e[t], before):
                    owed = e + (x - old)
                    commit(
                        partial(
                            torch.foreach.copy_, [x, e, w], [old, owed, view(old, owed, alpha, w)]
                        )
                    )
                self.edits[t] += 1
                self._switch(self._own_alphas(), [t])
            del self.claims[t]

    # Other tensors.

    def rebind(self, weights: Mapping[int, torch.Tensor]) -> None:
        """The model now keeps these tensors elsewhere, and perhaps in another type."""
        new = [storage_of(weights[t]) if t in weights else w for t, w in enumerate(self.weights)]
        if any(_kind(new[t]) != _kind(self.weights[t]) for t in weights):
            vars(self).update(weights=new, _passes=self._rebuilt(new))
            return
        for t in weights:
            self._passes.rebind(t, new[t])
        self.weights = new

    def extend(
        self, tensors: Mapping[str, torch.Tensor], before: Mapping[str, torch.Tensor]
    ) -> None:
        """Take on more tensors. What one has moved since it was `before` becomes its residual."""
        weights = [*self.weights, *map(storage_of, tensors.values())]
        passes, known, views = self._rebuilt(weights), len(self.names), []
        for t, name in enumerate(tensors, known):
            x, e, passes.alpha[t] = passes.x[t], passes.e[t], self._alpha
            x.copy_(storage_of(before.get(name, weights[t])))
            e.copy_(weights[t].to(x) - x)
            if name in self.spare:
                e += self.spare[name].to(e)
            views.append(view(x, e, self._alpha, weights[t]))
        passes.residual.measure()
        grown = {"names": [*self.names, *tensors], "weights": weights, "_passes": passes}
        grown["_origins"] = [*self._origins, *map(_some, passes.x[known:])]
        grown["edits"] = np.pad(self.edits, (0, len(tensors)))
        grown["spare"] = {name: e for name, e in self.spare.items() if name not in tensors}
        commit(
            partial(torch.foreach.copy_, weights[known:], views), partial(vars(self).update, grown)
        )

    def _rebuilt(self, weights: Sequence[torch.Tensor]) -> Any:
        old, new = self._passes, passes_for(weights)
        new.alpha[: len(old.alpha)] = old.alpha
        for t in range(len(old.alpha)):
            torch.foreach.copy_(
                [new.x[t], new.e[t], new.lead[t]], [old.x[t], old.e[t], old.lead[t]]
            )
        return new

    def align(
        self, tensors: Sequence[int], broadcast: Callable[[list[torch.Tensor]], None]
    ) -> None:
        """Let `broadcast` overwrite x of these tensors."""
        broadcast([self._passes.x[t] for t in tensors])
        self._passes.show(tensors)
        for t in tensors:
            self._origins[t] = _some(self._passes.x[t])

    # Gradients, for which α is 0 and x is the mean that comes back.

    def deposit(self, tensors: Sequence[int], gradients: Sequence[torch.Tensor]) -> None:
        torch.foreach.add_([self._passes.e[t] for t in tensors], list(gradients))

    def clear(self, residual: bool) -> None:
        """Set x to zero, and perhaps e too."""
        torch.foreach.zero_([*self._passes.x, *(self._passes.e if residual else ())])

    # Saving, loading and finishing.

    def entry(self, t: int, copy: bool) -> dict[str, Any]:
        """A tensor's part of a saved state."""
        passes, w = self._passes, self.weights[t]
        exact = not copy and w.dtype == passes.x[t].dtype and self.compare(t, 0).is_equal()
        parts = {
            "shared": w if exact else passes.x[t],
            "residual": passes.e[t],
            "lead": passes.lead[t],
        }
        if copy:
            parts = {key: part.to("cpu", copy=True) for key, part in parts.items()}
        parts["origin"] = self._origins[t]
        return parts | {"edits": int(self.edits[t]), "checksum": checksum([passes.x[t]], w.dtype)}

    def restore(
        self,
        t: int,
        common: Entry,
        own: Entry | None,
        owe: Callable[[torch.Tensor], None],
        loaded: bool,
    ) -> None:
        """Set x from `common`, and e and the lead from `own`, to which `owe` adds any more.

        If the model was `loaded` with other values than x, they stay, as the loop's write.
        """
        passes, w = self._passes, self.weights[t]
        x, e, lead = passes.x[t], passes.e[t], passes.lead[t]
        if "shared" in common:
            x.copy_(common["shared"])
        elif loaded:
            x.copy_(w)
        elif "checksum" in common:
            self._expected[t] = common["checksum"]
        e.zero_()
        lead.zero_()
        if own is not None:
            for part, held, residual, ahead in pieces(e, lead, own["residual"], own["lead"]):
                held.copy_(ahead)  # It may be rounded, and e - lead must stay as it was saved.
                part.copy_(residual.to(part) + (held.to(part) - ahead.to(part)))
        owe(e)
        self.edits[t] = max(self.edits[t], common.get("edits", 0))
        passes.alpha[t] = self._own_alphas()[t]
        self._origins[t] = common["origin"].to("cpu", copy=True) if "origin" in common else _some(x)
        self.claims.pop(t, None)
        roundings = dict.fromkeys([w.dtype, torch.bfloat16, torch.float16])
        if not loaded or any(
            all(torch.equal(a, b.to(kind).to(a)) for a, b in pieces(w, x)) for kind in roundings
        ):
            passes.show([t])

    def drop_lead(self, tensors: Sequence[int]) -> None:
        """Take back what ran ahead, so that e is just what these tensors owe."""
        for t in tensors:
            self._change(t, lambda w, _, x, e, lead: (x, e - lead, torch.zeros_like(lead)))

    def own_result(self, t: int) -> torch.Tensor:
        """Where this rank's own updates have taken a tensor."""
        passes = self._passes
        return (passes.x[t] + (passes.e[t] - passes.lead[t])).to(self.weights[t])

    def conclude(self, final: Mapping[int, torch.Tensor]) -> None:
        """Leave x in the model, or else these values, and free the memory."""
        for t, w in enumerate(self.weights):
            w.copy_(final.get(t, self._passes.x[t]))
        del self._passes


def _owing(
    w: torch.Tensor, shown: torch.Tensor, x: torch.Tensor, e: torch.Tensor, lead: torch.Tensor
) -> Triple:
    return x, torch.where((w != shown).to(e.device), w.to(e) - x, e - lead), torch.zeros_like(lead)


def _claiming(
    clears: Clears,
    w: torch.Tensor,
    shown: torch.Tensor,
    x: torch.Tensor,
    e: torch.Tensor,
    lead: torch.Tensor,
) -> Triple:
    kept = (w == shown).to(e.device) if clears is Clears.WRITTEN else clears is Clears.NOTHING
    return w.to(x), e * kept, lead * kept


def _some(x: torch.Tensor) -> torch.Tensor:
    """A copy of evenly spaced values. The odd spacing keeps them out of one column."""
    return x.view(-1)[:: x.numel() // _SAMPLE | 1].to("cpu", torch.float32, copy=True)


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.stride()
