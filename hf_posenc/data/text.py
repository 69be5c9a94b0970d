"""Users' files, folders and datasets, read as rows and as documents."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_posenc.checks import PathLike
from hf_posenc.errors import InputError

SUFFIXES = (".txt", ".md", ".jsonl", ".json", ".csv", ".parquet")
USUAL_COLUMNS = ("text", "content", "document", "body", "code", "messages", "conversations")
_NOT_SPACE = re.compile(r"\S")
_ENCODING = "utf-8-sig"

Row = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its values under lower-case names."""
Conversation = list[dict[str, str]]


def built_in(*, training: bool = False) -> list[str]:
    """Return half of Python's language reference. The two halves share no paragraph."""
    from pydoc_data.topics import topics

    # Some topics repeat whole sections of others.
    parts = [part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n")]
    paragraphs = list(dict.fromkeys(part for part in parts if part.strip()))
    middle = len(paragraphs) // 2
    return ["\n\n".join(paragraphs[:middle] if training else paragraphs[middle:])]


def documents(source: PathLike, column: str | None = None) -> Iterator[str]:
    """Yield the text of each row that has any. A conversation becomes ``role: content`` lines."""
    for _, entry in entries(source, column):
        if isinstance(entry, list):
            entry = "\n".join(f"{turn['role']}: {turn['content']}" for turn in entry)
        yield entry


def entries(source: PathLike, column: str | None) -> Iterator[tuple[str, str | Conversation]]:
    """Yield the text or the conversation of each row that has one, and where it stands."""
    found = False
    for where, row in rows(source):
        value = row[pick_column(row, column, where)]
        if value is not None and not isinstance(value, str | list):
            raise InputError(f"{where}: expected text, and found {type(value).__name__}")
        if (
            entry := messages(value, where)
            if isinstance(value, list)
            else clean(value or "", where)
        ):
            found = True
            yield where, entry
    if not found:
        raise InputError(f"{source} holds no text")


def clean(text: str, where: str) -> str:
    """Return text with plain line ends and no blank edges."""
    if "\0" in text:
        raise InputError(f"{where} holds NUL characters, so it is not UTF-8 text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} holds half of a Unicode character") from error
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def messages(turns: list[Any], where: str) -> Conversation:
    """Return a conversation as roles and contents. ShareGPT's ``from`` and ``value`` serve too."""
    found = []
    for turn in turns:
        turn = _named(turn, where) if isinstance(turn, dict) else {}
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if not isinstance(role, str) or not isinstance(content, str):
            raise InputError(f"{where}: each turn of a conversation needs a role and a content")
        role = {"human": "user", "gpt": "assistant"}.get(role.lower(), role.lower())
        found.append({"role": role, "content": clean(content, where)})
    return found


def pick_column(row: dict[str, Any], column: str | None, where: str) -> str:
    """Return the column that was asked for, or else a usual one."""
    wanted = USUAL_COLUMNS if column is None else (column.strip().lower(),)
    if names := [name for name in wanted if name in row]:
        return names[0]
    lacking = "no column named 'text'" if column is None else f"no column named {column!r}"
    raise InputError(
        f"{where} has {lacking}. Its columns are: {', '.join(row)}. Name one as text_column."
    )


def rows(source: PathLike) -> Iterator[Row]:
    """Yield the rows of a file, a folder of files, or a ``datasets`` name, reading on demand."""
    path = Path(source).expanduser()
    if not str(source).strip():
        raise InputError("The name of the text is empty")
    if path.is_dir():
        files = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in SUFFIXES
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not files:
            raise InputError(f"{source} holds no file that ends in {', '.join(SUFFIXES)}")
        for file in files:
            yield from _file_rows(file)
    elif path.exists():
        yield from _file_rows(path)
    elif path.suffix.lower() in SUFFIXES or path.is_absolute() or str(source).startswith("."):
        raise InputError(f"There is no file or folder {source}")
    else:
        yield from _dataset_rows(str(source))


def _named(row: Any, where: str) -> dict[str, Any]:
    if isinstance(row, str | list):
        return {"text": row}
    if not isinstance(row, dict):
        raise InputError(f"{where}: expected an object or a string; got {row!r}")
    named = {str(key).strip().lower(): value for key, value in row.items()}
    if len(named) < len(row):
        raise InputError(f"{where} has names that differ only in letter case: {', '.join(row)}")
    return named


@contextlib.contextmanager
def _explained(where: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 text. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{where} is not valid JSON: {error}") from error
    except (OSError, RecursionError, csv.Error) as error:
        raise InputError(f"Cannot read {where}: {error}") from error


def _file_rows(path: Path) -> Iterator[Row]:
    readers = {".txt": _plain, ".md": _plain, ".jsonl": _jsonl, ".json": _json, ".csv": _csv}
    if (read := (readers | {".parquet": _parquet}).get(path.suffix.lower())) is None:
        raise InputError(f"Cannot read {path}: its name must end in {', '.join(SUFFIXES)}")
    with _explained(path):
        for where, row in read(path):
            yield where, _named(row, where)


def _plain(path: Path) -> Iterator[tuple[str, Any]]:
    yield str(path), path.read_text(_ENCODING)


def _jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open(encoding=_ENCODING) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                with _explained(where := f"{path}, line {number},"):
                    row = json.loads(line)
                yield where.rstrip(","), row


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """Read a list of rows, one row, a row a line as datasets writes, or pandas' columns."""
    content, decoder, found, at = path.read_text(_ENCODING).strip(), json.JSONDecoder(), [], 0
    while True:
        data, at = decoder.raw_decode(content, at)
        found += data if isinstance(data, list) else _from_columns(data)
        if not (following := _NOT_SPACE.search(content, at)):
            break
        at = following.start()
    for number, row in enumerate(found, 1):
        yield f"{path}, entry {number}", row


def _from_columns(data: Any) -> list[Any]:
    columns = list(data.values()) if isinstance(data, dict) else []
    if columns and all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in columns):
        return [{name: column.get(row) for name, column in data.items()} for row in columns[0]]
    return [data]


def _csv(path: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding=_ENCODING, newline="") as lines:
        first = next((line for line in lines if line.strip()), "")
        # Spreadsheets in many countries write semicolons, and the headings show which is in use.
        mark = max(",;\t", key=first.count)
        reader = csv.reader(itertools.chain([first], lines), delimiter=mark, strict=True)
        table = (row for row in reader if any(map(str.strip, row)))
        header = next(table, [])
        for number, row in enumerate(table, 2):
            if len(row) != len(header):
                raise InputError(
                    f"{path}, row {number}, has {len(row)} fields under {len(header)} headings. "
                    "Put text that holds commas in quotes."
                )
            yield f"{path}, row {number}", dict(zip(header, row, strict=True))


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        batches = parquet.ParquetFile(path).iter_batches(64)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from error


def _dataset_rows(source: str) -> Iterator[Row]:
    """Stream ``name``, ``name:config`` or ``name:config:split``."""
    import datasets

    name, config, split = [*source.split(":", 2), "", ""][:3]
    try:
        stream = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(
            f"{source} is no file or folder, nor a dataset that loads: {cause}"
        ) from error
    for number, row in enumerate(stream, 1):
        yield (where := f"{source}, row {number}"), _named(row, where)
