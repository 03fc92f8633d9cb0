"""The transport over TCP. Each node listens on one port and dials all the others.

A pair that is connected both ways uses the connection that its lower node dialled, so a node
that can only dial out takes part like any other.
"""

import os
import socket
import struct
from contextlib import suppress
from typing import cast

import zmq
from zmq.utils import z85

from thinwire.errors import InputError
from thinwire.net.transport import MAX_FRAME, Endpoint
from thinwire.net.trust import curve_pair

_IDENTITY = struct.Struct("<c16sHH")  # ZeroMQ reserves identities that begin with a zero.
_BURST = 64  # Frames read from one socket before the others have their turn.
_NOW, _MORE_NOW = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_ports_in_use: set[int] = set()


class ZeroMQTransport:
    """A `Transport` on one ROUTER socket and a DEALER for each peer."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._dealers: dict[int, zmq.Socket] = {}
        self._peers: dict[zmq.Socket | bytes, int] = {}  # By our DEALER, and by their identity.
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        self._poller.register(self._woken.fileno(), zmq.POLLIN)
        self._port = 0
        self._router = self._socket(zmq.ROUTER)
        self._router.router_mandatory = self._router.router_handover = 1
        self._gate: zmq.Socket | None = None
        if endpoint.key is not None:
            self._client_keys = curve_pair(endpoint.key, endpoint.run, "client")
            self._router.curve_server = 1
            self._router.curve_secretkey = self._server_keys(endpoint.node)[1]
            self._gate = self._socket(zmq.REP)
            self._gate.bind("inproc://zeromq.zap.01")
        try:
            self.address = self._bind()
        except InputError:
            self.close()
            raise

    def _socket(self, kind: int) -> zmq.Socket:
        made = self._context.socket(kind)
        timeout_ms = min(1000 * self._endpoint.timeout, 1e9)
        made.linger = 0
        made.sndhwm = made.rcvhwm = 0  # At the mark a ROUTER refuses frames. Rounds bound ours.
        made.maxmsgsize = MAX_FRAME + 64  # With room for CURVE's nonce and tag.
        made.ipv6 = int(":" in self._endpoint.host)
        # TCP doubles its pauses on a dead link. A fresh connection finds a mended one sooner.
        made.tcp_maxrt = int(max(timeout_ms / 3, 700))
        made.connect_timeout = int(max(timeout_ms / 10, 300))
        self._poller.register(made, zmq.POLLIN)
        return made

    def _server_keys(self, node: int) -> tuple[bytes, bytes]:
        assert self._endpoint.key is not None
        return curve_pair(self._endpoint.key, self._endpoint.run, f"server {node}")

    def _bind(self) -> str:
        host, local = self._endpoint.host, self._endpoint.local
        public = "" if local else os.environ.get("THINWIRE_ADDRESS", "")
        # A machine that reaches the master on loopback is the master, on an interface unknown.
        everywhere = not local and (public or is_loopback(host))
        port = _chosen_port()
        try:
            self._router.bind(f"tcp://{'*' if everywhere else _bracket(host)}:{port or '*'}")
        except zmq.ZMQError as error:
            raise InputError(
                f"cannot listen on port {port} of {host}: {error.strerror}. "
                "Set THINWIRE_PORT to a free one."
            ) from None
        self._port = int(self._router.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        _ports_in_use.add(self._port)
        if public.count(":") == 1 or "]:" in public:
            return public
        return f"{_bracket(public.strip('[]') or ('' if everywhere else host))}:{self._port}"

    def _identity(self, source: int, target: int) -> bytes:
        return _IDENTITY.pack(b"t", self._endpoint.run, source, target)

    def dial(self, peer: int, address: str) -> None:
        dealer = self._dealers[peer] = self._socket(zmq.DEALER)
        dealer.immediate = 1  # So that a send fails while there is no connection.
        dealer.routing_id = self._identity(self._endpoint.node, peer)
        if self._endpoint.key is not None:
            dealer.curve_publickey, dealer.curve_secretkey = self._client_keys
            dealer.curve_serverkey = self._server_keys(peer)[0]
        self._peers[dealer] = self._peers[self._identity(peer, self._endpoint.node)] = peer
        host, _, port = address.rpartition(":")
        with suppress(zmq.ZMQError):  # The peer may yet dial us; if not, the pair is named.
            dealer.connect(f"tcp://{_bracket(host.strip('[]'))}:{port}")

    def hang_up(self, peer: int) -> None:
        dealer = self._dealers.pop(peer)
        self._poller.unregister(dealer)
        dealer.close()

    def send(self, peer: int, frame: bytes) -> bool:
        if self._endpoint.node < peer:
            return self._send_dialled(peer, frame) or self._send_answered(peer, frame)
        return self._send_answered(peer, frame) or self._send_dialled(peer, frame)

    def _send_dialled(self, peer: int, frame: bytes) -> bool:
        if peer not in self._dealers:
            return False
        try:
            self._dealers[peer].send(frame, _NOW, copy=len(frame) < zmq.COPY_THRESHOLD)
        except zmq.Again:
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
                self._woken.recv(4096)
            elif ready is self._gate:
                self._admit(cast(zmq.Socket, ready))
            else:
                self._read(ready, frames)
        return frames

    def _read(self, ready: zmq.Socket, frames: list[tuple[int, bytes]]) -> None:
        with suppress(zmq.Again):
            for _ in range(_BURST):
                *identity, frame = ready.recv_multipart(_NOW)
                peer = self._peers.get(identity[0] if identity else ready)
                if peer is not None:
                    frames.append((peer, frame))

    def _admit(self, gate: zmq.Socket) -> None:
        """Answer ZeroMQ's question (RFC 27) whether a client's public key may connect."""
        version, request, *_, public = gate.recv_multipart()
        known = public == z85.decode(self._client_keys[0])
        gate.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def wake(self) -> None:
        with suppress(OSError):  # Closed, or already full of wake-ups.
            self._waker.send(b"\0")

    def close(self) -> None:
        self._context.destroy(linger=200)  # Time for the last acknowledgements to leave.
        self._waker.close()
        self._woken.close()
        _ports_in_use.discard(self._port)


def is_loopback(host: str) -> bool:
    """Whether a numeric address stays on this machine."""
    return host.startswith(("127.", "::ffff:127.")) or host == "::1"


def _bracket(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _chosen_port() -> int:
    """THINWIRE_PORT, counted up for further ranks of one machine and further models of one rank."""
    text = os.environ.get("THINWIRE_PORT", "").strip()
    if not text:
        return 0
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise InputError(f"THINWIRE_PORT must be a port from 1 to 65535, not {text!r}")
    port = int(text) + int(os.environ.get("LOCAL_RANK", 0))
    while port in _ports_in_use:
        port += int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return port
