"""The block format, against datasets that the original code wrote."""

import json
import os
import pickle

import pytest

import zwerm
from data.blocks import (
    CASES,
    case,
    contents,
    data,
    expected,
    figures,
    output,
    payloads,
    refusal,
    write,
)

pytestmark = pytest.mark.quick


SOUND = sorted({path.name for path in CASES.iterdir()} - {"legacy-v0", "deleted"})


def read(folder, *place):
    return figures(zwerm.data.Dataset(folder, *place, serializer="raw"))


def wanted(among):
    return {key: among[key] for key in ("records", "sha256")}


@pytest.mark.parametrize("name", SOUND)
def test_a_reference_dataset_gives_its_figures(name):
    folder, given = CASES / name, expected(name)
    assert read(folder) == wanted(given)
    shares = [
        list(zwerm.data.Dataset(folder, k, 3, serializer="raw")) for k in range(3)
    ]
    assert figures(payload for share in shares for payload in share) == wanted(given)
    info = data("info", folder, "--world-size", 3)
    assert (info["records"], info["payload_bytes"]) == (
        given["records"],
        given["payload_bytes"],
    )
    assert info["serializer"] == (given["serializer"] if given["records"] else None)
    assert info["rank_records"] == [len(share) for share in shares]
    assert bool(info["warnings"]) == (0 in info["rank_blocks"])
    assert data("verify", folder)["records"] == given["records"]
    assert len(output("cat", folder).splitlines()) == given["records"]


@pytest.mark.parametrize("name", sorted(set(SOUND) - {"empty"}))
def test_a_shuffle_keeps_the_payloads_of_a_reference_dataset(name, tmp_path):
    data("shuffle", CASES / name, tmp_path / "out")
    assert figures(payloads(tmp_path / "out")) == wanted(expected(name))


@pytest.mark.parametrize("name", ["json", "pickle", "values-json", "values-pickle"])
def test_cat_prints_the_values_as_python_does(name):
    lines = (CASES / name / "records.jsonl").read_bytes()
    assert output("cat", CASES / name) == lines
    assert (
        output("cat", CASES / name, "--limit", 2).splitlines() == lines.splitlines()[:2]
    )


@pytest.mark.parametrize(
    ("name", "source"), [("json", "records"), ("values-json", "input")]
)
def test_convert_writes_the_originals_bytes(name, source, tmp_path):
    options = [
        "--serializer",
        "json",
        "--no-shuffle",
        "--block-size",
        4096 * (1 + (name != "json")),
    ]
    data("convert", CASES / name / f"{source}.jsonl", tmp_path / "out", *options)
    for file in ("meta.bin", "data"):
        assert (tmp_path / "out" / file).read_bytes() == (
            CASES / name / file
        ).read_bytes()


def test_pickle_loads_what_json_reads(tmp_path):
    source = tmp_path / "in.jsonl"
    odd = [
        r'"\ud800 \udc00\ud83d\ude00"',
        "[NaN, -Infinity, 1e999, -0, -0.0]",
        str(-(7**900)),
    ]
    edges = [
        str(sign * 2**bits + by)
        for bits in (31, 32, 63, 64)
        for sign in (1, -1)
        for by in (-1, 0)
    ]
    text = (CASES / "values-json/input.jsonl").read_text() + "\n".join(odd + edges)
    source.write_text(text)
    data("convert", source, tmp_path / "out", "--no-shuffle")
    values = [pickle.loads(payload) for payload in payloads(tmp_path / "out")]
    assert repr(values) == repr([json.loads(line) for line in text.split("\n")])


def test_mask_compact_and_merge_write_the_expected_index(tmp_path):
    masked = case("masked", tmp_path)
    data("unmask", masked, "part_1")
    assert read(masked) == expected("masked")["after_unmask"]
    data("mask", masked, "part_1")
    assert contents(masked) == contents(CASES / "masked")
    assert 'no file "part_9"' in refusal("mask", masked, "part_9")

    deleted = case("deleted", tmp_path)
    assert data("info", deleted)["records"] == expected("deleted")["records"]
    with pytest.raises(zwerm.BadDataset, match="part_1"):
        read(deleted)
    data("compact", deleted, cwd="/")
    assert (deleted / "meta.bin").read_bytes() == (
        deleted / "meta.after-compact"
    ).read_bytes()
    assert read(deleted) == wanted(expected("deleted"))

    target = case("merge-dst", tmp_path)
    for _ in range(2):
        data("merge", target, CASES / "merge-src")
        same = {"expected.json": None, "meta.crc": None}
        assert contents(target) | same == contents(CASES / "merge-result") | same


