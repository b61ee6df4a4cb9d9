"""Folders and globs as sources: Hugging Face's layouts, splits and partitions."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.blocks import complaint, converted, payloads, refusal

METADATA = {"default": {"features": {"name": "string"}}}


def lay_out(folder, *names, padding=0):
    """Each data file has one record, with the file's own name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        table = pa.table({"name": [name]})
        if path.suffix == ".parquet":
            pq.write_table(table, path)
        elif path.suffix == ".arrow":
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table)
        elif path.suffix == ".csv":
            path.write_text(f"name\n{name}\n" + padding * "\n")
        elif path.stem.startswith(("dataset_", "state", "stats")):
            path.write_text(json.dumps(METADATA))
        else:
            path.write_text(json.dumps({"name": name}))
    return folder


def names(folder, *arguments):
    return [record["name"] for record in converted(folder, *arguments)[0]]


# The files of the split "train", of "test", and of neither.
LAYOUTS = {
    "flat": (["train-00000-of-00001.parquet"], ["test-00000-of-00001.parquet"], []),
    "hub": (
        ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
        ["data/test-00000-of-00001.parquet"],
        ["README.md", "dataset_infos.json", ".cache/a.jsonl"],
    ),
    "folders": (
        ["train/a.jsonl", "train/b/c.jsonl"],
        ["test/a.jsonl"],
        ["LICENSE.txt"],
    ),
    "keywords": (["sst_Train.csv"], ["sst.eval.csv"], ["notes.txt", "stats.json"]),
    "run on": (["trainData.jsonl"], ["testset.jsonl"], []),
    "no name": (["contest.jsonl"], ["test.jsonl"], []),
    "saved": (
        ["train/data-00000-of-00001.arrow"],
        ["test/data-00000-of-00001.arrow"],
        [
            "dataset_dict.json",
            "train/dataset_info.json",
            "train/state.json",
            "train/cache-0a.arrow",
        ],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_with_several_splits_is_refused_until_one_is_chosen(layout, tmp_path):
    train, test, others = LAYOUTS[layout]
    folder = lay_out(tmp_path / "in", *train, *test, *others, padding=100)
    for source in (folder, folder / "*"):
        said = complaint("convert", source, tmp_path / "x", status=2)
        assert "train" in said and "--split" in said
        assert names(tmp_path, source, "--split", "train") == train
    assert names(tmp_path, folder, "--split", "test") == test
    assert names(tmp_path, folder, "--split", "all") == sorted(train + test)
    wrong = refusal("convert", folder, tmp_path / "x", "--split", "dev", status=2)
    assert 'no split "dev"' in wrong


def test_splits_of_other_names_and_subsets_are_kept_apart(tmp_path):
    shards = [
        f"data/{s}-00000-of-00001.parquet" for s in ("train_sft", "train_gen", "extra")
    ]
    folder = lay_out(tmp_path / "a", *shards)
    said = refusal("convert", folder, tmp_path / "x", status=2)
    assert "extra, train_gen and train_sft" in said
    assert names(tmp_path, folder, "--split", "train_sft") == shards[:1]
    folder = lay_out(tmp_path / "b", "raw/train.csv", "raw/test.csv", "clean/train.csv")
    said = refusal("convert", folder, tmp_path / "x", "--split", "train", status=2)
    assert "subsets: clean and raw" in said
    assert names(tmp_path, folder / "clean") == ["clean/train.csv"]


def test_files_that_are_named_are_taken_unless_a_split_is_chosen(tmp_path):
    folder = lay_out(tmp_path / "in", "train.jsonl", "test.jsonl")
    both = [folder / "train.jsonl", folder / "test.jsonl"]
    records, report = converted(tmp_path, *both)
    assert len(records) == 2 and "mix the splits test and train" in report["notes"][0]
    assert names(tmp_path, *both, "--split", "test") == ["test.jsonl"]
    lay_out(folder, "train/a.jsonl", "test/a.jsonl")
    within = [folder / "train/a.jsonl", folder / "test/a.jsonl"]
    assert names(tmp_path, *within, "--split", "test") == ["test/a.jsonl"]
    assert "dev" in refusal(
        "convert", *both, tmp_path / "x", "--split", "dev", status=2
    )


def test_metadata_never_becomes_the_dataset(tmp_path):
    folder = lay_out(tmp_path / "in", "dataset_infos.json", "README.txt")
    assert "has no file" in refusal("convert", folder, tmp_path / "x")
    lay_out(folder, "data/train.parquet", "stats.json")
    records, report = converted(tmp_path, folder)
    assert records == [{"name": "data/train.parquet"}]
    assert "README.txt, dataset_infos.json and stats.json" in report["notes"][0]


@pytest.mark.parametrize(
    ("data", "beside"),
    [
        ("a.txt", {"meta.json": '{"n": 2}'}),
        ("data/a.csv", {"about.json": '{"n": 2}', "croissant.json": '{"m": 1}'}),
        ("a.csv", {"labels.json": '["pos", "neg"]'}),
        ("a.parquet", {"labels.json": '["pos", "neg"]'}),
    ],
)
def test_descriptions_of_other_names_do_not_either(data, beside, tmp_path):
    folder = lay_out(tmp_path / "in", data, padding=100)
    for name, text in beside.items():
        (folder / name).write_text(text)
    assert names(tmp_path, folder) == [data]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["train.csv", "test.jsonl"], "several formats"),
        (["train/a.txt", "test/a.txt", "stats.csv"], "several formats"),
        (["a-long-name-makes-it-the-larger.csv", "a.jsonl"], "several formats"),
        (["train.jsonl", "holdout.jsonl"], "train and unnamed"),
    ],
)
def test_a_folder_in_which_the_data_is_in_doubt_is_refused(files, words, tmp_path):
    folder = lay_out(tmp_path / "in", *files)
    assert words in refusal("convert", folder, tmp_path / "x", status=2)


