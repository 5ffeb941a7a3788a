import pickle

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorpack_rs as tp
from manual import run_page
from support import ROOT, flip, listing, write_records
from tensorpack_rs import Feature

COUNT = 5000
FEATURES = {
    "n": Feature("int32", ()),
    "even": Feature("bool", ()),
    "box": Feature("float32", (2, 2)),
    "name": Feature("bytes", ()),
    "ids": Feature("uint16"),
    "pairs": Feature("int64", (-1, 2)),
    "steps": Feature("int64", sequence=True),
}


def row(n):
    return {
        "n": n,
        "even": n % 2 == 0,
        "box": [[n, 0.5], [1.0, 2.0]],
        "name": b"%d" % n * (1000 if n % 500 == 0 else 1),
        "ids": list(range(n % 3 + 1)),
        "pairs": [[n, 1]] * (n % 2 + 1),
        "steps": [[n], [1, 2]],
    }


@pytest.fixture
def records(path):
    with tp.TFRecordWriter(path, durable=False) as writer:
        for context in map(row, range(COUNT)):
            steps = context.pop("steps")
            writer.write(context, sequences={"steps": steps})
    return tp.TFRecords(path, FEATURES)


def test_each_engine_reads_records(records):
    stream = records.to_arrow()
    expected = [row(n) for n in range(COUNT)]
    table = pa.table(stream)
    table.validate(full=True)
    assert table.to_pylist() == pl.DataFrame(stream).to_dicts() == expected
    assert table.schema.field("box").type == pa.list_(pa.list_(pa.float32(), 2), 2)
    assert table["n"].type == pa.int32() and table["n"].num_chunks > 1
    [found] = duckdb.sql("select sum(n), max(len(ids)) from stream where even").fetchall()
    assert found == (sum(range(0, COUNT, 2)), 3)
    assert pa.table(records.select(slice(None, None, -7)).to_arrow()).to_pylist() == expected[::-7]
    assert pa.table(records.select([]).to_arrow()).schema == table.schema


@pytest.mark.parametrize(
    "through", [lambda stream: stream, pa.table, pl.DataFrame, lambda stream: duckdb.sql("from stream")]
)
def test_a_round_trip_gives_the_same_bytes(through, records, path):
    assert tp.encode_examples(through(records.to_arrow())) == tp.TFRecords(path)[:]


def test_raw_and_fixed_length_records(path):
    assert pa.table(tp.TFRecords(write_records(path, [b"a"])).to_arrow()).to_pylist() == [{"record": b"a"}]
    array = np.array([(258, [1.5, 2], b"ab")], [("n", ">u2"), ("x", "f2", 2), ("tag", "S2")])
    array.tofile(path)
    table = pa.table(tp.FixedLengthRecords(path, dtype=array.dtype).to_arrow())
    assert table.to_pylist() == [{"n": 258, "x": [1.5, 2], "tag": b"ab"}]
    with pytest.raises(tp.UnimplementedError, match="complex64"):
        tp.FixedLengthRecords(path, dtype="complex64").to_arrow()


def test_damage_comes_after_the_sound_batches(records, path):
    flip(path, path.stat().st_size - 10)
    reader = pa.RecordBatchReader.from_stream(tp.TFRecords(path, FEATURES).to_arrow())
    rows = []
    with pytest.raises(pa.ArrowInvalid, match=f"model: record {COUNT - 1} .*checksum"):
        rows.extend(batch.num_rows for batch in reader)
    assert sum(rows) == COUNT - 1
    with pytest.raises(pa.ArrowInvalid, match="checksum"):
        reader.read_next_batch()


@pytest.mark.parametrize(
    "through", [pa.table, pl.DataFrame, lambda table: {n: table[n] for n in table.schema.names}]
)
def test_a_null_is_an_absent_feature(through):
    table = pa.table(
        {
            "n": pa.array([0, 1, None, 3], pa.uint64()),
            "x": [0.0, None, 0.1, 3],
            "ids": pa.array([[0], [1, 2], None, [3]], pa.list_(pa.int8())),
            "pair": pa.array([[0, 0], None, [1, 2], [3, 4]], pa.list_(pa.int64(), 2)),
            "kind": pa.array(["z", "é", "b", None]).dictionary_encode(),
            "nothing": pa.nulls(4),
        }
    ).slice(1)
    assert tp.encode_examples(through(table)) == tp.encode_examples(table.to_pydict())


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array([[1], [None]]), "row 1: feature 'x': a list holds a null"),
        (pa.array([1, 2**63], pa.uint64()), "row 1: feature 'x': 9223372036854775808 does not fit"),
        (pa.array([1e300]), "too large for float32"),
        (pa.array([1], pa.date32()), "feature 'x': no feature holds Date32"),
        (pa.array([{"a": 1}]), "no feature holds Struct"),
        (pa.array([[[[1]]]]), "keep apart"),
    ],
)
def test_columns_that_no_feature_holds(column, message):
    with pytest.raises(tp.InvalidArgumentError, match=message):
        tp.encode_examples(pa.table({"x": column}))


