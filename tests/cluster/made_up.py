"""Real exporters whose tracers are doubles: each reports made-up jobs, so that every figure is known."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ebpf_trace.views.prometheus import NODE, Server
from tests.made_up_jobs import SECOND, process, profile, row


def rank(job, number, size, waiting=0.5, *rows, user="alice", **fields):
    """A rank at any moment. It has spent that share of its time in MPI_Allreduce, 1 ms at a time."""

    def at(seconds):
        waits = row("MPI_Allreduce", [SECOND // 1000], round(waiting * seconds * 1000), category="collective")
        owner = {"labels": {"slurm_job": job, "user": user}, "pid": hash((job, user, number))}
        return process(waits, *rows, seconds=seconds, rank=number, world_size=size, **owner | fields)

    return at


@contextmanager
def exporter(*ranks, **fields):
    """Its ranks have run for 100 s when it starts."""
    began = time.monotonic() - 100

    def snapshot():
        seconds = time.monotonic() - began
        return profile(*(at(seconds) for at in ranks), **fields)

    server = Server("127.0.0.1:0", NODE)
    server.start(snapshot)
    try:
        yield server
    finally:
        server.close()


@contextmanager
def answering(body, status=200):
    """The address of a web server with one answer for everything."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
