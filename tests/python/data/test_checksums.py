"""Checksums beside the index, and adding the same records twice."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import zwerm
from data.blocks import (
    CASES,
    case,
    checksums,
    complaint,
    contents,
    data,
    index,
    output,
    payloads,
    refusal,
    save,
    texts,
    write,
)
from harness import golden
from zwerm.data import Dataset

LINES = texts(1000)
AS_JSON = ["--serializer", "json", "--block-size", 8192]


@pytest.fixture
def folder(tmp_path):
    source = save(tmp_path / "in.jsonl", LINES)
    data("convert", source, tmp_path / "set", "--no-shuffle", *AS_JSON)
    return tmp_path / "set"


def zero_a_tail(content):
    start = content.index(LINES[90]) - 5
    end = (start // 8192 + 1) * 8192
    return content[:start] + bytes(end - start) + content[end:]


def swap_blocks(content):
    return content[:8192] + content[16384:24576] + content[8192:16384] + content[24576:]


DAMAGE = {
    "a zeroed tail": zero_a_tail,
    "a changed byte": lambda content: content.replace(b'"id": 90,', b'"id": 98,'),
    "swapped blocks": swap_blocks,
}


def spoil(folder, kind):
    (folder / "data").write_bytes(DAMAGE[kind]((folder / "data").read_bytes()))


@pytest.mark.parametrize("kind", DAMAGE)
def test_every_reader_names_a_damaged_block_and_gives_none_of_it(
    kind, folder, tmp_path
):
    spoil(folder, kind)
    with pytest.raises(zwerm.BadDataset) as raised:
        list(Dataset(folder))
    said = [
        str(raised.value),
        refusal("verify", folder),
        refusal("shuffle", folder, tmp_path / "out"),
        refusal("merge", write(tmp_path / "other", [1]), folder),
    ]
    assert all(str(folder / "data") in text and "damaged" in text for text in said)
    assert all("offset 8192" in text for text in said[1:]), said
    printed = output("cat", folder, "--limit", 92, status=1).splitlines()
    assert printed == LINES[: len(printed)]


def test_a_scatter_checks_the_block_in_which_a_share_ends(cluster, tmp_path):
    root, lines = cluster.folder / "data", texts(4000, 1000)
    source = save(tmp_path / "in.jsonl", lines)
    data("convert", source, root / "summed", "--no-shuffle", "--serializer", "json")
    words = [
        "data",
        "scatter",
        "summed",
        "{node}/summed",
        "--from",
        "n0",
        "--to",
        "n1,n2",
    ]
    cluster.zwerm(*words, "--weights", "1,9")
    assert payloads(root / "n1/summed") == lines[:400] and checksums(root / "n1/summed")
    with (root / "summed/data").open("r+b") as file:
        file.seek(file.read(1 << 20).index(b'"id": 90,'))
        file.write(b'"id": 98,')
    said = cluster.zwerm(*words, "--weights", "1,8", "--replace", status=1)
    assert "checksum" in said["error"]["message"]
    assert payloads(root / "n1/summed") == lines[:400]


def test_a_dataset_without_checksums_is_counted_and_can_be_given_them(folder):
    stored, order = contents(folder), list(Dataset(folder))
    (folder / "meta.crc").unlink()
    assert list(Dataset(folder)) == order
    report = data("verify", folder)
    assert "sound" not in report["text"] and "zwerm data checksum" in report["notes"][0]
    assert not data("info", folder)["files"][0]["has_checksums"]
    data("checksum", folder, "--dry-run")
    assert not checksums(folder)
    data("checksum", folder)
    assert contents(folder) == stored and "sound" in data("verify", folder)["text"]

    (folder / "meta.crc").unlink()
    spoil(folder, "a zeroed tail")
    with pytest.raises(zwerm.BadDataset, match="index lists 1000"):
        Dataset(folder)
    assert "index lists 1000" in refusal("checksum", folder)


def test_every_job_keeps_the_checksums_right(folder, tmp_path):
    def check(*words):
        data(*words)
        payloads(folder)
        assert list(checksums(folder)) == [
            entry["file_name"] for entry in index(folder)
        ]

    check("merge", folder, CASES / "masked")
    check(
        "convert", save(tmp_path / "more.jsonl", texts(9)), folder, "--append", *AS_JSON
    )
    check("mask", folder, "data")
    (folder / "part_0").unlink()
    check("compact", folder)
    for seed in (1, 2):
        check("shuffle", CASES / "json", folder, "--replace", "--seed", seed)


def test_another_program_may_change_the_index_alone(folder):
    write(folder, ["added"], name="theirs")
    assert len(list(Dataset(folder))) == 1001 == data("verify", folder)["records"]
    (folder / "meta.bin").unlink()
    write(folder, ["rewritten"])
    assert list(Dataset(folder)) == ["rewritten"]
    assert data("verify", folder)["records"] == 1


@pytest.mark.parametrize(
    "change", [("]]", "]"), ("[[", "[[1"), ('"version":1', '"version":2')]
)
def test_damaged_checksums_are_named(folder, change):
    stored = folder / "meta.crc"
    stored.write_text(stored.read_text().replace(*change))
    assert "meta.crc, line 1" in complaint("verify", folder)
    with pytest.raises(zwerm.BadDataset, match=r"meta\.crc, line 1"):
        Dataset(folder)


def test_stored_checksums_are_read_and_written_as_they_were(tmp_path):
    stored, folder = golden.FOLDER / "masked.meta.crc", case("masked", tmp_path)
    data("checksum", folder)
    assert (folder / "meta.crc").read_bytes() == stored.read_bytes()
    assert (folder / "meta.bin").read_bytes() == (
        CASES / "masked/meta.bin"
    ).read_bytes()
    shutil.copy(stored, folder / "meta.crc")
    assert len(list(Dataset(folder))) == 57 and not data("verify", folder)["notes"]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_the_same_append_twice_adds_the_records_once(folder, tmp_path, has_checksums):
    more = save(tmp_path / "more.jsonl", [b"1", b"2", b"2"])
    words = ["convert", more, folder, "--append", *AS_JSON]
    assert data(*words)["records"] == 3
    if not has_checksums:
        (folder / "meta.crc").unlink()
    before, report = contents(folder), data(*words)
    assert (report["records"], report["file"]) == (0, "data_0")
    data("shuffle", write(tmp_path / "same", [2, 1, 2]), folder, "--append")
    data("merge", folder, tmp_path / "same")
    assert contents(folder) == before
    save(more, [b"1", b"1", b"2"])
    assert data(*words)["records"] == 3
    data("mask", folder, "data_1")
    assert data(*words)["file"] == "data_2"
    assert sorted(map(json.loads, payloads(folder)[1000:])) == [1, 1, 1, 2, 2, 2]


def test_the_same_append_at_once_adds_the_records_once(tmp_path):
    words = [
        "convert",
        save(tmp_path / "in.jsonl", LINES),
        tmp_path / "set",
        "--append",
    ]
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda _: data(*words, *AS_JSON), range(4)))
    assert sorted(report["records"] for report in reports) == [0, 0, 0, 1000]
    assert sorted(payloads(tmp_path / "set")) == sorted(LINES)
