"""Parquet and Arrow as sources: their types, their damage and their memory."""

import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.blocks import complaint, converted, data, peak, refusal

ROWS = [
    {
        "id": k,
        "text": f"naïve 数据 😀 {k}",
        "more": [k / 4, None],
        "ok": k % 3 == 0,
        "in": {"big": 2**62 + k, "tags": ["a"] * (k % 3)},
    }
    for k in range(3000)
]
MOMENT = datetime(2024, 1, 2, 3, 4, 5, 678901, UTC)
NAIVE = MOMENT.replace(tzinfo=None)
AN_ID = UUID("00112233-4455-6677-8899-aabbccddeeff")
# A type, a value, and what a record has for it.
TYPES = {
    "whole decimal": (pa.decimal128(5, 0), Decimal(5), "5"),
    "decimal": (pa.decimal128(9, 3), Decimal("-0.050"), "-0.050"),
    "long decimal": (pa.decimal256(50, 1), Decimal(10**45), f"{10**45}.0"),
    "uuid": (pa.uuid(), AN_ID.bytes, str(AN_ID)),
    "16 bytes": (pa.binary(16), AN_ID.bytes, AN_ID.bytes),
    "bytes": (pa.large_binary(), b"\0\xff", b"\0\xff"),
    "uint64": (pa.uint64(), 2**64 - 1, 2**64 - 1),
    "int8": (pa.int8(), -128, -128),
    "float32": (pa.float32(), 0.5, 0.5),
    "text": (pa.large_string(), "007", "007"),
    "category": (pa.dictionary(pa.int8(), pa.string()), "a", "a"),
    "date": (pa.date32(), date(1969, 12, 31), "1969-12-31"),
    "time": (pa.time64("us"), time(3, 4, 5, 6), "03:04:05.000006"),
    "instant": (pa.timestamp("us", "UTC"), MOMENT, "2024-01-02 03:04:05.678901 +00:00"),
    "no zone": (pa.timestamp("ms"), -1, "1969-12-31 23:59:59.999"),
    "nanoseconds": (pa.timestamp("ns"), 1_234_567_891, 1_234_567_891),
    "duration": (pa.duration("ms"), timedelta(seconds=2), 2000),
    "null": (pa.null(), None, None),
    "map": (pa.map_(pa.int32(), pa.string()), [(1, "a")], {"1": "a"}),
    "pairs": (pa.list_(pa.int16(), 2), [1, None], [1, None]),
    "nested": (
        pa.large_list(pa.struct({"d": pa.decimal128(3, 0)})),
        [{"d": 7}],
        [{"d": "7"}],
    ),
}


def save_arrow(table, path, new=pa.ipc.new_stream, rows=1000, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)


def parquet(packing):
    return lambda table, path: pq.write_table(
        table, path, compression=packing, row_group_size=1300
    )


