"""The transport over TCP. Each node listens on one port and dials all the others.

A pair that is connected both ways uses the connection that its lower node dialled, so a node
that can only dial out takes part like any other.
"""

import socket
import struct
import sys
from contextlib import ExitStack, suppress

import zmq
from zmq.utils import z85

from thinwire.errors import InputError, ThinwireError
from thinwire.net import addresses
from thinwire.net.transport import MAX_FRAME, Endpoint
from thinwire.net.trust import curve_pair

_IDENTITY = struct.Struct("<c16sHH")  # ZeroMQ reserves identities that begin with a zero.
_BURST = 64  # Frames read from one socket before the others have their turn.
_NOW, _MORE_NOW = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_FILES_A_PEER = 4  # Two connections, and one or two for the DEALER itself.
_OTHER_FILES = 192


class _Waker:
    """Ends a poll from another thread. Windows can poll only sockets, so it is a pair of them."""

    def __init__(self) -> None:
        self._writer, self.reader = socket.socketpair()
        self._writer.setblocking(False)
        if self._writer.family in (socket.AF_INET, socket.AF_INET6):  # There, the pair is TCP.
            self._writer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def wake(self) -> None:
        with suppress(OSError):  # Closed, or already full of wake-ups.
            self._writer.send(b"\0")

    def close(self) -> None:
        self._writer.close()
        self.reader.close()


class _Curve:
    """Encrypts a node's sockets, and admits only those clients that have the run's key."""

    def __init__(self, key: bytes, run: bytes, zap: zmq.Socket) -> None:
        self._key, self._run, self.zap = key, run, zap
        self._client = curve_pair(key, run, "client")
        zap.bind("inproc://zeromq.zap.01")

    def _server(self, node: int) -> tuple[bytes, bytes]:
        return curve_pair(self._key, self._run, f"server {node}")

    def serve(self, router: zmq.Socket, node: int) -> None:
        router.curve_server, router.curve_secretkey = 1, self._server(node)[1]

    def dial(self, dealer: zmq.Socket, peer: int) -> None:
        dealer.curve_publickey, dealer.curve_secretkey = self._client
        dealer.curve_serverkey = self._server(peer)[0]

    def admit(self) -> None:
        """Answer ZeroMQ's question (RFC 27) whether a client's public key may connect."""
        version, request, *_, public = self.zap.recv_multipart()
        known = public == z85.decode(self._client[0])
        self.zap.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])


