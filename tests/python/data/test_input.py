"""JSON, JSON Lines and compressed files as people really have them."""

import gzip
import json
import os
import re
import struct
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.blocks import (
    complaint,
    contents,
    converted,
    data,
    launch,
    output,
    refusal,
    save,
    texts,
)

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
    "UTF-16, big end": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "UTF-16 and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\t\n\n")).encode(),
    "no last newline": CLEAN[:-1].encode(),
    "an array on one line": json.dumps(VALUES).encode(),
    "an indented array": json.dumps(VALUES, indent=2).encode("utf-8-sig"),
    "indented objects": "\r\n".join(json.dumps(v, indent=1) for v in VALUES).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "two gzips": b"".join(
        gzip.compress(part.encode()) for part in (CLEAN[:99], CLEAN[99:])
    ),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_it_was_saved_reads_like_a_clean_one(way, tmp_path):
    name = "in.JSON" if way == "an array on one line" else "in.jsonl"
    (source := tmp_path / name).write_bytes(SAVED[way])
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


@pytest.mark.parametrize(
    "way", ["gzip", "zstd", "an indented array", "indented objects"]
)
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
    assert len(os.listdir(target)) == 4 and (target / "notes.txt").read_text() == "mine"


def test_the_space_needed_is_that_of_the_records_as_they_are_written(tmp_path):
    repeated = pa.table({"text": [f"{k % 10}" * 200 for k in range(20_000)]})
    pq.write_table(repeated, tmp_path / "in.parquet")
    floats = save(tmp_path / "in.jsonl", [json.dumps([0.5] * 50).encode()] * 5000)
    for source in (tmp_path / "in.parquet", floats):
        needed = data("convert", source, tmp_path / "x", "--dry-run")["bytes"]
        assert 1 <= needed / converted(tmp_path, source)[1]["bytes"] < 1.1


def test_a_line_that_is_a_list_is_one_record(tmp_path):
    chat = [{"role": "user"}, {"role": "assistant"}]
    (source := tmp_path / "in.jsonl").write_text(json.dumps(chat) + "\n")
    assert converted(tmp_path, source)[0] == [chat]
    assert converted(tmp_path, source, "--format", "json")[0] == chat
    assert converted(tmp_path, "-", "--lines", given=source.read_bytes())[0] == [chat]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_that_wraps_the_records_needs_its_field(tmp_path, indent):
    wrapper = {"about": {"data": 1, "x": '"data": ['}, "tags": ["data"], "data": VALUES}
    (source := tmp_path / "in.json").write_text(
        json.dumps(wrapper | {"n": 1}, indent=indent)
    )
    assert "--field data" in complaint("convert", source, tmp_path / "x", "--skip-bad")
    small = ["--memory", "32MiB", "--threads", 8]
    assert converted(tmp_path, source, "--field", "data", *small)[0] == VALUES
    assert converted(tmp_path, source, "--format", "json")[0] == [wrapper | {"n": 1}]
    for field, cause in [("rows", "only about, tags, data and n"), ("n", "no list")]:
        assert cause in refusal("convert", source, tmp_path / "x", "--field", field)
    source.write_text(source.read_text()[:-1])
    assert "ends before" in refusal(
        "convert", source, tmp_path / "x", "--field", "data"
    )
    source.write_text(json.dumps(VALUES[1], indent=indent))
    assert converted(tmp_path, source)[0] == [VALUES[1]]


NOT_JSON = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\nsize 1\n",
    "--format csv": b"id,text\n1,a\n2,b\n",
    "tsv or text": b"Chapter one\n1\nIt was dark.\nIt rained.\n",
    "byte-order mark": LINES[0].encode("utf-16-le"),
    "tar archive": gzip.compress(tarfile.TarInfo("a.jsonl").tobuf() + bytes(1024)),
    "pandas": b'{"a":{"0":1,"1":2},"b":{"0":3,"1":4}}',
    "--field data": b'{"data": [{"a": 1}, {"a": 2}]}',
    "zip archive": b"PK\x03\x04" + bytes(40),
    "Parquet must be a plain file": gzip.compress(b"PAR1" + bytes(40)),
}


@pytest.mark.parametrize("cause", NOT_JSON)
def test_what_is_not_json_is_named_and_never_skipped(tmp_path, cause):
    (source := tmp_path / "in.json").write_bytes(NOT_JSON[cause])
    for given, options in [(source, []), (source, ["--skip-bad"]), ("-", [])]:
        said = complaint(
            "convert", given, tmp_path / "x", *options, given=NOT_JSON[cause]
        )
        assert cause in said and "--skip-bad" not in said


def test_a_bad_first_line_does_not_hide_that_a_file_is_json_lines(tmp_path):
    for first in (b"Exported today", b'{"id": '):
        source = save(tmp_path / "in.jsonl", [first, b'{"id": 1}', b'{"id": 2}'])
        assert "line 1" in refusal("convert", source, tmp_path / "x")
        assert converted(tmp_path, source, "--skip-bad")[0] == [{"id": 1}, {"id": 2}]


def zstd_frame(content, window_log):
    """One raw block with that window, which ``zstd --long`` gives to a pipe."""
    header = struct.pack("<IBB", 0xFD2FB528, 0, (window_log - 10) << 3)
    return header + (len(content) << 3 | 1).to_bytes(3, "little") + content


@pytest.mark.parametrize("window_log", [27, 28, 31])
def test_a_long_zstd_window_is_read_with_the_memory_that_is_named(tmp_path, window_log):
    frame = zstd_frame(b"1\n2\n", window_log)
    (source := tmp_path / "in.jsonl.zst").write_bytes(frame)
    for name in (source, "-"):
        if window_log == 27:
            assert converted(tmp_path, name, given=frame)[0] == [1, 2]
            continue
        said = refusal("convert", name, tmp_path / "x", given=frame)
        needed = int(re.search(r"--memory (\d+)MiB", said)[1])
        assert converted(tmp_path, name, "--memory", f"{needed}MiB", given=frame)[
            0
        ] == [1, 2]
        less = ["--memory", f"{needed - 1}MiB"]
        assert refusal("convert", name, tmp_path / "x", *less, given=frame) == said
    source.write_bytes(zstd_frame(b"0\n" * 100, 20) + zstd_frame(b"1\n", 30))
    memory = refusal("convert", source, tmp_path / "x").split()[-1]
    assert converted(tmp_path, source, "--memory", memory)[0] == [0] * 100 + [1]