WRITERS = {
    f"{p}.parquet": parquet(p)
    for p in ("none", "snappy", "gzip", "zstd", "lz4", "brotli")
} | {
    "stream.arrow": save_arrow,
    "file.ARROW": lambda t, path: save_arrow(
        t, path, pa.ipc.new_file, compression="zstd"
    ),
    "lz4.feather": lambda t, path: save_arrow(
        t, path, pa.ipc.new_file, compression="lz4"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_rows_that_pyarrow_does(name, tmp_path):
    WRITERS[name](pa.Table.from_pylist(ROWS), source := tmp_path / name)
    assert converted(tmp_path, source)[0] == ROWS
    some = converted(tmp_path, source, "--columns", "in,id")[0]
    assert some == [{"id": row["id"], "in": row["in"]} for row in ROWS]
    wrong = ("--columns", "txt")
    assert "txt" in refusal("convert", source, tmp_path / "x", *wrong, status=2)
    whole = source.read_bytes()
    for length in (len(whole) - 8, len(whole) // 2, 0):
        source.write_bytes(whole[:length])
        said = refusal("convert", source, tmp_path / "x", "--skip-bad")
        assert str(source) in said and "cut off" in said


@pytest.mark.parametrize("name", ["snappy.parquet", "stream.arrow", "file.ARROW"])
def test_each_type_keeps_its_value(name, tmp_path):
    columns = {
        key: pa.array([value, None], kind) for key, (kind, value, _) in TYPES.items()
    }
    WRITERS[name](pa.table(columns), tmp_path / name)
    assert converted(tmp_path, tmp_path / name)[0] == [
        {key: wanted for key, (_, _, wanted) in TYPES.items()},
        dict.fromkeys(TYPES),
    ]


@pytest.mark.parametrize("dictionary", [True, False])
def test_int96_keeps_every_digit_and_every_year(tmp_path, dictionary):
    table = pa.table(
        {
            "fine": pa.array([1_234_567_891], pa.timestamp("ns")),
            "list": [[NAIVE, NAIVE.replace(year=9999), NAIVE.replace(year=1)]],
        }
    )
    source = tmp_path / "in.parquet"
    pq.write_table(
        table, source, use_deprecated_int96_timestamps=True, use_dictionary=dictionary
    )
    assert pq.read_metadata(source).schema.column(0).physical_type == "INT96"
    years = [f"{year:04}-01-02 03:04:05.678901" for year in (2024, 9999, 1)]
    assert converted(tmp_path, source)[0] == [
        {"fine": "1970-01-01 00:00:01.234567891", "list": years}
    ]


def test_a_column_that_has_no_plain_form_is_named(tmp_path):
    interval = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    save_arrow(pa.table({"id": [1], "wait": interval}), tmp_path / "in.arrow")
    source = tmp_path / "in.parquet"
    table = pa.table({"id": [1], "wait": pa.array([bytes(12)], pa.binary(12))})
    pq.write_table(table, source, store_schema=False)
    # pyarrow writes no INTERVAL, so the column's schema gets converted_type 21 here.
    body, length = source.read_bytes()[:-8], source.read_bytes()[-8:-4]
    body = body.replace(b"\x18\x04wait\x00", b"\x18\x04wait\x25\x2a\x00", 1)
    source.write_bytes(
        body + (int.from_bytes(length, "little") + 2).to_bytes(4, "little") + b"PAR1"
    )
    assert pq.read_metadata(source).schema.column(1).converted_type == "INTERVAL"
    for path in (source, tmp_path / "in.arrow"):
        said = complaint("convert", path, tmp_path / "x")
        assert '"wait" has the type INTERVAL' in said and "--columns" in said
        assert converted(tmp_path, path, "--columns", "id")[0] == [{"id": 1}]


LONG_TEXTS = {
    "one page.parquet": pq.write_table,
    "one batch.arrow": lambda table, path: save_arrow(table, path, compression="zstd"),
    "small pages.parquet": lambda table, path: pq.write_table(
        table, path, write_batch_size=1
    ),
    "small batches.arrow": lambda table, path: save_arrow(table, path, rows=5),
}


@pytest.mark.parametrize("name", LONG_TEXTS)
def test_long_texts_keep_to_the_memory_or_name_what_they_need(name, tmp_path):
    source, memory = tmp_path / name, 64
    LONG_TEXTS[name](
        pa.table({"text": [f"{k:04}" * 100_000 for k in range(200)]}), source
    )
    words = ["convert", source, tmp_path / "out", "--memory"]
    if name.startswith("one"):
        memory = int(re.search(r"--memory (\d+)MiB", refusal(*words, "64MiB"))[1])
        assert 76 < memory < 160
    assert peak(*words, f"{memory}MiB") < memory << 20
    assert data("verify", tmp_path / "out")["records"] == 200


def test_zeros_in_an_arrow_stream_are_not_taken_for_its_end(tmp_path):
    source, table = tmp_path / "in.arrow", pa.table({"a": range(100)})
    with open(source, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
        second = file.tell()
        writer.write_table(table)
    with open(source, "r+b") as file:
        file.seek(second)
        file.write(bytes(8))
    assert "damaged" in refusal("convert", source, tmp_path / "x")


def test_two_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), tmp_path / "in.parquet")
    said = refusal("convert", tmp_path / "in.parquet", tmp_path / "x")
    assert 'two columns "a"' in said
