"""Build a layout out of namespaces, veth pairs and traffic control.

Each host's `eth0` is paired with `hostN` in the hub's namespace. There, filters pass a packet from
gate to gate by its addresses. A gate is a veth pair: packets queue at `gateN`, and come out of
`afterN`. A bucket that several gates share is an ifb device, which returns each packet to the gate
that it came from.

No packet is routed or bridged on the way, so it stays charged to the socket that sent it. TCP then
keeps only a few packets of each connection in the queues, which never overflow and stay short.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from thinwire.errors import ThinwireError
from thinwire.lab.emulator.layout import FRAME, SUBNET, Layout, Route, address, burst, hostname

TOOLS = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "mount": "mount",
    "ip": "iproute2",
    "tc": "iproute2",
}
DELAY_LINE = "after-delay"  # The device where `delay` takes packets, and puts them back.

# With one hardware address for all, hosts need no ARP, and nothing is lost when a link goes down.
_HARDWARE_ADDRESS = "02:00:00:00:00:01"
_QUEUE_BYTES = 16 << 20
_FIRST_WINDOW = 10  # Frames that a new connection sends at once.
_LINUX_PATIENCE, _MOST_PATIENCE = 0.2, 8.0

_NAME_AND_WAIT = "import socket, sys; socket.sethostname(sys.argv[1]); print(flush=True); input()"
# Containers forbid this mount. There /sys/class/net goes on showing the real machine.
_OWN_SYSFS = '"$0" -t sysfs sysfs /sys 2>/dev/null; exec "$@"'


def tool(name: str) -> str:
    """The path of one of `TOOLS`. An ordinary user's PATH often lacks the sbin folders."""
    folders = [*os.get_exec_path(), "/usr/sbin", "/sbin", "/usr/bin", "/bin"]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise ThinwireError(f"the `{name}` command is missing: install {TOOLS[name]}")


class Host:
    """A host's network namespace and its name, kept alive by this process's open files."""

    def __init__(self, number: int) -> None:
        command = [tool("unshare"), "--net", "--uts", sys.executable, "-ISc", _NAME_AND_WAIT]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*command, hostname(number)], stdin=pipe, stdout=pipe, stderr=pipe, text=True
        ) as maker:
            assert maker.stdout is not None
            if not maker.stdout.readline():
                raise ThinwireError(f"cannot make a namespace: {maker.communicate()[1].strip()}")
            files = [
                os.open(f"/proc/{maker.pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts")
            ]
            maker.communicate("\n")
        self.network, self._name = (f"/proc/{os.getpid()}/fd/{file}" for file in files)

    def enter(self) -> list[str]:
        """Words that run the command after them on this host, in the same process."""
        return [
            *(tool("nsenter"), f"--net={self.network}", f"--uts={self._name}"),
            *(tool("unshare"), "--mount", "/bin/sh", "-c", _OWN_SYSFS, tool("mount")),
        ]


def build(layout: Layout) -> list[Host]:
    """Build the network. The caller must be root in new network and mount namespaces."""
    hosts = [Host(number) for number in range(len(layout.bundles))]
    _publish_names(len(hosts))
    _batch([tool("ip")], _devices(layout, hosts))
    _batch([tool("tc")], [*_buckets(layout), *_filters(layout)])
    for number, host in enumerate(hosts):
        _batch([tool("nsenter"), f"--net={host.network}", tool("ip")], _settings(layout, number))
    return hosts


def _settings(layout: Layout, host: int) -> Iterator[str]:
    yield "link set lo up"
    yield f"address add {address(host)}/24 dev eth0"
    yield f"link set eth0 address {_HARDWARE_ADDRESS} arp off gso_max_segs {layout.bundles[host]}"
    yield "link set eth0 up"
    for route in layout.routes:
        if route.source == host:
            # Every kernel has Reno and lets anyone use it, so machines agree. BBR, the default of
            # some, leaves a third of a slow link idle when its connections come and go.
            tcp = f"congctl reno rto_min {_patience(layout, route) * 1000:.0f}ms"
            yield f"route add {address(route.target)} dev eth0 {tcp}"


def _patience(layout: Layout, route: Route) -> float:
    """The least that TCP should wait before it takes a packet for lost, in seconds.

    When all hosts start to send at once, a slow link's round trip leaps from nothing to seconds.
    Where nothing is ever lost, TCP should sit that out, and not send everything twice.
    """
    if route.loss or not route.gates:
        return _LINUX_PATIENCE
    rate = min(layout.rates[layout.gates[gate]] for gate in route.gates)
    first_windows = 2 * (len(layout.bundles) - 1) * _FIRST_WINDOW * FRAME * 8 / rate
    return min(max(first_windows, _LINUX_PATIENCE), _MOST_PATIENCE)


