"""The handle that `attach` and `register` return."""

import secrets
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Protocol

from torch import nn

from thinwire.net.collective import Group
from thinwire.route.plan import Plan
from thinwire.route.topology import Topology
from thinwire.sync.member import Member
from thinwire.sync.state import State, States


class Method(Protocol):
    """A way to keep a model in step: by its updates, by its gradients, or not at all."""

    @property
    def member(self) -> Member | None:
        """This rank's place in the run. A lone process has none."""

    @property
    def finished(self) -> bool: ...

    def finish(self) -> None: ...

    def abandon(self, error: BaseException) -> None:
        """Tell the other ranks that this one has stopped, and release everything."""

    def skip(self) -> None: ...

    def shared(self) -> AbstractContextManager[None]: ...

    def stats(self, detail: bool) -> dict[str, Any]: ...

    def state_dict(self, copy: bool) -> State: ...

    def load_state_dict(self, state: States) -> None: ...


class Sync:
    """Keeps one model in step with the other ranks' copies of it."""

    def __init__(self, model: nn.Module, method: Method) -> None:
        self.model, self._method = model, method
        self.group: Group | None = method.member.group if method.member else None
        self.rank = self.group.node if self.group else 0
        self.world_size = self.group.size if self.group else 1
        self.run = method.member.run if method.member else secrets.token_hex(4)
        """The same on all ranks, and new with each start."""

    @property
    def finished(self) -> bool:
        return self._method.finished

    def finish(self) -> None:
        """Deliver what is left, make all ranks bit-identical, and remove the hooks.

        Every rank calls it. One that gets here early goes on relaying until all have.
        """
        self._method.finish()

    def skip(self) -> None:
        """Say that this rank makes no update for this pass, while others may."""
        self._method.skip()

    def shared(self) -> AbstractContextManager[None]:
        """Inside, the model holds the weights that all ranks share. One rank may do this alone."""
        return self._method.shared()

    def stats(self, detail: bool = True) -> dict[str, Any]:
        """What this rank has measured. Without `detail`, only the totals, which is quicker."""
        return self._method.stats(detail)

    def routes(self) -> tuple[Topology, Plan]:
        """The network, as it was given or measured, and the plan in force. It needs peers."""
        member = self._method.member
        assert member is not None
        config = member.rounds.config
        return member.rounds.exchange.network, getattr(config.routes, config.pattern)

    def state_dict(self, copy: bool = True) -> State:
        """This rank's part of a checkpoint. Without `copy`, save it before training goes on."""
        return self._method.state_dict(copy)

    def load_state_dict(self, state: States) -> None:
        """Go on from a saved state.

        Residuals are taken only from this rank's own state, so that every rank can load rank
        0's file. To take on those of ranks that are gone, pass a list: all of them are kept.
        """
        self._method.load_state_dict(state)

    def __enter__(self) -> Sync:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None:
            return self._method.abandon(error)
        try:
            self.finish()
        except BaseException as late:
            self._method.abandon(late)
            raise
