"""Finds and reads manifest files."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from perdure.manifests.problems import Findings, Location, ManifestError
from perdure.manifests.source.documents import Document, decode, parse

MAX_FILE_BYTES = 1 << 20

_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_][^{}\n]*)\}|([A-Za-z_]\w*))", re.ASCII)


def find(paths: Iterable[Path], findings: Findings) -> list[Path]:
    """Each file named, and the YAML files directly in each directory named, once each.

    Hidden names are skipped: a mounted ConfigMap has a second copy of every file under `..data`,
    and editors leave lock files.
    """
    files: dict[object, Path] = {}
    for path in paths:
        try:
            found = sorted(filter(_is_manifest, path.iterdir())) if path.is_dir() else [path]
        except OSError as error:
            findings.problems += _unreadable(path, error).problems
            continue
        for file in found:
            files.setdefault(identity(file), file)
    return list(files.values())


def identity(file: Path) -> object:
    """Returns a value that is equal for all paths and links to the same file."""
    try:
        status = file.stat()
    except OSError:
        return file
    return status.st_dev, status.st_ino


def _is_manifest(file: Path) -> bool:
    hidden = file.name.startswith(".")
    return not hidden and file.suffix.lower() in (".yaml", ".yml") and not file.is_dir()


def read_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _unreadable(file, error) from None
    if len(content) > MAX_FILE_BYTES:
        cause = f"the file is larger than {MAX_FILE_BYTES >> 20} MiB"
        raise ManifestError([Location(file).problem(cause, "Split it, or check the path.")])
    return content


def _unreadable(path: Path, error: OSError) -> ManifestError:
    remedy = "Check the path."
    if isinstance(error, PermissionError):
        remedy = "Let this user read it."
    elif isinstance(error, IsADirectoryError):
        remedy = "Name a file in it."
    return ManifestError([Location(path).problem(f"cannot be read ({error.strerror})", remedy)])


def read_text(file: Path) -> str:
    return decode(read_bytes(file), file)


def expand(text: str, file: Path, environ: Mapping[str, str], findings: Findings) -> str:
    """Replaces `$VAR` and `${VAR}`. One that is not set becomes empty, as in Dapr."""
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        for braced, bare in _VARIABLE.findall(re.sub(r"(^|\s)#.*", "", line)):
            if (name := braced or bare) not in environ:
                warning = f"the environment variable {name} is not set, so it reads as empty"
                findings.warn(Location(file, number), warning)
    return _VARIABLE.sub(lambda match: environ.get(match[1] or match[2], ""), text)


def read(
    file: Path, findings: Findings, environ: Mapping[str, str] | None = None
) -> list[Document]:
    """The file's documents, with variables expanded if there is an `environ`."""
    try:
        text = read_text(file)
        text = text if environ is None else expand(text, file, environ, findings)
        return check_for_lost_content(parse(text, file), file, findings)
    except ManifestError as error:
        findings.problems += error.problems
        return []


def check_for_lost_content(
    documents: list[Document], file: Path, findings: Findings
) -> list[Document]:
    """Reports an empty file, and a resource that a missing `---` has overwritten."""
    if not documents:
        findings.warn(Location(file), "the file is empty")
    for document in documents:
        # With `---` forgotten, the next resource overwrites this one key by key.
        lost = str(document.overwritten).lower()
        if "actorstatestore" in lost or "workflowaccesspolicy" in lost:
            findings.problems += document.flaws
    return documents
