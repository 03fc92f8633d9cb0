"""Times the links for one round now and then, so that the leader can follow their rates."""

from thinwire.net.mesh import Mesh


class LinkTimer:
    """One rank's. Timing a round doubles its frames, so it is done only on request."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._running, self._epoch = mesh, False, -1

    def turn(self, wanted: bool, ratio_epoch: int) -> float | None:
        """Before a round: time it if that is `wanted`, and the links are free to be timed.

        Returns the seconds of the busiest link in the last timed round, once they are known,
        unless the ratio has been set again since.
        """
        busy = self._mesh.stop_timing() if self._running else None
        if busy is not None:
            self._running = False
        current = self._epoch == ratio_epoch
        if wanted and not self._running:
            self._mesh.start_timing()
            self._running, self._epoch = True, ratio_epoch
        return busy if current else None