def _publish_names(hosts: int) -> None:
    """Make every look-up end in /etc/hosts, and not at a resolver outside."""
    lines = ["127.0.0.1 localhost", "::1 localhost"]
    for host in range(hosts):
        lines.append(f"{address(host)} {hostname(host)}")
    # PyTorch's store listens on IPv6, and looks up each client's address in that form.
    for host in range(hosts):
        lines.append(f"::ffff:{address(host)} {hostname(host)}.mapped")
    lines.append("::ffff:127.0.0.1 localhost.mapped")
    _cover(Path("/etc/hosts"), lines)
    if (switch := Path("/etc/nsswitch.conf")).exists():
        kept = [line for line in switch.read_text().splitlines() if not line.startswith("hosts")]
        _cover(switch, [*kept, "hosts: files"])


def _cover(path: Path, lines: Iterable[str]) -> None:
    """Show other text at `path`, in this mount namespace only."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(*lines, sep="\n", file=file, flush=True)
        _run([tool("mount"), "--no-mtab", "--bind", file.name, str(path)])


def _shared(layout: Layout) -> list[int]:
    return [bucket for bucket, gates in Counter(layout.gates).items() if gates > 1]


def _devices(layout: Layout, hosts: list[Host]) -> Iterator[str]:
    for number, host in enumerate(hosts):
        # If both ends have one index, the kernel takes up to a second to see the link come up.
        near = f"host{number} index {number + 100} up"
        yield f"link add {near} type veth peer name eth0 index 2 netns {host.network}"
    pairs = [(f"gate{gate}", f"after{gate}") for gate in range(len(layout.gates))]
    for entrance, way_out in [*pairs, ("delay", DELAY_LINE)]:
        yield f"link add {entrance} up type veth peer name {way_out}"
        yield f"link set {way_out} up"
    for bucket in _shared(layout):
        yield f"link add shared{bucket} up type ifb"


def _buckets(layout: Layout) -> Iterator[str]:
    shared = _shared(layout)
    devices = {bucket: f"shared{bucket}" for bucket in shared}
    for gate, bucket in enumerate(layout.gates):
        if bucket in shared:
            yield f"qdisc add dev gate{gate} clsact"
            yield _redirect(f"gate{gate} egress", f"match ip dst {SUBNET}", devices[bucket])
        else:
            devices[bucket] = f"gate{gate}"
    for bucket, device in devices.items():
        rate = layout.rates[bucket]
        shape = f"rate {rate:.0f}bit burst {burst(rate)} limit {_QUEUE_BYTES}"
        yield f"qdisc add dev {device} root tbf {shape}"


def _filters(layout: Layout) -> Iterator[str]:
    # For the device where a packet turns up: by its target, then its source, where it goes next.
    tables: dict[str, dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for route in layout.routes:
        steps = [("", f"host{route.source}")]
        steps += [(f"gate{gate}", f"after{gate}") for gate in route.gates]
        # The delay line comes last: it copies packets, which frees their sockets to send more.
        steps += [("delay", "delay")] if route.impaired else []
        steps.append((f"host{route.target}", ""))
        for (_, arrival), (following, _) in pairwise(steps):
            tables[arrival][route.target][route.source] = following
    for arrival, table in tables.items():
        yield f"qdisc add dev {arrival} clsact"
        for match, following in _matches(table):
            yield _redirect(f"{arrival} ingress", match, following)


def _matches(table: dict[int, dict[int, str]]) -> Iterator[tuple[str, str]]:
    """As few filters as simple merging allows, since the kernel tries them one by one."""
    if len(ways := {way for sources in table.values() for way in sources.values()}) == 1:
        yield f"match ip dst {SUBNET}", ways.pop()
        return
    for target, sources in table.items():
        match = f"match ip dst {address(target)}/32"
        if len(ways := set(sources.values())) == 1:
            yield match, ways.pop()
        else:
            for source, way in sources.items():
                yield f"{match} match ip src {address(source)}/32", way


def _redirect(hook: str, match: str, device: str) -> str:
    action = f"action mirred egress redirect dev {device}"
    return f"filter add dev {hook} protocol ip priority 1 u32 {match} {action}"


def _batch(command: list[str], lines: Iterable[str]) -> None:
    _run([*command, "-batch", "-"], list(lines))


def _run(command: list[str], lines: list[str] | None = None) -> None:
    text = "".join(f"{line}\n" for line in lines or [])
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        # A batch ends with "Command failed -:LINE". That line names what the kernel lacks.
        reason, _, number = done.stderr.strip().partition("Command failed -:")
        step = lines[int(number) - 1] if lines and number.isdigit() else " ".join(command)
        raise ThinwireError(f"the system refused `{step}`: {' '.join(reason.split())}")
