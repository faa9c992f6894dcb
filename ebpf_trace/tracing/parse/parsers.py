"""Asking the parsers about a file, and remembering the answers by the file's content."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from ebpf_trace.binaries.confined_child import NOBODY
from ebpf_trace.catalog.coverage import Coverage
from ebpf_trace.errors import TraceError
from ebpf_trace.lru import Lru
from ebpf_trace.process.files import MappedFile
from ebpf_trace.text import printable
from ebpf_trace.tracing.parse.answers import FileFacts, Placement, Plan, PointsInWords
from ebpf_trace.tracing.parse.pool import Confinement, ParserPool
from ebpf_trace.tracing.parse.questions import DEMANGLE, Question
from ebpf_trace.tracing.parse.stored_answers import StoredAnswers, has_lasting_identity
from ebpf_trace.tracing.settings import Settings

T = TypeVar("T")

_FILE_LIMIT_S = 120
_NAME_LIMIT_S = 2
_CACHED_BYTES = 8 << 20
"""Of encoded answers. Decoded, they take about four times as much."""
_BYTES_PER_ENTRY = 256
_BODIES_PER_QUESTION = 1024


class User(NamedTuple):
    """The user whose process maps a file."""

    uid: int
    gid: int


class Unanswered(TraceError):
    """The parser crashed, ran out of time or memory, or answered nonsense."""


class Parsers:
    """Every method may wait for seconds, so the thread that keeps the budget calls none. Any other thread may."""

    def __init__(self, settings: Settings) -> None:
        self._catalog = settings.catalog
        self._readers = settings.readers
        self._pool = ParserPool(settings)
        self._stored = StoredAnswers(settings)
        self.scope = self._stored.scope
        """A hash of our code and the settings, on which every answer depends."""
        self._answers: Lru[Hashable, tuple[Any]] = Lru(_CACHED_BYTES)
        self._lock = threading.Lock()
        self._asking: weakref.WeakValueDictionary[Hashable, threading.Semaphore] = weakref.WeakValueDictionary()
        self._coverage = Coverage(settings.catalog)

    def facts(self, file: MappedFile, user: User) -> FileFacts:
        try:
            return self._about(file, user, FileFacts, "facts", check=self._accept_facts)
        except Unanswered as error:
            # Nothing is known of the file, so it may hold anything that a return probe would harm.
            problem = f"{file.path} cannot be traced, because {error.cause}."
            return FileFacts(risk=f"{file.name} could not be read", unread=True, problems=(problem,))

    def plan(self, file: MappedFile, user: User, timing: int, slow_links: bool) -> Plan:
        try:
            return self._about(file, user, Plan, "plan", timing, slow_links)
        except Unanswered as error:
            return Plan(problem=f"{error.cause}.")

    def place_bodies(self, file: MappedFile, user: User, offsets: Sequence[int], timing: int) -> list[Placement | None]:
        """For OpenMP region bodies. Those past the limit of one question, or with no answer, get None."""
        asked = tuple(offsets[:_BODIES_PER_QUESTION])
        try:
            placed = self._about(file, user, list[Placement | None], "place_bodies", asked, timing)
        except Unanswered:
            placed = []
        return [*placed, *[None] * len(offsets)][: len(offsets)]

    def describe_points(self, file: MappedFile, user: User, slow_links: bool) -> PointsInWords:
        try:
            return self._about(file, user, PointsInWords, "describe_points", slow_links)
        except Unanswered as error:
            return PointsInWords(problem=f"{error.cause}.")

    def demangle(self, symbol: str, user: User) -> str:
        """The name as the programmer wrote it or, failing that, the symbol."""
        confinement = Confinement(*(user if user.uid else (NOBODY, NOBODY)))
        try:
            return printable(self._ask(confinement, Question(DEMANGLE, (symbol,), user.uid), None, _NAME_LIMIT_S, str))
        except Unanswered:
            return symbol

    def coverage_notes(self) -> list[str]:
        """Which of the functions that the user asked for were in none of the files so far."""
        with self._lock:
            return list(self._coverage.notes())

    def _accept_facts(self, facts: FileFacts) -> None:
        """A parser has read a user's file, so its answer is trusted no further than that file."""
        apis = [function.api for function in facts.functions]
        texts = [text for api in apis for text in (api.name, api.category, api.group or "")]
        texts += (text for library in facts.libraries for text in (library.path, library.version or ""))
        if not (
            all(map(str.isprintable, texts))
            and self._catalog.specs.keys() >= {api.lib for api in apis} | facts.libs
            and self._readers >= {api.reader_config.reader for api in apis if api.reader_config}
            and set(facts.requests) <= set(range(len(self._catalog.requests)))
        ):
            raise Unanswered("the process that read it gave a malformed answer")
        with self._lock:
            self._coverage.add((self._catalog.requests[index] for index in facts.requests), set(facts.names))

    def _about(
        self,
        file: MappedFile,
        user: User,
        kind: type[T],
        method: str,
        *arguments: Hashable,
        check: Callable[[T], None] | None = None,
    ) -> T:
        question = Question(method, arguments, file.content, file.path)
        if cached := self._answers.get(question):
            return cast(T, cached[0])
        # A user's own file is read with that user's rights. Any other needs no rights at all, as it is open already.
        rights = user if user.uid and user.uid == file.uid else (NOBODY, NOBODY)
        mapped_by = None if has_lasting_identity(file) else user.uid
        confinement = Confinement(*rights, file.uid, file.content.device, mapped_by)
        return self._ask(confinement, question, file, _FILE_LIMIT_S, kind, check)

    def _ask(
        self,
        confinement: Confinement,
        question: Question,
        file: MappedFile | None,
        limit_s: float,
        kind: type[T],
        check: Callable[[T], None] | None = None,
    ) -> T:
        with self._one_at_a_time(question):
            if cached := self._answers.get(question):
                return cast(T, cached[0])
            encoded, sources = self._stored.find(file, confinement, question) if file else None, None
            with _explained(limit_s):
                if encoded is None:
                    parsed = self._pool.ask(confinement, question, [file.fd] if file else [], limit_s)
                    encoded, sources = parsed.encoded, parsed.sources
                answer = msgspec.msgpack.decode(encoded, type=kind)
            if check:
                check(answer)
            if file and sources:
                self._stored.store(file, confinement, question, encoded, sources)
            self._answers.put(question, (answer,), len(encoded) + _BYTES_PER_ENTRY)
            return answer

    def _one_at_a_time(self, question: Question) -> threading.Semaphore:
        """A job's ranks ask the same question together. One gets the answer, and the others find it cached.

        Ranks may ask about different bodies. In turn, they get the one parser that has searched that file's jumps.
        """
        if question.method == "place_bodies":
            question = question._replace(arguments=())
        with self._lock:
            return self._asking.setdefault(question, threading.Semaphore())


@contextmanager
def _explained(limit_s: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Unanswered(f"reading it took over {limit_s} s") from None
    except ChildProcessError as error:
        raise Unanswered(str(error)) from None
    except (ConnectionError, msgspec.MsgspecError):
        raise Unanswered("the process that read it failed") from None
