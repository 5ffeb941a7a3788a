"""Makes a server on loopback as slow and as unreliable as a distant object store. Linux only.

    slow_proxy.py UPSTREAM_PORT DELAY_SECONDS BYTES_PER_SECOND

It prints the port that it listens on. Each reply waits for the delay, and a connection carries that
many bytes a second each way. `servers.Proxy` controls it, with JSON:

    POST /__traffic   gives the requests and the counts since the last such call
    POST /__fault     adds a `Fault`
    POST /__heal      drops all faults, and lets stalled replies go on
"""

import argparse
import contextlib
import dataclasses
import fcntl
import json
import os
import re
import select
import socket
import threading
import time

HEAD_END = b"\r\n\r\n"
LINE_END = b"\r\n"


@dataclasses.dataclass(eq=False)
class Fault:
    # "refuse", "cut" or "stall".
    kind: str
    # A regular expression, searched for in "METHOD /path?query".
    match: str
    # So many matching requests are spared first, and then `times` of them are hit.
    skip: int
    times: int
    # How much of a body comes before a cut or a stall. None withholds the reply's head too.
    after_bytes: int | None = None
    status: int = 503

    def applies(self, request, body_bytes):
        is_long_enough = self.after_bytes is None or self.after_bytes < body_bytes
        line = f"{request['method']} {request['path']}"
        return self.times > 0 and is_long_enough and re.search(self.match, line) is not None


class State:
    """What all connections share."""

    def __init__(self):
        self.lock = threading.Lock()
        self.faults = []
        self.in_flight = 0
        self.traffic = self.no_traffic()

    def no_traffic(self):
        return {"requests": [], "bytes_up": 0, "bytes_down": 0, "most_in_flight": self.in_flight}

    def count(self, key, amount):
        with self.lock:
            self.traffic[key] += amount

    @contextlib.contextmanager
    def serving(self, request):
        with self.lock:
            self.in_flight += 1
            self.traffic["requests"].append(request)
            self.traffic["most_in_flight"] = max(self.traffic["most_in_flight"], self.in_flight)
        try:
            yield
        finally:
            with self.lock:
                self.in_flight -= 1

    def take_fault(self, kinds, request, body_bytes=0):
        with self.lock:
            for fault in self.faults:
                if fault.kind not in kinds or not fault.applies(request, body_bytes):
                    continue
                if fault.skip > 0:
                    fault.skip -= 1
                    continue
                fault.times -= 1
                request["fault"] = fault.kind
                return fault
        return None

    def control(self, path, arguments):
        with self.lock:
            answer = None
            if path == "/__traffic":
                answer = self.traffic
                self.traffic = self.no_traffic()
            elif path == "/__fault":
                self.faults.append(Fault(**arguments))
            elif path == "/__heal":
                self.faults.clear()
            else:
                raise ValueError(f"unknown control: {path}")
            return json.dumps(answer).encode()


def read_until(source, end):
    """Reads no further than `end`, so that the rest can be spliced."""
    received = b""
    while not received.endswith(end):
        waiting = source.recv(16384, socket.MSG_PEEK)
        if not waiting:
            raise EOFError
        place = (received + waiting).find(end)
        size = len(waiting) if place < 0 else place + len(end) - len(received)
        received += source.recv(size)
    return received


def headers_of(head):
    headers = {}
    for line in head.decode("latin1").rstrip().split("\r\n")[1:]:
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return headers


def status_of(head):
    return int(head.split(b" ")[1])


def content_length(headers):
    return int(headers.get("content-length", 0))


class Discard:
    """Stands for the server, where a request's body must be read and goes nowhere."""

    descriptor = os.open(os.devnull, os.O_WRONLY)

    def fileno(self):
        return self.descriptor

    def sendall(self, content):
        pass


class Relay:
    """Moves one body between two sockets at a bounded rate, without copying it into Python."""

    def __init__(self, source, target, pipe, counter):
        self.source = source
        self.target = target
        self.pipe_out, self.pipe_in = pipe
        self.counter = counter
        self.start = time.monotonic()
        self.done = 0

    def move(self, size):
        while size:
            moved = os.splice(self.source.fileno(), self.pipe_in, min(size, 1 << 19))
            if not moved:
                raise EOFError
            size -= moved
            self.done += moved
            state.count(self.counter, moved)
            due = self.start + self.done / settings.bytes_per_second
            time.sleep(max(0, due - time.monotonic()))
            while moved:
                moved -= self.send(moved)

    def send(self, size):
        return os.splice(self.pipe_out, self.target.fileno(), size)

    def move_line(self):
        line = read_until(self.source, LINE_END)
        self.target.sendall(line)
        return line

    def move_body(self, headers):
        if "chunked" not in headers.get("transfer-encoding", ""):
            self.move(content_length(headers))
            return
        while size := int(self.move_line().split(b";")[0], 16):
            self.move(size + len(LINE_END))
        while self.move_line() != LINE_END:
            pass


