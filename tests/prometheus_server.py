"""The real Prometheus, started on loopback for a test, and a plain scrape for tests that need no server."""

import json
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

RULES = Path(__file__).parents[1] / "dashboards/rules"


def get(url: str | urllib.request.Request, context=None) -> str:
    """The body at a URL, without any proxy that the environment names."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    with urllib.request.build_opener(*handlers).open(url, timeout=30) as response:
        return response.read().decode()


def samples(text: str) -> dict[tuple[str, frozenset], float]:
    """A scrape's values, by name and labels."""
    listed = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {(sample.name, frozenset(sample.labels.items())): sample.value for sample in listed}
    assert len(found) == len(listed), "a series appears twice"
    return found


def total(found: dict[tuple[str, frozenset], float], name: str, **labels: str) -> float | None:
    """The sum of the series `ebpf_trace_NAME` that have these labels, or None if there is none."""
    values = [value for (n, has), value in found.items() if n == f"ebpf_trace_{name}" and has >= set(labels.items())]
    return sum(values) if values else None


def promtool(*arguments: object, text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run([_program("promtool"), *map(str, arguments)], input=text, capture_output=True, text=True)


def check_metrics(text: str) -> None:
    result = promtool("check", "metrics", text=text)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def _program(name: str) -> str:
    return shutil.which(name) or pytest.skip(f"{name} is not installed: run `make setup`")


class Prometheus:
    """`with Prometheus(tmp_path, ["127.0.0.1:10435"]) as prometheus:`. It takes 5 s to make its first scrape.

    The targets may also be a mapping to each address from the `instance` that it is to have.
    """

    def __init__(
        self,
        folder: Path,
        targets: Iterable[str] | Mapping[str, str],
        rule_files: Iterable[Path] = (),
        interval: str = "1s",
        flags: Iterable[str] = (),
        **more_settings: object,
    ) -> None:
        self._folder = folder / "prometheus"
        self._folder.mkdir()
        self._flags = list(flags)
        self.data = self._folder / "data"
        named = targets if isinstance(targets, Mapping) else {address: address for address in targets}
        groups = [{"targets": [address], "labels": {"instance": name}} for name, address in named.items()]
        settings = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "rule_files": list(map(str, rule_files)),
            "scrape_configs": [{"job_name": "ebpf-trace", "static_configs": groups}],
            **more_settings,
        }
        (self._folder / "prometheus.yml").write_text(json.dumps(settings))

    def __enter__(self) -> "Prometheus":
        command = [
            _program("prometheus"),
            f"--config.file={self._folder}/prometheus.yml",
            f"--storage.tsdb.path={self.data}",
            "--web.listen-address=127.0.0.1:0",
            *self._flags,
        ]
        self._log = self._folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            self._until(lambda: "ready to receive web requests" in self._log.read_text(), "it to start", 30)
            self.url = "http://" + re.search(r'"Listening on" address=(\S+)', self._log.read_text())[1]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def ask(self, endpoint: str, **parameters: object):
        """The `data` of an answer from /api/v1/."""
        try:
            return json.loads(get(f"{self.url}/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"))["data"]
        except urllib.error.HTTPError as error:
            pytest.fail(f"{parameters}: {error.read().decode()}")

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """The labels and the value of each series of an instant query."""
        found = self.ask("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def wait_for(self, expression: str, limit_s: float = 60) -> list[tuple[dict[str, str], float]]:
        """The first answer that is not empty."""
        return self._until(lambda: self.query(expression), expression, limit_s)

    def _until(self, attempt: Callable, what: str, limit_s: float):
        deadline = time.monotonic() + limit_s
        while not (result := attempt()):
            if time.monotonic() > deadline or self._process.poll() is not None:
                pytest.fail(f"Prometheus: gave up waiting for {what}\n{self._log.read_text()[-2000:]}")
            time.sleep(0.1)
        return result
