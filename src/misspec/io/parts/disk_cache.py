"""Parsing text is most of a pass, so parsed columns are kept in a temporary file that has no name."""

import os
import pickle
import shutil
import tempfile
import threading
import weakref
from typing import IO, Any

FREE_BYTES = 4_000_000_000
"""Writing stops before the disk has less room than this."""


class Spool:
    """It serves only the process that made it, and is None once pickled."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def write(self, value: Any) -> tuple[int, int] | None:
        """Where the value was put, or None if there is no room for it."""
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        try:
            if shutil.disk_usage(_folder()).free - len(content) < FREE_BYTES:
                return None
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=_folder())  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                place = self._file.seek(0, os.SEEK_END), self._file.write(content)
                self._file.flush()
        except OSError:
            return None
        return place

    def read(self, place: tuple[int, int]) -> Any:
        assert self._file is not None
        with self._lock:
            self._file.seek(place[0])
            content = self._file.read(place[1])
        return pickle.loads(content)


def _folder() -> str:
    """/tmp is often held in memory, and /var/tmp is not."""
    is_chosen = "TMPDIR" in os.environ or not os.access("/var/tmp", os.W_OK)
    return tempfile.gettempdir() if is_chosen else "/var/tmp"
