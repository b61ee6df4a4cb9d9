"""CSV, TSV and plain text as people save them."""

import csv
import gzip
import io

import pytest

from data.blocks import complaint, converted, refusal

NAMES = ["id", "text", "score"]
TEXTS = ["plain", "a, b; c", 'she said "hi"', "two\nlines", " naïve 😀 ", "", "a\tb"]
ROWS = [[f"{k:03}", TEXTS[k % len(TEXTS)], f"{k}.50"] for k in range(20_000)]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def table(rows=(NAMES, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


SAVED = {
    "clean.csv": table().encode(),
    "excel.CSV": table(lineterminator="\r\n").encode("utf-8-sig"),
    "unicode.tsv": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "semicolons.csv": table(delimiter=";").encode(),
    "named delimiter.csv": ("sep=:\n" + table(delimiter=":")).encode(),
    "tabs.csv": table(delimiter="\t").encode(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL)[:-1].encode(),
    "title.csv": ("Scores of 2024\n\n" + table()).encode(),
    "padded title.csv": (
        "Scores;;\nExported;today;\n;;\n" + table(delimiter=";")
    ).encode(),
    "empty rows.csv": table(
        [[], NAMES, *ROWS[:9], ["", "", ""], [" "], *ROWS[9:], []]
    ).encode(),
    "spare column.csv": table([[*row, ""] for row in (NAMES, *ROWS)]).encode(),
    "padded names.csv": table([["id ", "text ", "score "], *ROWS]).encode(),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_it_was_saved_gives_its_cells_as_text(name, tmp_path):
    (source := tmp_path / name).write_bytes(SAVED[name])
    assert converted(tmp_path, source, "--memory", "32MiB")[0] == RECORDS


def read(folder, text, *options, name="in.csv"):
    (folder / name).write_bytes(text.encode())
    return converted(folder, folder / name, *options)[0]


def test_other_habits_are_read(tmp_path):
    pair = [{"a": "1", "b": "x, y"}]
    assert read(tmp_path, 'a, b\r1, "x, y"\r') == pair
    assert read(tmp_path, 'a,c,b\n1,2,"x, y"', "--columns", "b,a") == pair
    assert read(tmp_path, "a;b\n1;x, y", "--format", "csv", name="export") == pair
    assert (
        converted(tmp_path, "-", "--format", "tsv", given=b"a\tb\n1\tx, y")[0] == pair
    )
    assert read(tmp_path, ",a\n0,x\n") == [{"Unnamed: 0": "0", "a": "x"}]
    assert read(tmp_path, "a;b\n1,5;2,5\n") == [{"a": "1,5", "b": "2,5"}]
    assert read(tmp_path, "a\nx, y\nz, w\n", name="in.tsv")[0] == {"a": "x, y"}
    assert read(tmp_path, "a\nx; y\nz\n") == [{"a": "x; y"}, {"a": "z"}]


def test_quotes_in_a_tsv_that_quotes_nothing_are_text(tmp_path):
    cells = ['"Hi," she said', '"open', "plain", 'closed"', '"never closed']
    text = "id\ttext\n" + "".join(f"{k}\t{cell}\n" for k, cell in enumerate(cells))
    assert [row["text"] for row in read(tmp_path, text, name="in.tsv")] == cells


# A file, words of its refusal, and the options with which it is read.
DOUBTFUL = {
    "title": ("Scores\na,b\n1,2\n", ["title", "--skip-rows 1"], ["--skip-rows", 1]),
    "no header": ("1,2\n", ["line 1", "--column-names"], ["--column-names", "a,b"]),
    "same name": (
        "x,x\n1,2\n",
        ['"x" twice'],
        ["--skip-rows", 1, "--column-names", "a,b"],
    ),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_a_doubtful_header_is_refused_with_the_option_that_settles_it(kind, tmp_path):
    text, words, options = DOUBTFUL[kind]
    (source := tmp_path / "in.csv").write_text(text)
    said = complaint("convert", source, tmp_path / "x", "--skip-bad")
    assert all(word in said for word in [str(source), *words]), said
    assert read(tmp_path, text, *options) == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("Report,Q3\n\ntext,label\na,pos\n", "--skip-rows 2"),
        ("Report,\n,\ntext,note\na,\nb,\nc,x\n", "--skip-rows 2"),
        ("text\n\nHello, world\nGood day, sir\n", "--skip-rows 0"),
        ("name;price, net\nal;1,5\nbo;2,5\n", "--delimiter"),
    ],
)
def test_a_table_that_reads_in_two_ways_is_refused(text, option, tmp_path):
    (source := tmp_path / "in.csv").write_text(text)
    assert option in complaint("convert", source, tmp_path / "x", "--skip-bad")


@pytest.mark.parametrize("rest", ['"cut\noff, here', '"one\ntwo, x\nthree" y,z\n'])
def test_no_row_is_made_of_the_lines_of_a_broken_cell(rest, tmp_path):
    (source := tmp_path / "in.csv").write_text(f"a,b\nx,y\n{rest}")
    said = refusal("convert", source, tmp_path / "x", "--skip-bad")
    assert "line 3: a quote is not closed" in said


BAD_ROWS = {
    "2 cells": b"1,2",
    "4 cells": b"1,2,3,4",
    "misplaced": b'1,"a"b,3',
    "not UTF-8": b"1,caf\xe9,3",
    "repeats the header": b"a,b,c",
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_is_named_by_its_line_and_costs_no_other(cause, tmp_path):
    lines = [b"a,b,c", b'x,"y\r\ny",z', b"", BAD_ROWS[cause], b"7,8,9"]
    (source := tmp_path / "in.csv").write_bytes(b"\r\n".join(lines))
    said = refusal("convert", source, tmp_path / "x")
    assert f"{source}, line 5: " in said and cause in said
    records, report = converted(tmp_path, source, "--skip-bad")
    assert [record["b"] for record in records] == ["y\r\ny", "8"]
    assert report["bad"] == [said]


def test_a_row_may_take_a_sixteenth_of_the_memory(tmp_path):
    fits = "x" * ((2 << 20) - 100)
    assert read(tmp_path, f'a,b\n1,"{fits}"\n', "--memory", "32MiB")[0]["b"] == fits
    for cell in (fits + "x" * 100, 2 * fits, f'"\n{2 * fits}"'):
        (source := tmp_path / "in.csv").write_text(f"a,b\n1,2\n3,{cell}\n")
        said = refusal("convert", source, tmp_path / "x", "--memory", "32MiB")
        assert "line 3" in said and "--memory" in said


def test_an_option_without_effect_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("a\nx\n")
    (tmp_path / "a.jsonl").write_text("1\n")
    for verb, name, *options in [
        ("convert", "a.csv", "--field", "a"),
        ("convert", "a.jsonl", "--delimiter", ";"),
        ("shuffle", "a.csv", "--seed", "1"),
    ]:
        said = refusal(verb, tmp_path / name, tmp_path / "x", *options, status=2)
        assert (options[0] if verb == "convert" else "CSV") in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_of_a_text_is_a_record(encoding, tmp_path):
    lines = ["007", "  indented, and trailing ", "[1] naïve 😀", '"quoted"'] * 9000
    text = "\r\n".join(lines[:5]) + "\n\n \n" + "\n".join(lines[5:])
    (source := tmp_path / "in.TXT").write_bytes(text.encode(encoding))
    assert converted(tmp_path, source)[0] == [{"text": line} for line in lines]


def test_json_lines_in_a_txt_file_stay_json(tmp_path):
    assert read(tmp_path, '{"a": 1}\n{"a": 2}\n', name="in.txt") == [{"a": 1}, {"a": 2}]
    assert read(tmp_path, "[1]\nfirst\n", name="in.txt")[0] == {"text": "[1]"}
    as_text = read(tmp_path, '{"a": 1}\n', "--format", "text", name="in.txt")
    assert as_text == [{"text": '{"a": 1}'}]
