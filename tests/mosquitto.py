"""A real MQTT broker on loopback, its own subscriber, and certificates for both."""

import getpass
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.programs import required
from tests.servers import eventually

USER, PASSWORD = "gate", "s3cr@t #%/ø"
READER = "reader"  # who may not write; the password is the same


def make_certificates(folder: Path) -> None:
    """NAME.crt and NAME.key of the authorities `ca` and `other`, and of `broker` and `client`, which `ca` signs."""
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
    for name, more in {
        "ca": ["-addext", "keyUsage=keyCertSign"],
        "other": ["-addext", "keyUsage=keyCertSign"],
        "broker": [*signed, "-addext", "subjectAltName=IP:127.0.0.1"],
        "client": signed,
    }.items():
        command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key"
        arguments = [required("openssl"), *command.split(), "-out", f"{name}.crt", *more]
        subprocess.run(arguments, cwd=folder, check=True, capture_output=True)


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in listeners]
    for each in listeners:
        each.close()
    return ports


class Broker:
    """Every port wants the password. `tls_port` has TLS, and `mutual_port` wants a certificate too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port, self.tls_port, self.mutual_port = free_ports(3)
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._program = required("mosquitto")
        make_certificates(folder)
        (folder / "passwords").touch(0o600)
        for user in (USER, READER):
            subprocess.run([required("mosquitto_passwd"), "-b", folder / "passwords", user, PASSWORD], check=True)
        (folder / "rights").write_text(f"user {USER}\ntopic readwrite #\nuser {READER}\ntopic read #\n")
        tls = "cafile ca.crt\ncertfile broker.crt\nkeyfile broker.key\n"
        (folder / "mosquitto.conf").write_text(
            f"user {getpass.getuser()}\npassword_file passwords\nacl_file rights\nmax_queued_messages 10000\n"
            f"max_packet_size 1000000\nlistener {self.port} 127.0.0.1\nlistener {self.tls_port} 127.0.0.1\n{tls}"
            f"listener {self.mutual_port} 127.0.0.1\n{tls}require_certificate true\n"
        )

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("w") as file:
            self.process = subprocess.Popen([self._program, "-c", "mosquitto.conf"], cwd=self.folder, stderr=file)
        eventually(lambda: " running" in log.read_text() or self.process.poll() is not None, what="the broker")
        assert self.process.poll() is None, log.read_text()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def subscriber(self, topic: str):
        """Yields a function that gives each (topic, payload) received so far."""
        path = self.folder / "received"
        command = ["stdbuf", "-oL", required("mosquitto_sub"), "-h", "127.0.0.1", "-p", str(self.port), "-t", topic]
        with path.open("w") as file:
            process = subprocess.Popen([*command, "-u", READER, "-P", PASSWORD, "-d", "-F", ">%t %p"], stdout=file)

        def received():
            return [tuple(line[1:].split(" ", 1)) for line in path.read_text().split("\n")[:-1] if line[:1] == ">"]

        try:
            eventually(lambda: "SUBACK" in path.read_text(), what="the subscription")
            yield received
        finally:
            process.kill()
            process.wait()


@contextmanager
def mosquitto(folder: Path):
    broker = Broker(folder)
    broker.start()
    try:
        yield broker
    finally:
        broker.kill()
