"""Text files as people save them."""

import csv
import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from hf_posenc.data import text

DOCUMENTS = ['One, "two".\nThree \u00e9\u4e2d\u2028.', "NA", "x" * 200_000]


def as_csv(mark=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=mark, lineterminator="\n").writerows(
        [("id", " Text"), *enumerate(DOCUMENTS)]
    )
    return buffer.getvalue()


CONTENTS = {
    "a.jsonl": "\n\n".join(json.dumps({"id": 1, "Text": d}, ensure_ascii=False) for d in DOCUMENTS),
    "a.JSON": json.dumps([{"content": d, "title": "t"} for d in DOCUMENTS], indent=1),
    "strings.json": json.dumps(DOCUMENTS),
    "lines.json": "\n".join(json.dumps({"text": d}) for d in DOCUMENTS) + "\n",
    "columns.json": json.dumps({"text": dict(enumerate(DOCUMENTS))}),
    "a.csv": as_csv(),
    "semicolons.csv": as_csv(";"),
    "tabs.csv": as_csv("\t"),
    "a.txt": DOCUMENTS[0],
    "a.md": DOCUMENTS[0],
}


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_format_gives_the_same_documents(name, encoding, newline, tmp_path):
    (path := tmp_path / name).write_text(f"\n{CONTENTS[name]}\n\n", encoding, newline=newline)
    assert list(text.documents(path)) == DOCUMENTS[: 1 if name in ("a.txt", "a.md") else 3]


def test_parquet_a_folder_and_a_named_column(tmp_path):
    table = pyarrow.table({"story": [*DOCUMENTS, None], "text": ["other"] * 4})
    parquet.write_table(table, tmp_path / "b.parquet")
    assert list(text.documents(tmp_path / "b.parquet", "Story")) == DOCUMENTS
    (tmp_path / "a.txt").write_text("first")
    (tmp_path / "._a.txt").write_bytes(b"\0\5\26\7")
    assert list(text.documents(tmp_path)) == ["first", *["other"] * 4]


def test_a_dataset_name_streams(tmp_path, monkeypatch):
    import datasets

    (path := tmp_path / "a.jsonl").write_text(CONTENTS["a.jsonl"], "utf-8")
    load, calls = datasets.load_dataset, []

    def from_disk(name, config, **keywords):
        calls.append((name, config, keywords))
        return load("json", data_files={"test": str(path)}, **keywords)

    monkeypatch.setattr(datasets, "load_dataset", from_disk)
    assert list(text.documents("someone/books:en:test")) == DOCUMENTS
    assert calls == [("someone/books", "en", {"split": "test", "streaming": True})]


def test_conversations(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"from": "gpt", "value": "Hello"}]
    (path := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    assert list(text.documents(path)) == ["user: Hi\nassistant: Hello"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "caf\u00e9".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"a": "x", "b": "y"}', "columns are: a, b"),
        ("a.jsonl", b'{"text": 5}', "expected text"),
        ("a.csv", b"id\n1\n2", "no column named 'text'"),
        ("a.csv", b"id,text\n1,a, b", "row 2, has 3 fields"),
        ("a.csv", b'id,text\n1,"a', "Cannot read"),
        ("a.parquet", b"text", "not a Parquet file"),
        ("a.pdf", b"text", "must end in"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(name, content, message, tmp_path):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(text.documents(path))


def test_the_halves_of_the_built_in_text_share_no_paragraph():
    training, evaluation = (set(text.built_in(training=t)[0].split("\n\n")) for t in (True, False))
    assert min(len(training), len(evaluation)) > 500
    assert not training & evaluation