class Upload(Relay):
    """A server may refuse a request and hang up before it has read the body. Its reply still counts."""

    def send(self, size):
        try:
            return super().send(size)
        except ConnectionError:
            self.target = Discard()
            return 0


def has_hung_up(connection, wait_ms=0):
    waiter = select.poll()
    waiter.register(connection, select.POLLRDHUP)
    return bool(waiter.poll(wait_ms))


class Connection:
    """One client, and its own connection to the server. `EOFError` ends both."""

    def __init__(self, client, pipe):
        self.client = client
        self.server = None
        self.pipe = pipe

    def connect(self):
        """Opens a connection to the server, unless there is one that the server has not closed."""
        if self.server is not None and has_hung_up(self.server):
            self.disconnect()
        if self.server is None:
            self.server = socket.create_connection(("127.0.0.1", settings.upstream_port))
            self.server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def disconnect(self):
        if self.server is not None:
            self.server.close()
            self.server = None

    def exchange(self):
        head = read_until(self.client, HEAD_END)
        method, path = head.decode("latin1").split(" ")[:2]
        headers = headers_of(head)
        if path.startswith("/__"):
            self.control(path, headers)
            return
        request = {"method": method, "path": path, "headers": headers, "status": None, "fault": None}
        with state.serving(request):
            refusal = state.take_fault({"refuse"}, request)
            if refusal is None:
                self.connect()
                self.pass_request(head, headers, self.server)
                self.pass_reply(request)
            else:
                self.pass_request(head, headers, Discard())
                request["status"] = refusal.status
                time.sleep(settings.delay)
                self.client.sendall(b"HTTP/1.1 %d Refused\r\nContent-Length: 0\r\n\r\n" % refusal.status)

    def control(self, path, headers):
        arguments = json.loads(self.client.recv(content_length(headers), socket.MSG_WAITALL))
        answer = state.control(path, arguments)
        self.client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))

    def pass_request(self, head, headers, target):
        target.sendall(head)
        if "expect" in headers:
            self.client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        Upload(self.client, target, self.pipe, "bytes_up").move_body(headers)

    def pass_reply(self, request):
        head = read_until(self.server, HEAD_END)
        while status_of(head) == 100:
            head = read_until(self.server, HEAD_END)
        request["status"] = status_of(head)
        headers = headers_of(head)
        has_body = request["method"] != "HEAD" and request["status"] not in (204, 304)
        body_bytes = content_length(headers) if has_body else 0
        fault = state.take_fault({"cut", "stall"}, request, body_bytes)

        time.sleep(settings.delay)
        if fault is not None and fault.after_bytes is None:
            self.interrupt(fault)
        self.client.sendall(head)
        relay = Relay(self.server, self.client, self.pipe, "bytes_down")
        if fault is not None and fault.after_bytes is not None:
            relay.move(fault.after_bytes)
            self.interrupt(fault)
            relay.move(body_bytes - fault.after_bytes)
        elif has_body:
            relay.move_body(headers)
        if headers.get("connection", "").lower() == "close":
            raise EOFError
        # After an error MinIO hangs up unannounced, which would make the client's next request fail.
        if request["status"] >= 400:
            self.disconnect()

    def interrupt(self, fault):
        """A cut ends the connection. A stall lasts until the client gives up or the proxy is healed."""
        if fault.kind == "cut":
            raise EOFError
        while fault in state.faults:
            if has_hung_up(self.client, wait_ms=20):
                raise EOFError


def serve(client):
    pipe = os.pipe()
    # A user's pipes have a quota. Past it, a small pipe does the same work in more steps.
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, 1 << 20)
    connection = Connection(client, pipe)
    try:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            connection.exchange()
    except (EOFError, OSError):
        pass
    finally:
        connection.disconnect()
        client.close()
        os.close(pipe[0])
        os.close(pipe[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("upstream_port", type=int)
    parser.add_argument("delay", type=float)
    parser.add_argument("bytes_per_second", type=float)
    settings = parser.parse_args()
    state = State()
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listener.getsockname()[1], flush=True)
    while True:
        client, _ = listener.accept()
        threading.Thread(target=serve, args=(client,), daemon=True).start()
