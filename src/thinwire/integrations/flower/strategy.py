"""The server's half: a wrapper that shows any averaging strategy whole models."""

from collections.abc import Iterable, Sequence
from logging import INFO
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvgM, Result, Strategy
from flwr.serverapp.strategy.fedopt import FedOpt

from thinwire.compress.rules import Rule
from thinwire.errors import InputError
from thinwire.integrations.flower.broadcast import Broadcast
from thinwire.integrations.flower.envelope import is_resend_request
from thinwire.integrations.flower.model import Model, exact_names, read_arrays, to_record
from thinwire.integrations.flower.sender import Sender
from thinwire.integrations.flower.session import Session
from thinwire.integrations.flower.traffic import layer_metrics

_TIMEOUT = 3600.0  # Flower's own default, in seconds.

# What "auto" means; docs/flower.md has the measurements. A residual delays an update, as a
# server's momentum does, and the two delays together cost accuracy.
_SAFE_RATIO, _SAFE_RATIO_WITH_MOMENTUM = 100, 20


class ThinwireStrategy(Strategy):
    """`ThinwireStrategy(FedAvg()).start(...)`, for clients that run `ThinwireMod`.

    `ratio` is the weights' size as float32 ÷ the coded bytes of each round's download, and
    `rule` chooses what goes in them. `exact` has shell patterns for further arrays that must
    not be approximated. The arrays that it returns are those that the clients hold.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        ratio: float | str = "auto",
        rule: Rule | str = "entropy",
        exact: Sequence[str] = (),
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(f"expected a strategy from flwr.serverapp.strategy, not {strategy!r}")
        if ratio == "auto":
            momentum = isinstance(strategy, FedOpt | FedAvgM)
            ratio = _SAFE_RATIO_WITH_MOMENTUM if momentum else _SAFE_RATIO
        self.strategy = strategy
        self._sender = Sender(ratio, rule)
        self._exact = [exact] if isinstance(exact, str) else list(exact)
        self._timeout = _TIMEOUT
        self._current: tuple[Session, Grid] | None = None

    @property
    def layers(self) -> list[str]:
        """The names of the compressed arrays, in the order of the per-layer metrics."""
        return list(self._running()[0].broadcast.model.coded)

    def checkpoint(self) -> ArrayRecord:
        """The model plus all that the server has yet to send. Resume with it as initial arrays."""
        return to_record(self._running()[0].broadcast.flushed().arrays)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = _TIMEOUT,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """As `Strategy.start`. A node that must be sent the model again gets `timeout` anew."""
        self._timeout = timeout
        self._begin(initial_arrays, grid)
        return super().start(grid, initial_arrays, num_rounds, timeout, *args, **kwargs)

    def summary(self) -> None:
        log(INFO, "\t├──> thinwire: ratio %g, %s", self._sender.ratio, self._sender.rule)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        wrap = self._begin(arrays, grid).wrap
        return [*map(wrap, self.strategy.configure_train(server_round, arrays, config, grid))]

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        wrap = self._begin(arrays, grid).wrap
        return [*map(wrap, self.strategy.configure_evaluate(server_round, arrays, config, grid))]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        session = self._running()[0]
        aggregate, metrics = self.strategy.aggregate_train(server_round, self._unwrap(replies))
        if aggregate is None:
            return None, metrics
        used = session.contributions
        sent = session.broadcast.publish(read_arrays(aggregate), [each.exact for each in used])
        session.commit()
        layers = layer_metrics(session.broadcast, sent, [each.update for each in used])
        merged = MetricRecord({**(metrics or {}), **session.traffic.metrics(), **layers})
        return session.published(), merged

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        metrics = self.strategy.aggregate_evaluate(server_round, self._unwrap(replies))
        if metrics is None:
            return None
        return MetricRecord({**metrics, **self._running()[0].traffic.metrics()})

    def _running(self) -> tuple[Session, Grid]:
        if self._current is None:
            raise InputError("the strategy has no model yet: call start() first")
        return self._current

    def _begin(self, arrays: ArrayRecord, grid: Grid) -> Session:
        if self._current is not None and self._current[0].has_published(arrays):
            session = self._current[0]
            session.begin()
        else:
            given = read_arrays(arrays)
            session = Session(
                Broadcast(Model(given, exact_names(given, self._exact)), self._sender)
            )
        self._current = session, grid
        return session

    def _unwrap(self, replies: Iterable[Message]) -> list[Message]:
        """Plain replies. A node that lost its state is asked once more, so it loses no round."""
        session, grid = self._running()
        plain = [session.unwrap(reply) for reply in replies]
        asking = {r.metadata.src_node_id: r for r in plain if is_resend_request(r)}
        again = {node: reply for node, reply in asking.items() if session.awaits(node)}
        if not again:
            return plain
        for node, reply in again.items():
            log(INFO, "Node %d: %s", node, reply.error.reason)
        second = grid.send_and_receive([*map(session.rewrap, again)], timeout=self._timeout)
        return [r for r in plain if not is_resend_request(r)] + [*map(session.unwrap, second)]
