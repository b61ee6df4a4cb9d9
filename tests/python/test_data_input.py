"""JSON Lines and Parquet as people really have them."""

import gzip
import json
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blocks import contents, data, launch, output, payloads, refusal, save, texts

VALUES = [
    {"id": k, "text": f"naïve 数据 😀 \u2028{k}", "more": [k / 4, None]}
    for k in range(9000)
]
LINES = [json.dumps(value, ensure_ascii=False) for value in VALUES]
CLEAN = "\n".join(LINES) + "\n"
SAVED = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big end, no mark": CLEAN.encode("utf-16-be"),
    "UTF-16 and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\t\n\n")).encode(),
    "no last newline": CLEAN[:-1].encode(),
    "an array on one line": json.dumps(VALUES).encode(),
    "an indented array": json.dumps(VALUES, indent=2).encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode()),
    "two gzips": b"".join(
        gzip.compress(part.encode()) for part in (CLEAN[:99], CLEAN[99:])
    ),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


def converted(folder, *arguments, **options):
    report = data(
        "convert", *arguments, folder / "out", "--no-shuffle", "--replace", **options
    )
    return [pickle.loads(payload) for payload in payloads(folder / "out")], report


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_it_was_saved_reads_like_a_clean_one(way, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(SAVED[way])
    assert converted(tmp_path, source)[0] == VALUES
    assert converted(tmp_path, "-", given=SAVED[way])[0] == VALUES
    data("shuffle", source, tmp_path / "mixed.jsonl")
    mixed = [
        json.loads(line)
        for line in (tmp_path / "mixed.jsonl").read_bytes().splitlines()
    ]
    assert sorted(mixed, key=lambda value: value["id"]) == VALUES != mixed


def test_stray_files_in_a_folder_are_left_out_and_named(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "old").mkdir()
    (folder / "a.jsonl").write_text("\n".join(LINES[:5]))
    (folder / "b.JSONL.gz").write_bytes(gzip.compress("\n".join(LINES[5:]).encode()))
    strays = {"README.md": "# x", "a.jsonl~": LINES[0], "info.json": '{\n"a": 1\n}'}
    for name, text in (strays | {".DS_Store": "\0", "._a.jsonl": "\0"}).items():
        (folder / name).write_text(text)
    values, report = converted(tmp_path, folder)
    assert values == VALUES
    assert all(name in report["notes"][0] for name in [*strays, "old"])


def test_a_bad_line_is_named_or_else_skipped(tmp_path):
    lines = texts(30_000)
    lines[20_000:20_000] = ['{"é": 1,, }'.encode(), b"", b'"\xff"', b"[1, 2"]
    source = save(tmp_path / "in.jsonl", lines)
    assert f"{source}, line 20001, column 9" in refusal(
        "convert", source, tmp_path / "out"
    )
    assert os.listdir(tmp_path) == ["in.jsonl"]
    values, report = converted(tmp_path, source, "--skip-bad")
    assert [value["id"] for value in values] == list(range(30_000))
    assert report["skipped"] == 3
    assert [bad.split(", ")[1] for bad in report["bad"]] == [
        "line 20001",
        "line 20003",
        "line 20004",
    ]


def test_every_skipped_line_is_listed(tmp_path):
    source = save(tmp_path / "in.jsonl", [b"1"] + [b"x"] * 500)
    _, said = launch("convert", source, tmp_path / "out", "--skip-bad").communicate()
    assert said.count(b"skipped /") == 500


@pytest.mark.parametrize("way", ["gzip", "zstd", "an indented array"])
def test_a_file_that_is_cut_off_is_refused_even_with_skip_bad(way, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(SAVED[way][:-30])
    assert str(source) in refusal("convert", source, tmp_path / "out", "--skip-bad")


def test_limits_are_named(tmp_path):
    def convert(line, *options):
        return refusal(
            "convert", save(tmp_path / "in", [b"1", line]), tmp_path / "out", *options
        )

    assert "200" in convert(b"[" * 1_000_000)
    assert "4300" in convert(b"9" * 100_000).replace(",", "")
    assert "--memory" in convert(b'"%s"' % (b"a" * (3 << 20)), "--memory", "32MiB")
    assert "--block-size" in convert(b'"%s"' % (b"a" * 200), "--block-size", 128)
    assert "--memory" in refusal("convert", "/dev/zero", tmp_path / "out")
    assert "32MiB" in refusal(
        "convert", "-", tmp_path / "out", "--memory", "1MB", status=2
    )
    assert "nowhere" in refusal("convert", tmp_path / "nowhere", tmp_path / "out")
    for name in ("meta.bin", "../x", ""):
        refusal("convert", "-", tmp_path / "out", "--name", name, status=2)
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("packing", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_gives_the_rows_that_pyarrow_does(packing, tmp_path):
    rows = [
        v | {"ok": k % 3 == 0, "in": {"big": 2**62 + k, "tags": ["a"] * (k % 3)}}
        for k, v in enumerate(VALUES)
    ]
    source = tmp_path / "in.parquet"
    pq.write_table(
        pa.Table.from_pylist(rows), source, compression=packing, row_group_size=4000
    )
    assert converted(tmp_path, source)[0] == rows
    some = converted(tmp_path, source, "--columns", "id,text")[0]
    assert some == [{"id": row["id"], "text": row["text"]} for row in rows]
    wrong = ("--columns", "txt")
    assert "txt" in refusal("convert", source, tmp_path / "x", *wrong, status=2)
    source.write_bytes(source.read_bytes()[:-9])
    assert str(source) in refusal("convert", source, tmp_path / "x")


def test_columns_are_the_keys_of_json(tmp_path):
    (source := tmp_path / "in.jsonl").write_text(CLEAN)
    assert converted(tmp_path, source, "--columns", "id")[0] == [
        {"id": v["id"]} for v in VALUES
    ]
    wrong = ("--columns", "txt")
    assert "txt" in refusal("convert", source, tmp_path / "x", *wrong)


def test_a_target_that_exists_is_kept_unless_the_user_says_so(tmp_path):
    source, target = save(tmp_path / "in.jsonl", [b"1", b"2"]), tmp_path / "out"
    (tmp_path / "out_tmp").mkdir()
    data("convert", source, target, "--no-shuffle")
    (target / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert "exists" in refusal("convert", source, target)
    assert "mixed" in refusal(
        "convert", source, target, "--append", "--serializer", "json"
    )
    assert "data" in refusal("convert", "-", target, "--append", "--name", "data")
    assert "both" in refusal("shuffle", target, target, "--replace", status=2)
    assert (
        data("convert", source, target, "--replace", "--dry-run")["space"][0]["needed"]
        > 0
    )
    assert contents(tmp_path) == before
    data("convert", "-", target, "--append", given=b"3")
    assert output("cat", target) == b"1\n2\n3\n"
    data("convert", "-", target, "--replace", given=b"4")
    assert output("cat", target) == b"4\n"
    assert len(os.listdir(target)) == 3 and (target / "notes.txt").read_text() == "mine"


def test_the_space_needed_is_that_of_the_records_as_they_are_written(tmp_path):
    repeated = pa.table({"text": [f"{k % 10}" * 200 for k in range(20_000)]})
    pq.write_table(repeated, tmp_path / "in.parquet")
    floats = save(tmp_path / "in.jsonl", [json.dumps([0.5] * 50).encode()] * 5000)
    for source in (tmp_path / "in.parquet", floats):
        needed = data("convert", source, tmp_path / "x", "--dry-run")["bytes"]
        assert 1 <= needed / converted(tmp_path, source)[1]["bytes"] < 1.1
