"""Write a file so that it is either complete or as it was."""

import os
import shutil
import tempfile
from pathlib import Path

from misspec.errors import SpecificationError


def require_writable(path: Path) -> None:
    """Fail before the work rather than after it."""
    if path.is_dir():
        raise SpecificationError(f"{path} is a folder. Name a file to write.")
    if not path.parent.is_dir():
        raise SpecificationError(
            f"There is no folder {path.parent} to write {path.name} in. Create it first."
        )


def write_atomically(path: Path, text: str) -> None:
    """Write UTF-8 beside the file, then move it into place. A link is followed, and permissions are kept."""
    content = text.encode("utf-8", "backslashreplace")
    try:
        if path.exists() and not path.is_file():  # a pipe or device, which must not be replaced
            path.write_bytes(content)
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".misspec-") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise SpecificationError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
