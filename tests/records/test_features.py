import struct

import numpy as np
import pytest

import tensorpack_rs as tp
from support import assert_same, field, write_records
from tensorpack_rs import Feature


def entry(key, *value):
    return field(1, field(1, key), field(2, *value))


def ints(*values):
    """Not packed, as old writers left them."""
    return field(3, *(field(1, value) for value in values))


def test_known_bytes(path):
    write_records(path, [{"i": [1, -1], "f": 1.0, "b": "hi"}])
    expected = "0a32 0a0b0a016212060a040a026869 0a0d0a0166120812060a040000803f"
    assert tp.TFRecords(path)[0] == bytes.fromhex(expected + "0a140a0169120f1a0d0a0b01ffffffffffffffffff01")


def test_columns(path):
    rows = [
        {
            "label": True,
            "box": np.eye(2),
            "ids": [5, -(2**63)],
            "text": "é",
            "words": [b"a\0", b""],
            "weight": 2.0,
        },
        {"label": np.uint8(7), "box": np.full(4, 0.1), "ids": [], "text": b"\0", "words": [], "extra": 1},
    ]
    features = {
        "label": Feature("int64", ()),
        "box": Feature("float32", (2, 2)),
        "ids": Feature("int64"),
        "text": Feature("bytes", ()),
        "words": Feature("bytes"),
        "weight": Feature("float32", (), default=1),
        "absent": Feature("int64", (2,), default=-1),
    }
    records = tp.TFRecords(write_records(path, rows), features)
    batch = records[:]
    ids, words = batch.pop("ids"), batch.pop("words")
    expected = {
        "label": np.int64([1, 7]),
        "box": np.float32([np.eye(2), np.full((2, 2), 0.1)]),
        "text": np.array(["é".encode(), b"\0"], object),
        "weight": np.float32([2, 1]),
        "absent": np.full((2, 2), -1),
    }
    assert_same(batch, expected)
    assert (ids.values.tolist(), ids.offsets.tolist()) == ([5, -(2**63)], [0, 2, 2])
    assert ids.padded(-1).tolist() == [[5, -(2**63)], [-1, -1]]
    assert words.padded().tolist() == [[b"a\0", b""], [b"", b""]]
    for first in (records[0], next(iter(records))):
        assert (first["label"], first["text"], first["ids"].tolist()) == (1, "é".encode(), [5, -(2**63)])
    assert records[[]]["box"].shape == (0, 2, 2) and records[[]]["ids"].padded().shape == (0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_random_numbers_survive_in_large_batches(seed, path):
    random = np.random.default_rng(seed)
    rows = [
        random.integers(-(2**63), 2**63, size) >> random.integers(64, size=size)
        for size in random.integers(900, size=700)
    ]
    if seed % 2:
        rows = [abs(row) % 2 ** (7 * seed) for row in rows]
    records = tp.TFRecords(write_records(path, ({"ids": row} for row in rows)), {"ids": Feature("int64")})
    assert [row.tolist() for row in records[:]["ids"]] == [row.tolist() for row in rows]


def test_protobufs_own_rules(path):
    floats = field(2, b"\x0d" + struct.pack("<f", 1.5), field(1, struct.pack("<2f", 2, 3)))
    first = field(1, entry("a", field(1, field(1, "replaced"))), entry("f", floats))
    second = field(1, field(1, field(2, ints(1, -2), ints(3)), field(1, "a"))) + field(9, 1)
    record = tp.TFRecords(
        write_records(path, [first + second]), {"a": Feature("int64"), "f": Feature("float32", 3)}
    )[0]
    assert (record["a"].tolist(), record["f"].tolist()) == ([1, -2, 3], [1.5, 2, 3])


def test_sequence_examples(path):
    def example(*steps):
        lists = [entry("pairs", *(field(1, ints(len(step), 0)) for step in steps))]
        lists.append(entry("any", *(field(1, ints(*step)) for step in steps)))
        return field(1, entry("id", ints(len(steps)))) + field(2, *lists)

    features = {
        "id": Feature("int64", ()),
        "pairs": Feature("int64", (2,), sequence=True),
        "any": Feature("int64", sequence=True),
    }
    records = tp.TFRecords(write_records(path, [example([1], [2, 3]), example(), example([])]), features)
    batch = records[:]
    assert (batch["id"].tolist(), batch["pairs"].offsets.tolist()) == ([2, 0, 1], [0, 2, 2, 3])
    assert records[0]["pairs"].tolist() == [[1, 0], [2, 0]] and batch["pairs"].padded().shape == (3, 2, 2)
    assert batch["any"].padded(9).tolist() == [[[1, 9], [2, 3]], [[9, 9], [9, 9]], [[9, 9], [9, 9]]]
    assert [[step.tolist() for step in record["any"]] for record in records] == [[[1], [2, 3]], [], [[]]]


@pytest.mark.parametrize("default", [None, 0])
@pytest.mark.parametrize("shape", [None, ()])
def test_a_name_in_the_other_section_is_an_error(shape, default, path):
    plain = field(1, entry("x", ints(1)))
    steps = field(2, entry("x", field(1, ints(2))))
    write_records(path, [plain, steps, plain + steps, steps + plain])
    as_plain = tp.TFRecords(path, {"x": Feature("int64", shape, default=default)})
    as_steps = tp.TFRecords(path, {"x": Feature("int64", shape, default=default, sequence=True)})

    with pytest.raises(tp.InvalidArgumentError, match='"x" is stored as a feature list; pass sequence=True'):
        as_plain[1]
    with pytest.raises(tp.InvalidArgumentError, match="stored as a plain feature; pass sequence=False"):
        as_steps[0]
    for in_both in (2, 3):
        assert as_plain[in_both]["x"].item() == 1
        assert [step.item() for step in as_steps[in_both]["x"]] == [2]


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        ({"other": 1}, tp.InvalidArgumentError, r'"x" is missing.*\["other"\]'),
        ({"x": [1.0, 2.0]}, tp.InvalidArgumentError, '"x" holds float32, not int64'),
        ({"x": [1, 2, 3]}, tp.InvalidArgumentError, '"x" has 3 values, but its shape needs 2'),
        ({"x": np.int64([])}, tp.InvalidArgumentError, '"x" has 0 values'),
        (b"\xff", tp.FormatError, "not an Example"),
    ],
)
def test_a_misfit_is_named(second, error, message, path):
    records = tp.TFRecords(write_records(path, [{"x": [1, 2]}, second]), {"x": Feature("int64", (2,))})
    stream = iter(records)
    assert next(stream)["x"].tolist() == [1, 2]
    for use in (lambda: next(stream), lambda: records[:]):
        with pytest.raises(error, match=f"model: record 1 .*{message}"):
            use()


