"""A real `qsample serve` on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from json import dumps
from typing import IO

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

NAME = "tiny"
DEADLINE = 120  # turns a hang into a failure; nothing is expected to come near it


@dataclass
class Server:
    process: subprocess.Popen
    log: IO[str]
    port: int
    key: str | None
    http: httpx.Client

    def message(self, path, body):
        """A request as bytes, for clients that misbehave or must be light."""
        data = body if isinstance(body, bytes) else dumps({"model": NAME} | body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
        key = f"Authorization: Bearer {self.key}\r\n" if self.key else ""
        return f"{head}{key}Content-Length: {len(data)}\r\n\r\n".encode() + data

    def send(self, path, body):
        """Returns the socket, with nothing read."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)  # or the server's kernel buffers megabytes
        connection.settimeout(DEADLINE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(self.message(path, body))
        return connection

    def metric(self, name, **labels):
        """Summed over the labels that are not given."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"qsample_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, name, value, **labels):
        end = time.monotonic() + DEADLINE
        while (now := self.metric(name, **labels)) != value:
            assert time.monotonic() < end, f"{name} is {now}, and never became {value}"

    def logged(self):
        with open(self.log.name) as log:
            return log.read()


def official_client(server):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.port}/v1",
        api_key=server.key or "unused",
        max_retries=0,
        timeout=DEADLINE,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


@contextmanager
def serving(model, *flags, key=None):
    command = [sys.executable, "-m", "qsample", "serve", "--model", model, "--port", 0, "--served-name", NAME, *flags]
    environment = os.environ | {"QSAMPLE_API_KEY": key or ""}
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log, env=environment) as process,
    ):
        try:
            if not (line := process.stdout.readline().decode()):
                with open(log.name) as errors:
                    raise RuntimeError(f"the server did not start: {errors.read()}")
            port = int(line.rpartition(":")[2].partition("/")[0])
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, headers=headers, timeout=DEADLINE, trust_env=False) as http:
                yield Server(process, log, port, key, http)
        finally:
            process.kill()
