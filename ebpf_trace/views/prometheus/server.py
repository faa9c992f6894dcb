"""The HTTP server behind /metrics and /healthz."""

import gc
import gzip
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.exposition import choose_encoder, gzip_accepted

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.profile.model import Profile
from ebpf_trace.text import printable
from ebpf_trace.views.prometheus import metrics
from ebpf_trace.views.prometheus.exposition import exposition
from ebpf_trace.views.prometheus.ledger import Ledger
from ebpf_trace.views.prometheus.limits import DETAILED, Limits
from ebpf_trace.views.prometheus.metrics import Labels, Values

MAX_CONNECTIONS = 32
_SILENCE_S = 10


class Server:
    """Serves the metrics from `start` until `close`.

    It binds its port at once, so that a bad address is found before tracing starts.
    """

    def __init__(
        self, address: str, limits: Limits = DETAILED, certificate: str | None = None, key: str | None = None
    ) -> None:
        host, port = split_address(address)
        tls = _tls(certificate, key)
        try:
            self._listener = _Listener(host, port)
        except (OSError, UnicodeError) as error:
            cause = f"cannot listen on {printable(address)}: {getattr(error, 'strerror', None) or error}"
            raise TraceError(cause, "Give --listen a free port on an address of this machine.") from None
        if tls:
            # The handshake runs later on the connection's own thread, so a silent client delays nobody else.
            self._listener.socket = tls.wrap_socket(
                self._listener.socket, server_side=True, do_handshake_on_connect=False
            )
        self._limits = limits
        self._collector: ProfileCollector | None = None
        host, self.port = self._listener.socket.getsockname()[:2]
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}/metrics"

    def start(self, snapshot: Callable[[], Profile], healthy: Callable[[], bool] = lambda: True) -> None:
        collector = self._collector = ProfileCollector(snapshot, self._limits)
        self._listener.text = collector.text
        self._listener.healthy = lambda: healthy() and not collector.failing
        # `close` wakes the loop through its socket, so an idle exporter need not poll.
        threading.Thread(target=self._listener.serve_forever, args=(3600,), name="metrics", daemon=True).start()

    def close(self) -> None:
        """Once this returns, no snapshot is being taken or will be."""
        _hang_up(self._listener.socket)
        if self._collector:
            self._listener.shutdown()
            self._collector.close()
            self._collector = None
        self._listener.server_close()


def split_address(address: str) -> tuple[str, int]:
    """Read HOST:PORT, [IPV6]:PORT, :PORT or PORT. With no host, it is the loopback address."""
    host, _, port = address.strip().rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16) or (
        ":" in host and not bracketed
    ):
        raise UsageError(
            f"cannot listen on '{printable(address)}': not an address and port",
            "Write HOST:PORT, [IPV6]:PORT, or only PORT for the loopback address.",
        )
    return (host[1:-1] if bracketed else host) or "127.0.0.1", int(port)


class ProfileCollector:
    """Takes one snapshot at a time. Scrapes that arrive during one share the next, so no scrape gets old data."""

    def __init__(self, snapshot: Callable[[], Profile], limits: Limits) -> None:
        self._snapshot: Callable[[], Profile] | None = snapshot
        self._limits = limits
        self._ledger = Ledger(limits)
        self._lock = threading.Lock()
        self._begun_ns = 0
        self._series: list[tuple[Labels, Values]] = []
        self.failing = False

    def text(self, open_metrics: bool) -> str:
        asked_ns = time.monotonic_ns()
        with self._lock:
            if self._snapshot and self._begun_ns <= asked_ns:
                begun_ns = time.monotonic_ns()
                gc.disable()  # A profile is many objects, and all are freed here without it.
                try:
                    series = self._ledger.update(self._snapshot())
                except Exception:
                    self.failing = True
                    raise
                finally:
                    gc.enable()
                series.append(((), {(metrics.SNAPSHOT_TIME, 0): time.monotonic_ns() - begun_ns}))
                self._series, self._begun_ns, self.failing = series, begun_ns, False
            return exposition(self._series, self._limits.bounds_ns, open_metrics)

    def close(self) -> None:
        with self._lock:
            self._snapshot = None


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        self.address_family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.text: Callable[[bool], str] = lambda open_metrics: ""
        self.healthy: Callable[[], bool] = lambda: False
        self._connections: list[socket.socket] = []
        self._lock = threading.Lock()
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        # Close the oldest connection. Refusing the new one would let a few stalled clients lock Prometheus out.
        with self._lock:
            self._connections.append(request)
            if len(self._connections) > MAX_CONNECTIONS:
                _hang_up(self._connections.pop(0))
        return True

    def close_request(self, request: Any) -> None:
        with self._lock:
            with suppress(ValueError):
                self._connections.remove(request)
            request.close()


class _Handler(MetricsHandler):
    server: _Listener
    timeout = _SILENCE_S

    def handle(self) -> None:
        with suppress(OSError):  # The client went away, or does not speak TLS.
            super().handle()

    def version_string(self) -> str:
        return "ebpf-trace"

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            try:
                self._scrape()
            except TraceError as error:
                self._say(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        elif path != "/healthz":
            self._say(HTTPStatus.NOT_FOUND, "ebpf-trace serves /metrics and /healthz")
        elif self.server.healthy():
            self._say(HTTPStatus.OK, "ok")
        else:
            self._say(HTTPStatus.SERVICE_UNAVAILABLE, "the tracer is not answering")

    def _scrape(self) -> None:
        encode, content_type = choose_encoder(self.headers.get("Accept", ""))
        body = self.server.text("openmetrics" in content_type).encode() + encode(self.server.registry)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        if gzip_accepted(self.headers.get("Accept-Encoding", "")):
            self.send_header("Content-Encoding", "gzip")
            body = gzip.compress(body, compresslevel=1)
        self.end_headers()
        self.wfile.write(body)

    def _say(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode(errors="backslashreplace"))


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        # SSLSocket.shutdown would drop the TLS state while another thread is still using it.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _tls(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise UsageError("a TLS key was given without its certificate", "Give both.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = printable(certificate if key is None else f"{certificate} and {key}")
        cure = "TLS needs a PEM certificate and its key, with no passphrase."
        raise TraceError(f"cannot load {files}: {error.strerror}", cure) from None
    return context