@pytest.mark.parametrize(
    "value", [[2**63, 1], np.uint64([2**63]), 1e300, 1j, None, [1, "a"], [[1], []], {"a": 1}], ids=str
)
def test_values_that_no_feature_holds(value, path):
    with pytest.raises(tp.InvalidArgumentError, match="feature 'x'"):
        write_records(path, [{"x": value}])


def test_an_example_too_large_for_memory_is_an_error(path):
    # One string, many times over: 256 TiB, which is more than a process can address.
    strings = [bytes(2**28)] * 2**20
    with tp.TFRecordWriter(path, durable=False) as writer:
        with pytest.raises(MemoryError, match="does not fit in memory"):
            writer.write({"x": strings})
        writer.write({"x": 1})
    assert len(tp.TFRecords(path)) == 1


def test_bad_features(path):
    for arguments, default in [
        (["complex64"], None),
        (["int64", (2, -1)], None),
        (["int64", (-1, 0)], None),
        (["int64", (-2,)], None),
        (["int64", (-1, 2)], [1, 2, 3]),
        (["uint8", ()], 256),
        (["int64", ()], 0.5),
        (["bytes", 2], 1),
    ]:
        with pytest.raises(tp.InvalidArgumentError):
            Feature(*arguments, default=default)
    with pytest.raises(tp.InvalidArgumentError, match="does not fit"):
        Feature("int64", (3,), default=[1, 2])
    with pytest.raises(tp.InvalidArgumentError, match="Feature"):
        tp.TFRecords(write_records(path, []), {"x": "int64"})


def test_a_wrong_default_or_shape_is_named():
    with pytest.raises(tp.InvalidArgumentError, match=r"default=-1: .* uint8"):
        tp.Feature("uint8", (), default=-1)
    with pytest.raises(tp.InvalidArgumentError, match="write -1 for any number of rows"):
        tp.Feature("int64", (None,))
