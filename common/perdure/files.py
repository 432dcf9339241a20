"""File operations that a concurrent reader or a power loss must not catch half done."""

import os
from pathlib import Path


def replace_private_file(path: Path, content: bytes) -> None:
    """Replaces the file in one step. The file, and a directory made for it, are private."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.new")
    temporary.touch(mode=0o600)
    temporary.write_bytes(content)
    temporary.replace(path)


def sync_directory(directory: Path) -> None:
    """Makes the creation or renaming of a file in the directory survive a power loss."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