class ZeroMQTransport:
    """A `Transport` on one ROUTER socket and a DEALER for each peer."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._dealers: dict[int, zmq.Socket] = {}
        self._peers: dict[zmq.Socket | bytes, int] = {}  # By our DEALER, and by their identity.
        _allow_files(_OTHER_FILES + _FILES_A_PEER * endpoint.nodes)
        with ExitStack() as undo:
            self._waker, self._poller = _Waker(), zmq.Poller()
            undo.callback(self._waker.close)
            self._poller.register(self._waker.reader.fileno(), zmq.POLLIN)
            self._context = zmq.Context()
            undo.callback(self._context.destroy, linger=200)  # For the last frames to leave.
            self._router = self._socket(zmq.ROUTER)
            self._router.router_mandatory = self._router.router_handover = 1
            self._router.backlog = max(endpoint.nodes, 100)  # All peers dial at once.
            self._curve: _Curve | None = None
            if endpoint.key is not None:
                self._curve = _Curve(endpoint.key, endpoint.run, self._socket(zmq.REP))
                self._curve.serve(self._router, endpoint.node)
            self.address, port = self._bind()
            addresses.ports_in_use.add(port)
            undo.callback(addresses.ports_in_use.discard, port)
            self._undo = undo.pop_all()

    def _socket(self, kind: int) -> zmq.Socket:
        made = self._context.socket(kind)
        timeout_ms = min(1000 * self._endpoint.timeout, 1e9)
        made.linger = 0
        made.sndhwm = made.rcvhwm = 0  # At the mark a ROUTER refuses frames. Rounds bound ours.
        made.maxmsgsize = MAX_FRAME + 64  # With room for CURVE's nonce and tag.
        # TCP keeps a dead connection for minutes. A fresh one finds a mended path sooner.
        made.heartbeat_ivl = int(max(timeout_ms / 8, 100))
        made.heartbeat_timeout = int(max(timeout_ms / 3, 700))
        made.connect_timeout = int(max(timeout_ms / 10, 300))
        made.handshake_ivl = int(min(max(timeout_ms / 3, 2000), 30_000))
        self._poller.register(made, zmq.POLLIN)
        return made

    def _bind(self) -> tuple[str, int]:
        """The address that others should dial, and the port on which this node listens."""
        host, local = self._endpoint.host, self._endpoint.local
        public, public_port = ("", 0) if local else addresses.public_address()
        # A machine that reaches the master on loopback is the master, on an interface unknown.
        everywhere = not local and bool(public or addresses.is_loopback(host))
        self._router.ipv6 = int(everywhere or ":" in host)  # With *, it takes IPv4 too.
        port = addresses.chosen_port()
        try:
            self._router.bind("tcp://" + addresses.joined("*" if everywhere else host, port or "*"))
        except zmq.ZMQError as error:
            raise InputError(
                f"cannot listen on port {port} of {host}: {error.strerror}. "
                "Set THINWIRE_PORT to a free one."
            ) from None
        port = int(self._router.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        return addresses.joined(public if everywhere else host, public_port or port), port

    def _identity(self, source: int, target: int) -> bytes:
        return _IDENTITY.pack(b"t", self._endpoint.run, source, target)

    def dial(self, peer: int, address: str) -> None:
        host, _, port = address.rpartition(":")
        host = host.strip("[]")
        dealer = self._dealers[peer] = self._socket(zmq.DEALER)
        dealer.immediate = 1  # So that a send fails while there is no connection.
        dealer.routing_id = self._identity(self._endpoint.node, peer)
        dealer.ipv6 = int(addresses.needs_ipv6(host, self._endpoint.host))
        if self._curve is not None:
            self._curve.dial(dealer, peer)
        self._peers[dealer] = self._peers[self._identity(peer, self._endpoint.node)] = peer
        with suppress(zmq.ZMQError):  # The peer may yet dial us; if not, the pair is named.
            dealer.connect("tcp://" + addresses.joined(host, port))

    def hang_up(self, peer: int) -> None:
        dealer = self._dealers.pop(peer)
        self._poller.unregister(dealer)
        dealer.close()

    def send(self, peer: int, frame: bytes) -> bool:
        if self._endpoint.node < peer:
            return self._send_dialled(peer, frame) or self._send_answered(peer, frame)
        return self._send_answered(peer, frame) or self._send_dialled(peer, frame)

    def _send_dialled(self, peer: int, frame: bytes) -> bool:
        try:
            self._dealers[peer].send(frame, _NOW, copy=len(frame) < zmq.COPY_THRESHOLD)
        except KeyError, zmq.Again:
            return False
        return True

    def _send_answered(self, peer: int, frame: bytes) -> bool:
        try:
            self._router.send(self._identity(peer, self._endpoint.node), _MORE_NOW)
        except zmq.ZMQError:
            return False
        self._router.send(frame, _NOW, copy=len(frame) < zmq.COPY_THRESHOLD)
        return True

    def receive(self, seconds: float) -> list[tuple[int, bytes]]:
        frames: list[tuple[int, bytes]] = []
        for ready, _ in self._poller.poll(int(1000 * seconds)):
            if isinstance(ready, int):
                self._waker.reader.recv(4096)
            elif self._curve is not None and ready is self._curve.zap:
                self._curve.admit()
            else:
                self._read(ready, frames)
        return frames

    def _read(self, ready: zmq.Socket, frames: list[tuple[int, bytes]]) -> None:
        # recv_multipart costs several times as much, as it asks after each part if more follow.
        recv, peers = ready.recv, self._peers
        dialled = peers.get(ready)
        try:
            for _ in range(_BURST):
                peer = peers.get(recv(_NOW)) if dialled is None else dialled
                if peer is not None:
                    frames.append((peer, recv(_NOW)))
        except zmq.Again:
            return

    def wake(self) -> None:
        self._waker.wake()

    def close(self) -> None:
        self._undo.close()


def _allow_files(count: int) -> None:
    """Raise this process's limit of open files, which is 256 on a Mac and 1,024 on most Linux."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
        except ValueError, OSError:
            raise ThinwireError(
                f"a run of this size needs {count} open files in each process, but the limit is "
                f"{hard}: raise it with ulimit -n"
            ) from None