def test_a_shard_of_one_line_is_one_record(tmp_path):
    (folder := tmp_path / "in").mkdir()
    files = {
        "part-0.json": '{"a": 0}\n{"a": 1}\n',
        "part-1.json": '{"b": 2}\n',
        "part-2.jsonl": "[3, 4]\n",
        "rest.json": '{"a": 5}',
        "summary.json": '{"rows": 5}',
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    records, report = converted(tmp_path, folder)
    assert records == [{"a": 0}, {"a": 1}, {"b": 2}, [3, 4], {"a": 5}]
    assert report["notes"][0].endswith(": summary.json")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.parquet", b"", "cut off"),
        ("b.jsonl.gz", b"", "cut off"),
        ("b.parquet", bytes(100), "damaged"),
        ("b.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_broken_shard_beside_a_good_one_is_refused(name, content, cause, tmp_path):
    folder = lay_out(tmp_path / "in", "a.parquet")
    (folder / name).write_bytes(content)
    said = refusal("convert", folder, tmp_path / "x", "--skip-bad")
    assert name in said and cause in said


def test_subfolders_beside_data_and_other_formats_are_left_out_and_named(tmp_path):
    folder = lay_out(tmp_path / "in", "a.jsonl", "old/a.jsonl", "index.csv")
    records, report = converted(tmp_path, folder)
    assert (
        records == [{"name": "a.jsonl"}] and "index.csv and old" in report["notes"][0]
    )
    assert names(tmp_path, folder, "--format", "csv") == ["index.csv"]


def test_folders_are_searched_16_deep_and_a_link_leads_to_none_twice(tmp_path):
    folder = lay_out(tmp_path / "in", name := "d/" * 16 + "a.jsonl")
    (folder / "d/loop").symlink_to(folder)
    assert names(tmp_path, folder) == [name]
    deeper = lay_out(tmp_path / "deeper", f"d/{name}")
    assert "over 16 folders" in refusal("convert", deeper, tmp_path / "x")


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_a_partitions_column_is_kept(kind, tmp_path):
    parts = ["lang=en/zip=007", "lang=pt%2FBR/zip=__HIVE_DEFAULT_PARTITION__"]
    files = [f"{part}/0.{kind}" for part in parts]
    folder = lay_out(tmp_path / "in", *files, "_SUCCESS")
    wanted = [
        {"name": files[0], "lang": "en", "zip": "007"},
        {"name": files[1], "lang": "pt/BR", "zip": None},
    ]
    for sources in (
        [folder],
        [folder / f"*/*/*.{kind}"],
        sorted(folder.glob("lang=*")),
        [folder / file for file in files],
    ):
        assert converted(tmp_path, *sources)[0] == wanted
    some = converted(tmp_path, folder, "--columns", "name,lang")[0]
    assert some == [{"name": row["name"], "lang": row["lang"]} for row in wanted]


def test_a_records_own_value_outranks_its_partition(tmp_path):
    for lang, line in [
        ("en", '{"in": {"lang": 1}, "a": "lang"}'),
        ("fr", '{"lang": "x"}'),
    ]:
        (tmp_path / f"in/lang={lang}").mkdir(parents=True)
        (tmp_path / f"in/lang={lang}/0.jsonl").write_text(line)
    assert converted(tmp_path, tmp_path / "in")[0] == [
        {"in": {"lang": 1}, "a": "lang", "lang": "en"},
        {"lang": "x"},
    ]
    said = refusal("shuffle", tmp_path / "in", tmp_path / "x.jsonl", status=2)
    assert "lose the columns" in said


def test_a_quoted_glob_is_expanded(tmp_path):
    files = ["a1.jsonl", "a2.jsonl", "b/a3.jsonl", "c[1].jsonl"]
    folder = lay_out(tmp_path / "in [new]", *files, ".a4.jsonl")
    assert names(tmp_path, folder / "a*.jsonl") == files[:2]
    assert names(tmp_path, folder / "**/a?.jsonl") == files[:3]
    assert names(tmp_path, folder / "c[1].jsonl") == files[3:]
    for pattern in ("*.jsonl", "./*.jsonl"):
        assert len(converted(tmp_path, pattern, cwd=folder)[0]) == 3
    assert "nothing matches" in refusal("convert", folder / "*.csv", tmp_path / "x")


def test_an_agent_expands_a_glob_only_under_its_roots(cluster, tmp_path):
    root = lay_out(cluster.folder / "data/globbed", "train.csv", "test.csv")
    words = ["data", "convert", "globbed/*.csv", "globbed-set", "--node", "n0"]
    cluster.zwerm(*words, "--split", "test", "--serializer", "json")
    assert payloads(root.with_name("globbed-set")) == [b'{"name": "test.csv"}']
    (root / "link.csv").symlink_to(lay_out(tmp_path, "outside.csv") / "outside.csv")
    said = cluster.zwerm(*words, "--replace", status=4)["error"]["message"]
    assert "outside the data roots" in said
