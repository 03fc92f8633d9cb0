"""A real SuperLink and SuperNodes on loopback, with a relay between them that counts bytes."""

import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

LOOPBACK = "127.0.0.1"
APP = Path(__file__).parent


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class Relay(socketserver.ThreadingTCPServer):
    """Forwards connections to `port`, and notes the size of each piece."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__((LOOPBACK, 0), socketserver.BaseRequestHandler)
        self.port, self.up, self.down = port, [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, node, _address):
        with suppress(OSError), socket.create_connection((LOOPBACK, self.port)) as link:
            threading.Thread(target=self.pump, args=(node, link, self.up), daemon=True).start()
            self.pump(link, node, self.down)

    @staticmethod
    def pump(source, sink, sizes):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sizes.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class Fleet:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.relay = Relay(free_port())
        home = folder / "home"
        home.mkdir()
        (home / "config.toml").write_text(
            f'[superlink.test]\naddress = "{LOOPBACK}:{self.relay.port}"\ninsecure = true\n'
        )
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(home),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3",
            "OMP_NUM_THREADS": "1",
        }

    def start(self, nodes):
        self.spawn("link", "flower-superlink", self.relay.port)
        self.wait_for(lambda: listens(self.relay.port))
        link = f"--superlink={LOOPBACK}:{self.relay.server_address[1]}"
        for index in range(nodes):
            self.spawn(index, "flower-supernode", free_port(), link, f"--node-config=index={index}")

    def spawn(self, name, program, port, *arguments):
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [program, "--insecure", f"--host={LOOPBACK}", f"--port={port}", *arguments],
                env=self.environment,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def submit(self, config, app=APP):
        """Start a run, and return its id."""
        command = ["flwr", "run", app, "test", "--format=json", "--run-config", config]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert '"run-id"' in done.stdout, done.stdout + done.stderr
        return json.loads(done.stdout)["run-id"]

    def wait_for(self, condition):
        """Pytest's own timeout ends a wait that is hopeless."""
        while not condition():
            assert all(process.poll() is None for process in self.processes.values())
            time.sleep(0.1)

    def kill(self, name):
        process = self.processes.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, SIGKILL)
        process.wait()

    def close(self):
        for name in list(self.processes):
            self.kill(name)
        self.relay.shutdown()
        self.relay.server_close()
        for log in sorted(self.folder.glob("*.log")):  # Pytest shows these if the test fails.
            print(f"--- {log.name}\n{log.read_text()[-4000:]}")
