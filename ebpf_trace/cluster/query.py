"""Instant queries, through Prometheus's HTTP API."""

import base64
import json
import re
import urllib.error
import urllib.parse
import urllib.request
from http.client import HTTPException
from typing import NamedTuple

import msgspec

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.text import printable

_TIMEOUT_S = 20
_MAX_ANSWER_BYTES = 256 << 20
_WARNING_CHARS = 200
_LARGEST = 1e21
"""A sample above this is ignored, because no real job has such a count, size or time."""
_PAGE = re.compile(r"(/(graph|query|alerts|targets|api/v1(/query)?))?/*$")
"""Matches the page's path at the end of a URL that was copied from a browser."""


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float


class _Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Data(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct):
    data: _Data
    warnings: list[str] | None = None
    """Set when part of the data could not be read, as when a store behind Thanos does not answer."""
    is_partial: bool = msgspec.field(name="isPartial", default=False)
    """VictoriaMetrics's way to say that."""


class _Refusal(msgspec.Struct):
    error: str


def matchers(**labels: str) -> str:
    """Formats label matchers such as `user="root"`. Every JSON escape is valid in PromQL too."""
    return ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())


class Prometheus:
    def __init__(self, url: str) -> None:
        url = url.strip()
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in parts.hostname:
                raise ValueError
        except ValueError:
            raise UsageError("--prometheus is not an HTTP address.", "Give one such as http://monitor:9090.") from None
        credentials, _, host = parts.netloc.rpartition("@")
        self.url = f"{parts.scheme}://{host}{_PAGE.sub('', parts.path)}"
        """The server's address without any password, so it is safe to print."""
        self._credentials = base64.b64encode(urllib.parse.unquote_to_bytes(credentials)).decode()
        self._warnings: dict[str, None] = {}

    def take_warning(self) -> str | None:
        """A sentence if any answer since the last call may have left out some data."""
        if not self._warnings:
            return None
        (first, *others), self._warnings = self._warnings, {}
        shown = first[:_WARNING_CHARS].rstrip(". ") + "..." * (len(first) > _WARNING_CHARS)
        more = f" and {len(others):,} more" * bool(others)
        return printable(f'Prometheus gave only part of the data, with the warning "{shown}"{more}.')

    def now(self) -> float:
        """The time by the server's clock, which may differ from ours."""
        if not (clock := self.query("vector(time())")):
            raise self._failure("does not answer as Prometheus does")
        return clock[0].value

    def query(self, expression: str, at: float | None = None) -> list[Sample]:
        """Runs an instant query. It drops values that cannot be a count, a size or a time, such as NaN."""
        body = self._get({"query": expression} | ({} if at is None else {"time": f"{at:.3f}"}))
        try:
            answer = msgspec.json.decode(body, type=_Answer)
            samples = [Sample(series.metric, float(series.value[1])) for series in answer.data.result]
        except (msgspec.DecodeError, ValueError):
            raise self._failure("does not answer as Prometheus does") from None
        # Some releases of Prometheus also list their advice on a query's style here.
        losses = [each for each in answer.warnings or () if not each.startswith("PromQL info")]
        self._warnings |= dict.fromkeys(losses or ["isPartial"] * answer.is_partial)
        return [sample for sample in samples if 0 <= sample.value < _LARGEST]

    def by(self, label: str, expression: str, at: float | None = None) -> dict[str, float]:
        return {labels.get(label, ""): value for labels, value in self.query(expression, at)}

    def _get(self, parameters: dict[str, str]) -> bytes:
        try:
            request = urllib.request.Request(f"{self.url}/api/v1/query?{urllib.parse.urlencode(parameters)}")
            if self._credentials:
                request.add_unredirected_header("Authorization", f"Basic {self._credentials}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                body: bytes = response.read(_MAX_ANSWER_BYTES + 1)
        except urllib.error.HTTPError as error:
            raise self._refused(error) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise self._failure(f"cannot be reached: {getattr(reason, 'strerror', None) or reason}") from None
        if len(body) > _MAX_ANSWER_BYTES:
            raise self._failure(f"answers with more than the limit of {_MAX_ANSWER_BYTES >> 20} MiB")
        return body

    def _refused(self, error: urllib.error.HTTPError) -> TraceError:
        try:
            with error:
                reason = msgspec.json.decode(error.read(1 << 16), type=_Refusal).error
            return TraceError(printable(f"{self.url} refused a query: {reason}."))
        except (msgspec.DecodeError, OSError, HTTPException):
            return self._failure(f"answers {error.code} {error.reason}")

    def _failure(self, what: str) -> TraceError:
        cure = "Give --prometheus the address of the Prometheus server, with USER:PASSWORD@ if it asks for them."
        return TraceError(printable(f"{self.url} {what}."), cure)