def test_parquet_streams_into_shards(tmp_path):
    pq.write_table(pa.table({"n": range(20_000)}), tmp_path / "in.parquet", row_group_size=3000)
    parquet = pq.ParquetFile(tmp_path / "in.parquet")
    with tp.TFRecordWriter(tmp_path / "out/train", max_bytes=100_000) as writer:
        writer.write_batch(
            pa.RecordBatchReader.from_batches(parquet.schema_arrow, parquet.iter_batches(7000))
        )
    assert len(writer.files) > 1
    assert tp.TFRecords(tmp_path / "out", "infer")[:]["n"].tolist() == list(range(20_000))


def test_a_stream_that_fails_is_not_published(path):
    def batches():
        yield pa.record_batch({"n": [1]})
        raise ValueError("the source broke")

    writer = tp.TFRecordWriter(path)
    with pytest.raises(tp.InvalidArgumentError, match="the source broke"):
        writer.write_batch(pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches()))
    with pytest.raises(tp.InvalidArgumentError, match="an earlier write failed"):
        writer.close()
    assert listing(path.parent) == []


SPARSE = [
    {"age": [30], "items": [1, 2], "price": [0.5], "tag": [b"a"]},
    {"items": []},
    {},
    {"age": [41], "price": [2.0], "items": [3]},
    {"age": [7], "tag": [b""]},
] * 700
SPARSE_ROWS = [
    {"items": one.get("items"), **{name: one.get(name, [None])[0] for name in ("age", "price", "tag")}}
    for one in SPARSE
]


@pytest.fixture
def sparse(path):
    with tp.TFRecordWriter(path, durable=False) as writer:
        for example in SPARSE:
            writer.write(example)
    return tp.TFRecords(path, "infer")


def test_queries_with_nulls_agree_with_parquet(sparse, tmp_path):
    stream = sparse.to_arrow(nulls=True)
    pa.table(stream).validate(full=True)
    assert pa.table(stream).to_pylist() == SPARSE_ROWS
    parquet = tmp_path / "sparse.parquet"
    pq.write_table(pa.Table.from_pylist(SPARSE_ROWS), parquet)
    query = (
        "select count(*), count(age), count(items), count(tag), avg(age), avg(price), avg(len(items)) from "
    )
    assert duckdb.sql(query + "stream").fetchall() == duckdb.sql(query + f"'{parquet}'").fetchall()
    summary = [pl.col("age", "price").mean(), pl.all().null_count().name.suffix("_nulls")]
    assert (
        pl.DataFrame(stream).select(summary).to_dicts() == pl.read_parquet(parquet).select(summary).to_dicts()
    )


def test_a_round_trip_through_parquet_keeps_each_examples_features(sparse, tmp_path):
    pq.write_table(pa.table(sparse.to_arrow(nulls=True)), tmp_path / "sparse.parquet")
    with tp.TFRecordWriter(tmp_path / "again") as writer:
        writer.write_batch(pq.read_table(tmp_path / "sparse.parquet"))
    assert pa.table(tp.TFRecords(writer.files, "infer").to_arrow(nulls=True)).to_pylist() == SPARSE_ROWS


def test_nulls_of_subsets_mixes_and_pickles(sparse, path):
    picked = pickle.loads(pickle.dumps(sparse.select([2, 0, 1])))
    assert pa.table(picked.to_arrow(nulls=True)).to_pylist() == [SPARSE_ROWS[n] for n in (2, 0, 1)]
    listed = tp.TFRecords(path, sparse.features).select([0])
    mixed = tp.Mix([sparse.select([2]), listed], [1, 1]).to_arrow(["age"], nulls=True)
    assert sorted(pa.table(mixed)["age"].to_pylist(), key=str) == [None, [30]]