def test_a_merge_that_would_spoil_the_target_changes_nothing(tmp_path):
    target = case("json", tmp_path)
    assert "cannot be mixed" in refusal("merge", target, CASES / "pickle")
    assert "part_1" in refusal("merge", target, CASES / "deleted")
    assert "itself" in refusal("merge", target, target / ".." / "json", status=2)
    assert contents(target) == contents(CASES / "json")


def test_a_merge_does_not_take_the_name_of_a_missing_file(tmp_path):
    target = case("deleted", tmp_path)
    data("merge", target, write(tmp_path / "new", [{"a": 1}], name="part_1"))
    data("compact", target)
    assert len(payloads(target)) == expected("deleted")["records"] + 1


def test_what_is_no_dataset_is_named(tmp_path):
    for folder, cause in [(CASES / "legacy-v0", "legacy"), (tmp_path / "typo", "typo")]:
        assert cause in refusal("info", folder)
        with pytest.raises(zwerm.BadDataset, match=cause):
            read(folder)
    assert "no records" in refusal("shuffle", CASES / "empty", tmp_path / "out")
    assert os.listdir(tmp_path) == []


DAMAGE = {
    "cut in a record": (lambda b: b[:5000], "offset"),
    "cut at a block": (lambda b: b[:8192], "offset 8192"),
    "a marker": (lambda b: b[:4096] + b"\x07" + b[4097:], "offset 4096"),
    "a length": (lambda b: b[:4099] + b"\x07" + b[4100:], "offset 4096"),
    "a marker to zero": (lambda b: b[:4096] + b"\0" + b[4097:], "offset 409"),
    "a payload": (lambda b: b[:4101] + b"\xff" + b[4102:], "offset 4096"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_by_file_and_offset(kind, tmp_path):
    folder, (spoil, place) = case("json", tmp_path), DAMAGE[kind]
    (folder / "data").write_bytes(spoil((folder / "data").read_bytes()))
    with pytest.raises(zwerm.BadDataset) as raised:
        list(zwerm.data.Dataset(folder))
    said = [refusal("verify", folder), str(raised.value)]
    if kind != "a payload":
        said += [refusal("shuffle", folder, tmp_path / "out")]
        said += [refusal("merge", case("masked", tmp_path), folder)]
    assert all(str(folder / "data") in text and place in text for text in said), said
    assert (
        (CASES / "json/records.jsonl")
        .read_bytes()
        .startswith(output("cat", folder, status=1))
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"data"', '"../json/data"'),
        ('"block_begin": 0', '"block_begin": 1'),
        ("}", ""),
        (', "block_size": 4096', ""),
    ],
)
def test_a_damaged_index_is_named(old, new, tmp_path):
    index = case("json", tmp_path) / "meta.bin"
    index.write_text(index.read_text().replace(old, new))
    assert "meta.bin" in refusal("info", index.parent)
    with pytest.raises(zwerm.BadDataset, match=r"meta\.bin"):
        read(index.parent)


def test_nothing_that_a_pickle_names_is_run(tmp_path):
    class Exploit:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write(tmp_path / "set", [pickle.dumps(1), pickle.dumps(Exploit())])
    assert output("cat", folder, status=1) == b"1\n"
    with pytest.raises(zwerm.BadDataset, match="mkdir"):
        list(zwerm.data.Dataset(folder))
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_unfolds_without_end_is_refused(tmp_path):
    bomb, loop = [0], []
    for _ in range(60):
        bomb = [bomb, bomb]
    loop.append(loop)
    for name, value in {"bomb": bomb, "loop": loop}.items():
        assert (
            output("cat", write(tmp_path / name, [pickle.dumps(value)]), status=1)
            == b""
        )


def test_a_long_run_of_empty_blocks_is_read(tmp_path):
    folder = write(tmp_path / "set", [1], block_size=16)
    (folder / "data").write_bytes(bytes(16 * 20_000) + (folder / "data").read_bytes())
    index = folder / "meta.bin"
    index.write_text(index.read_text().replace('"block_end": 1', '"block_end": 20001'))
    assert list(zwerm.data.Dataset(folder)) == [1]
    assert output("cat", folder) == b"1\n"
