"""Saves profiles under `--profile-dir`, as FOLDER/UID/JOB/HOST.json.

The folders belong to root, so that no user can redirect what root writes.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.file import json_pieces
from ebpf_trace.profile.labels import LAUNCH
from ebpf_trace.profile.model import Profile
from ebpf_trace.text import printable


class Shelf:
    def __init__(self, folder: str) -> None:
        self._name = printable(folder)
        with self._explained():
            os.makedirs(folder, 0o755, exist_ok=True)
            # Keep the folder open, because the owner of a folder above it could swap it for another.
            self._folder = Path(f"/proc/self/fd/{os.open(folder, os.O_RDONLY | os.O_DIRECTORY)}")
            found = self._folder.stat()
        if found.st_uid != os.geteuid() or found.st_mode & 0o022 or not os.access(self._folder, os.W_OK):
            raise TraceError(
                f"{self._name} must be writable by root and by nobody else.",
                "Give --profile-dir a new folder, such as /var/lib/ebpf-trace.",
            )

    def place_for(self, uid: int, labels: Mapping[str, str]) -> Path:
        """Picks an unused file name for the job. An earlier exporter may already have saved the same job."""
        pod = "_".join(filter(None, map(labels.get, ("namespace", "pod"))))
        job = labels.get("slurm_job") or pod or labels.get(LAUNCH) or "nojob"
        folder = self._folder
        with self._explained():
            for name in (str(uid), _plain(job)):
                folder /= name
                with suppress(FileExistsError):
                    folder.mkdir()
                    folder.chmod(0o755)
        host = _plain(os.uname().nodename)
        names = (folder / (f"{host}.{number}.json" if number > 1 else f"{host}.json") for number in count(1))
        return next(name for name in names if not name.exists())

    def put(self, place: Path, uid: int, profile: Profile) -> None:
        draft = place.with_name(f".{os.urandom(6).hex()}.tmp")
        with self._explained():
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "w", encoding="utf-8") as file:
                    file.writelines(json_pieces(profile))
                    file.flush()
                    os.fsync(file.fileno())
                    os.fchown(file.fileno(), uid, -1)
                draft.replace(place)
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TraceError(f"cannot keep profiles in {self._name}: {error.strerror}") from None


def _plain(name: str) -> str:
    return re.sub(r"^\.|[^\w.+-]", "_", name, flags=re.ASCII)[:200]
