import socket
import ssl
import subprocess
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import pytest

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.views.prometheus import Server
from ebpf_trace.views.prometheus.server import MAX_CONNECTIONS, split_address
from tests.made_up_jobs import process, profile, row, solver
from tests.prometheus_server import Prometheus, check_metrics, get, samples, total


@contextmanager
def serving(snapshot=solver, address="0", **options):
    with closing(Server(address, **options)) as server:
        server.start(snapshot)
        yield server


def status(server, path):
    try:
        get(server.url.replace("/metrics", path))
    except urllib.error.HTTPError as error:
        with error:
            return error.code
    return 200


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("9100", "127.0.0.1"),
        (":9100", "127.0.0.1"),
        ("0.0.0.0:9100", "0.0.0.0"),
        ("[::1]:9100", "::1"),
        ("a:9100", "a"),
    ],
)
def test_address_forms(address, host):
    assert split_address(address) == (host, 9100)


@pytest.mark.parametrize("address", ["", "localhost", "a:", "a:-1", "a:65536", "::1", "[::1]", "a:²", "http://a:1"])
def test_bad_addresses(address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        split_address(address)


def test_a_busy_port_fails_at_once_and_a_closed_one_is_free_again():
    with serving() as server:
        get(server.url)
        with pytest.raises(TraceError, match=f"cannot listen on {server.port}: Address already in use"):
            Server(str(server.port))
    Server(str(server.port)).close()


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        with pytest.raises(TraceError, match="cannot listen"):
            Server("[::1]:0")
        return
    with serving(address="[::1]:0") as server:
        assert server.url == f"http://[::1]:{server.port}/metrics"
        assert status(server, "/metrics") == 200


@pytest.mark.standard
def test_paths_and_the_exporters_own_metrics():
    with serving() as server:
        assert [status(server, path) for path in ("/healthz", "/metrics?a=b", "/")] == [200, 200, 404]
        text = get(server.url)
    check_metrics(text)
    assert "\nprocess_resident_memory_bytes " in text


def test_a_failing_tracer_is_unhealthy_until_it_answers_again():
    failures = [TraceError("the maps are gone")]

    def snapshot():
        if failures:
            raise failures.pop()
        return profile()

    with serving(snapshot) as server:
        assert [status(server, path) for path in ("/metrics", "/healthz") * 2] == [500, 503, 200, 200]


def test_scrapes_share_snapshots_and_never_get_an_old_one():
    taken, inside = count(1), threading.Lock()
    latest = 0

    def snapshot():
        nonlocal latest
        assert inside.acquire(blocking=False), "two snapshots at once"
        latest = next(taken)
        threading.Event().wait(0.1)
        inside.release()
        return profile(lost={"snapshots": latest})

    def scrape(_):
        before = latest
        return total(samples(get(server.url)), "lost_total") > before

    with serving(snapshot) as server, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(scrape, range(16)))
    assert latest < 16


def test_stalled_clients_hold_up_nobody(capfd):
    with serving() as server, ExitStack() as stack:
        stalled = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
            for _ in range(MAX_CONNECTIONS + 1)
        ]
        stalled[-1].sendall(b"GET /metr")
        assert status(server, "/metrics") == 200
        assert stalled[0].recv(1) == b""
    assert capfd.readouterr().err == ""


@pytest.mark.standard
def test_tls(tmp_path, capfd):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with serving(certificate=certificate, key=key) as server, socket.create_connection(("127.0.0.1", server.port)):
        with pytest.raises(OSError, match=r"reset|closed"):
            get(server.url.replace("https", "http"))
        assert "ebpf_trace_world_size 4.0" in get(server.url, ssl.create_default_context(cafile=certificate))
    assert capfd.readouterr().err == ""
    with pytest.raises(TraceError, match="PEM certificate"):
        Server("0", certificate=key, key=key)
    with pytest.raises(TraceError, match="No such file"):
        Server("0", certificate=certificate, key=str(tmp_path / "absent"))
    with pytest.raises(UsageError, match="without its certificate"):
        Server("0", key=key)


@pytest.mark.slow
def test_prometheus_answers_quantiles(tmp_path):
    """From 1 ms to 100 ms, evenly, and half on each rank."""
    latencies_ns = range(10**6, 10**8 + 1, 10**5)
    job = profile(*(process(row("MPI_Recv", latencies_ns[rank::2]), pid=rank + 1, rank=rank) for rank in (0, 1)))
    with serving(lambda: job) as server, Prometheus(tmp_path, [f"127.0.0.1:{server.port}"]) as prometheus:
        for quantile in (0.1, 0.5, 0.9):
            query = f'histogram_quantile({quantile}, ebpf_trace_call_duration_seconds_bucket{{function="MPI_Recv"}})'
            [(_, seconds)] = prometheus.wait_for(query)
            assert seconds == pytest.approx(0.001 + 0.099 * quantile, rel=0.02)