def test_every_form_of_feature_may_be_null(path):
    features = {
        "box": Feature("int8", (2, 2), default=0),
        "flag": Feature("bool", ()),
        "raw": Feature("uint8", (2,), encoding="raw"),
        "pairs": Feature("int64", (-1, 2), default=[0, 0]),
        "steps": Feature("int64", (), sequence=True),
    }
    with tp.TFRecordWriter(path) as writer:
        writer.write({})
        writer.write(
            {"box": [1, 2, 3, 4], "flag": 1, "raw": b"ab", "pairs": [5, 6]}, sequences={"steps": [7, 8]}
        )
        writer.write({"box": [], "pairs": []}, sequences={"steps": []})
    nothing = dict.fromkeys(features)
    expected = [
        nothing,
        {"box": [[1, 2], [3, 4]], "flag": True, "raw": [97, 98], "pairs": [[5, 6]], "steps": [7, 8]},
        nothing | {"pairs": [], "steps": []},
    ]
    records = tp.TFRecords(path, features)
    table = pa.table(records.to_arrow(nulls=True))
    table.validate(full=True)
    assert table.to_pylist() == expected
    assert pa.table(records.select([0]).to_arrow(nulls=True)).to_pylist() == [nothing]
    again = write_records(path.with_name("again"), tp.encode_examples(table.select(["steps"])))
    steps = pa.table(tp.TFRecords(again, features).to_arrow(["steps"], nulls=True))
    assert steps["steps"].to_pylist() == [None, [7, 8], []]


def test_only_the_columns_are_parsed(records, path):
    wrong = tp.TFRecords(path, FEATURES | {"name": Feature("int64", ())})
    table = pa.table(wrong.select([3]).to_arrow(columns=["ids", "n"]))
    assert table.column_names == ["ids", "n"]
    assert table.to_pylist() == [{"ids": row(3)["ids"], "n": 3}]
    assert pa.table(wrong.to_arrow(columns=[])).num_rows == COUNT
    for columns, message in [(["m"], "no column 'm'"), (["n", "n"], "twice"), ("n", "a list of names")]:
        with pytest.raises(tp.InvalidArgumentError, match=message):
            records.to_arrow(columns)


def test_columns_of_fixed_length_records(path):
    array = np.array([(1, 2j, 3)], [("a", "u1"), ("b", "c8"), ("c", "u1")])
    array.tofile(path)
    table = pa.table(tp.FixedLengthRecords(path, dtype=array.dtype).to_arrow(["c", "a"], nulls=True))
    assert table.to_pydict() == {"c": [3], "a": [1]}


@pytest.mark.parametrize("through", [dict, pa.table, pl.DataFrame])
def test_empty_lists_stay_lists(through, path):
    with tp.TFRecordWriter(path) as writer:
        writer.write_batch(through({"tags": [[1], [], None], "never": [[], [], []]}))
    tags = pa.table(tp.TFRecords(path, "infer").to_arrow(["tags"], nulls=True))
    assert tags["tags"].to_pylist() == [[1], [], None]


def test_a_null_row_is_refused():
    rows = pa.StructArray.from_arrays([pa.array([1, 2])], ["x"], mask=pa.array([False, True]))
    with pytest.raises(tp.InvalidArgumentError, match="row 1 is null"):
        tp.encode_examples(pa.chunked_array([rows]))
    assert tp.encode_examples(pa.chunked_array([rows[:1]])) == tp.encode_examples({"x": [1]})


def test_permuted_tensors_are_refused():
    values = np.arange(12).reshape(2, 2, 3)
    plain = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    assert tp.encode_examples(pa.table({"t": plain})) == tp.encode_examples({"t": values})
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(values.transpose(0, 2, 1))
    for column in (permuted, pa.ListArray.from_arrays([0, 2], permuted)):
        with pytest.raises(tp.InvalidArgumentError, match="permuted axes"):
            tp.encode_examples(pa.table({"t": column}))


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/arrow.md", tmp_path)


@pytest.mark.parametrize("long", [b"c" * 100, b"c" * 5000])
def test_null_strings_and_lists_of_them(long, path):
    features = {"one": Feature("bytes", ()), "many": Feature("bytes"), "never": Feature("bytes", ())}
    rows = [{"one": b"a", "many": [b"", b"b"]}, {}, {"one": b""}, {"one": long, "many": [long, b"d"]}] * 50
    table = pa.table(tp.TFRecords(write_records(path, rows), features).to_arrow(nulls=True))
    table.validate(full=True)
    assert table.to_pylist() == [dict.fromkeys(features) | row for row in rows]
