"""Real exporters whose tracers are doubles: each reports made-up jobs, so that every figure is known."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ebpf_trace.profile.model import Neighbour, ThreadTime
from ebpf_trace.views.prometheus import NODE, Server
from tests.made_up_jobs import SECOND, process, profile, row


def rank(job, number, size, waiting=0.5, *rows, user="alice", **fields):
    """A rank at any moment. It has spent that share of its time in MPI_Allreduce, 1 ms at a time."""

    def at(seconds):
        waits = row("MPI_Allreduce", [SECOND // 1000], round(waiting * seconds * 1000), category="collective")
        owner = {"labels": {"slurm_job": job, "user": user}, "pid": hash((job, user, number))}
        return process(waits, *rows, seconds=seconds, rank=number, world_size=size, **owner | fields)

    return at


def sampled_rank(job, number, size, others=None, by_job=0, samples_per_s=50, faults_per_s=0, owner="alice", **shares):
    """A rank whose lead thread spends these shares of its time in each state, and waits for the rest."""
    shares.setdefault("waiting", 1 - sum(shares.values()))

    def at(seconds):
        def times(shares):
            return {f"{state}_ns": round(share * seconds * SECOND) for state, share in shares.items()}

        samples, faults = round(samples_per_s * seconds), round(faults_per_s * seconds)
        lead = ThreadTime("lead", 1, samples, **times(shares), page_faults=faults)
        threads = (lead, *[ThreadTime("worker", 2, samples, **times(others or {}))] * bool(others))
        preempted_ns = sum(thread.preempted_ns for thread in threads)
        neighbours = (
            Neighbour(7, "sibling", 3, round(by_job * preempted_ns), same_job=True),
            Neighbour(912, "backup", 3, round((1 - by_job) * preempted_ns)),
        )
        plain = rank(job, number, size, shares["waiting"], user=owner)(seconds)
        return replace(plain, thread_times=threads, neighbours=neighbours) if samples else plain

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
