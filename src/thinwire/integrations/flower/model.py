"""A model as both ends hold it: weights that move by coded updates, and arrays sent exactly."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
from flwr.app import Array, ArrayRecord

from thinwire.compress.entries import Blocks, Entries, Update, starts_of
from thinwire.errors import FrameError, InputError

Arrays = Mapping[str, np.ndarray]

# A client measures these afresh in each round, so a residual would hold the same change many
# times over and then overshoot, which takes a variance below zero.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")


def is_statistic(name: str) -> bool:
    """Whether this is the name of a normalisation layer's running mean or variance."""
    return any(word in name for word in _STATISTICS)


def exact_names(arrays: Arrays, patterns: Sequence[str]) -> list[str]:
    """The arrays that must not be approximated."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in arrays):
            raise InputError(f"exact has {pattern!r}, which matches no array of the model")
    return [
        name
        for name, array in arrays.items()
        if array.dtype.kind != "f"
        or is_statistic(name)
        or (name.isdigit() and array.ndim < 2)  # With no names, any vector may be a variance.
        or any(fnmatchcase(name, pattern) for pattern in patterns)
        or not np.isfinite(array).all()  # Such as an attention mask.
    ]


def read_arrays(record: ArrayRecord) -> dict[str, np.ndarray]:
    """A record's arrays. Flower loads them with pickles refused."""
    try:
        return {name: array.numpy() for name, array in record.items()}
    except (ValueError, TypeError, EOFError) as error:
        raise FrameError(f"an array cannot be read: {error}") from error


def to_record(arrays: Arrays) -> ArrayRecord:
    """The inverse of `read_arrays`."""
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


@dataclass(frozen=True)
class Model:
    """Named arrays, never changed in place. Those not in `exact` are the coded ones."""

    arrays: Arrays
    exact: Sequence[str]

    @cached_property
    def coded(self) -> list[str]:
        exact = set(self.exact)
        return [name for name in self.arrays if name not in exact]

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.whole([self.arrays[name].size for name in self.coded])

    @cached_property
    def digest(self) -> bytes:
        """Equal on two machines only if their models are, bit for bit."""
        digest = hashlib.sha256()
        for name, array in self.arrays.items():
            digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
            digest.update(array.tobytes())
        return digest.digest()[:8]

    def check_layout(self, arrays: Arrays) -> None:
        """Raise unless `arrays` have this model's names and shapes."""
        if odd := self.arrays.keys() ^ arrays.keys():
            raise InputError(f"only one of the model and its update has the array {min(odd)!r}")
        for name, old in self.arrays.items():
            if arrays[name].shape != old.shape:
                raise InputError(f"{name!r} has the shape {arrays[name].shape}, not {old.shape}")

    def change_to(self, arrays: Arrays) -> np.ndarray:
        """`arrays` less this model, for the coded arrays, end to end as float32."""
        change = np.empty(self.blocks.size, np.float32)
        for name, part in zip(self.coded, self._split(change), strict=True):
            old = self.arrays[name]
            with np.errstate(over="ignore"):
                wide = np.promote_types(old.dtype, np.float32)
                part[:] = np.subtract(arrays[name], old, dtype=wide).reshape(-1)
            if not np.isfinite(part).all():
                raise InputError(f"the update of {name!r} is not finite")
        return change

    def moved(self, updates: Iterable[Update], exact: Arrays) -> Model:
        """This model plus each update in turn, and with these exact arrays replaced.

        Single additions in a fixed order give the same bits on any processor.
        """
        copies = {name: np.array(self.arrays[name], order="C") for name in self.coded}
        flat = [copy.reshape(-1) for copy in copies.values()]
        for update in updates:
            if isinstance(update, Entries):
                for t, lo, hi in zip(update.tensor, update.start, update.start[1:], strict=False):
                    flat[t][update.index[lo:hi]] += update.value[lo:hi]
            else:
                for array, part in zip(flat, self._split(update), strict=True):
                    array += part
        return Model({**self.arrays, **copies, **exact}, self.exact)

    def changed_exact(self, arrays: Arrays) -> dict[str, np.ndarray]:
        """Those exact arrays that differ from this model's, in this model's types."""
        cast = {name: np.asarray(arrays[name], self.arrays[name].dtype) for name in self.exact}
        return {n: new for n, new in cast.items() if new.tobytes() != self.arrays[n].tobytes()}

    def pack_exact(self, arrays: Arrays, names: Collection[str]) -> bytes:
        """A bit for each exact array, set if it is in `names`, and then those arrays' bytes."""
        flags = np.packbits(np.array([name in names for name in self.exact], bool))
        return b"".join([flags.tobytes(), *(arrays[n].tobytes() for n in self.exact if n in names)])

    def unpack_exact(self, data: bytes) -> dict[str, np.ndarray]:
        """The inverse of `pack_exact`."""
        at = (len(self.exact) + 7) // 8
        flags = np.unpackbits(np.frombuffer(data[:at], np.uint8))
        like = {n: self.arrays[n] for n, flag in zip(self.exact, flags, strict=False) if flag}
        if len(data) != at + sum(old.nbytes for old in like.values()):
            raise FrameError(f"{len(data)} bytes of exact arrays do not fit this model")
        arrays = {}
        for name, old in like.items():
            arrays[name] = np.frombuffer(data, old.dtype, old.size, at).reshape(old.shape)
            at += old.nbytes
        return arrays

    def _split(self, flat: np.ndarray) -> list[np.ndarray]:
        return np.split(flat, starts_of(self.blocks.hi)[1:])[:-1]
