"""The process that owns an emulated network: root in a user namespace, started by `run`.

Its argument is an open file that holds a layout and a job for each host. If the network cannot be
built, it writes the reason over that. The kernel frees the network when its last process ends.
"""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from thinwire.errors import ThinwireError
from thinwire.lab.emulator import kernel
from thinwire.lab.emulator.delay import DelayLine
from thinwire.lab.emulator.layout import Layout
from thinwire.lab.launch import Job, supervise
from thinwire.route.units import format_duration

_TOO_LATE = 0.005  # Seconds


def main(descriptor: int) -> int:
    with open(descriptor, "r+") as file:
        request = json.load(file)
        file.seek(0)
        try:
            layout = Layout.from_json(request["layout"])
            hosts = kernel.build(layout)
            line = _start_line(layout) if any(route.impaired for route in layout.routes) else None
        except (ThinwireError, OSError) as error:
            json.dump({"error": str(error)}, file)
            file.truncate()
            return 1
    jobs = [Job(**fields) for fields in request["jobs"]]
    try:
        return supervise(
            [replace(job, command=[*hosts[n].enter(), *job.command]) for n, job in enumerate(jobs)]
        )
    finally:
        _end_strays(hosts)
        if line and line.lateness() > _TOO_LATE:
            print(
                f"thinwire: this machine could not keep up, so packets came "
                f"{format_duration(line.lateness())} later than asked, on average",
                file=sys.stderr,
            )


def _start_line(layout: Layout) -> DelayLine:
    try:
        line = DelayLine(layout, kernel.DELAY_LINE)
    except OSError as error:
        raise ThinwireError(f"delay and loss need a packet socket: {error}") from error
    threading.Thread(target=_serve, args=(line,), daemon=True).start()
    return line


def _serve(line: DelayLine) -> None:
    try:
        line.run()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)  # Without the line, the ranks would wait for ever.


def _end_strays(hosts: list[kernel.Host]) -> None:
    """End what left a rank's process group, as a daemon does. It would keep the network alive."""
    ours = {f"net:[{Path(host.network).stat().st_ino}]" for host in hosts}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has gone, or is another user's.
            if str((process / "ns/net").readlink()) in ours:
                os.kill(int(process.name), signal.SIGKILL)


if __name__ == "__main__":
    try:
        sys.exit(main(int(sys.argv[1])))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
