"""The parser decodes blocks of 64 records in bulk, and falls back to single rows. Both must agree."""

import struct

import numpy as np
import pytest

import tensorpack_rs as tp
from records.data_sets import data_set, features_dict, sequence, tensor
from support import field, varint, write_records
from tensorpack_rs import Feature

KINDS = {"bytes": 1, "float32": 2, "float16": 2, "int64": 3, "int32": 3}
# Sizes around those at which the parser changes its way: of a key, a string and a list.
KEY_SIZES = [1, 8, 30, 31, 32, 33, 100, 121, 127, 128, 200]
STRING_SIZES = [0, 1, 9, 31, 32, 33, 62, 63, 127, 128, 252, 253, 2048]
LIST_LENGTHS = [0, 1, 2, 3, 4, 7, 15, 16, 17, 31, 33, 63, 64, 600]


def items_of(dtype, values):
    if dtype == "bytes":
        return b"".join(field(1, value) for value in values)
    packed = [struct.pack("<f", one) if KINDS[dtype] == 2 else varint(one % 2**64) for one in values]
    return field(1, *packed) if values else b""


def entry(name, dtype, values=(), items=None, is_usual=True):
    items = items_of(dtype, values) if items is None else items
    parts = [field(1, name), field(2, field(KINDS[dtype], items))]
    return field(1, *(parts if is_usual else parts[::-1]))


def random_values(random, dtype, count):
    if dtype == "bytes":
        # Long strings are rare, so that many blocks have none.
        sizes = STRING_SIZES if random.random() < 0.01 else STRING_SIZES[:7]
        return [random.bytes(random.choice(sizes)) for _ in range(count)]
    if KINDS[dtype] == 2:
        return random.integers(-1000, 1000, count).astype(float).tolist()
    bits = 63 if dtype == "int64" else 31
    return (random.integers(-(2**bits), 2**bits, count) >> random.integers(bits, size=count)).tolist()


def random_length(random, shape):
    if shape is not None and -1 not in shape:
        return int(np.prod(shape))
    rows = random.choice(LIST_LENGTHS) if random.random() < 0.02 else random.integers(4)
    return int(rows * (1 if shape is None else shape[1]))


@pytest.mark.parametrize("unusual_share", [0, 0.01, 1])
@pytest.mark.parametrize("dtype", KINDS)
def test_every_shape_and_default_at_every_size(dtype, unusual_share, path, random):
    default = b"none" if dtype == "bytes" else -7
    forms = [(None, None), ((-1, 2), None), ((), None), ((3,), None), ((), default), ((2, 2), default)]
    forms += [(None, [default] * 2), ((-1, 2), [default] * 2)]
    features, defaults = {}, {}
    for letter, (shape, given) in zip("abcdefgh", forms, strict=True):
        for size in KEY_SIZES:
            features[letter * size] = Feature(dtype, shape, default=given)
            has_one = given is not None and not isinstance(given, list)
            defaults[letter * size] = [given] * int(np.prod(shape)) if has_one else given or []
    rows, blobs = [], []
    for _ in range(150):
        row = {}
        for name in random.permutation(list(features)).tolist():
            shape = features[name].shape
            is_required = not defaults[name] and shape in ((), (3,))
            if is_required or random.random() < 0.5:
                row[name] = random_values(random, dtype, random_length(random, shape))
        rows.append(row)
        entries = [entry(name, dtype, row[name], is_usual=random.random() >= unusual_share) for name in row]
        blobs.append(field(1, *entries))

    records = tp.TFRecords(write_records(path, blobs), features)
    for batches in ([tp.parse_examples(blobs, features)], list(tp.Loader(records, 65))):
        for name in features:
            found = [np.asarray(one, object).ravel().tolist() for batch in batches for one in batch[name]]
            assert found == [row.get(name, defaults[name]) for row in rows], name


@pytest.mark.parametrize("dtype", ["bytes", "float32", "int64"])
def test_the_last_entry_of_a_key_counts_in_any_layout(dtype):
    one, two = ([b"a"], [b"b", b"c"]) if dtype == "bytes" else ([1], [2, 3])
    blobs = [field(1, entry("x", dtype, one))]
    for first in (True, False):
        for second in (True, False):
            entries = [entry("x", dtype, one, is_usual=first), entry("x", dtype, two, is_usual=second)]
            # Protobuf merges two maps, too.
            blobs += [field(1, *entries), field(1, entries[0]) + field(1, entries[1]), blobs[0]]
    found = tp.parse_examples(blobs, {"x": Feature(dtype)})["x"]
    assert [row.tolist() for row in found] == [one] + [two, two, one] * 4


def test_a_second_key_in_an_entry_replaces_the_first():
    renamed = field(1, field(1, "a"), field(2, field(3, field(1, b"\x05"))), field(1, "b"))
    found = tp.parse_examples([field(1, renamed)], {"a": Feature("int64"), "b": Feature("int64")})
    assert (found["a"].values.tolist(), found["b"].values.tolist()) == ([], [5])


@pytest.mark.parametrize(
    ("dtype", "start", "end"),
    [
        ("int64", field(1, b"\x01\x80"), field(1, b"\x01")),
        ("int64", field(1, b"\x01" * 31 + b"\x80"), field(1, b"\x01")),
        ("int64", field(1, b"\x01" * 70 + b"\x80"), field(1, b"\x01")),
        ("float32", field(1, b"\0" * 6), field(1, b"\0" * 2)),
        ("bytes", b"\x0a\x05ab", field(1, b"c")),
        ("bytes", b"\x0a\x30ab", field(1, b"c" * 44)),
        ("bytes", field(1, b"a") + b"\x0a", b"\x01b"),
    ],
)
def test_a_value_does_not_go_on_in_the_next_record(dtype, start, end):
    """The two lists would be valid if they were joined."""
    blobs = [field(1, entry("x", dtype, items=items)) for items in (b"", start, end)]
    with pytest.raises(tp.FormatError, match=r'feature "x": not an Example') as caught:
        tp.parse_examples(blobs, {"x": Feature(dtype)})
    assert caught.value.record == 1


def test_rows_do_not_share_values_to_fit_their_shape():
    blobs = [field(1, entry("x", "int64", values)) for values in ([1, 2], [3], [4, 5, 6])]
    for shape in ((2,), (-1, 2)):
        with pytest.raises(tp.InvalidArgumentError, match="has 1 values") as caught:
            tp.parse_examples(blobs, {"x": Feature("int64", shape)})
        assert caught.value.record == 1


@pytest.mark.parametrize("missing", range(1, 9))
def test_an_entry_does_not_reach_past_its_map(missing):
    whole = entry("x", "float32", [0.0, 0.0])
    with pytest.raises(tp.FormatError, match="not an Example"):
        tp.parse_examples([field(1, whole[:-missing])], {"x": Feature("float32")})


FAULTS = {
    "a wrong kind": ({"a": 1.5}, 'feature "a" holds float32'),
    "a misfit": ({"b": 1000}, "1000 does not fit int8"),
    "a missing feature": ({"c": None}, 'feature "c" is missing'),
    "a broken array": ({"d": b"no zlib"}, 'feature "d"'),
    "no Example": (b"\xff", "not an Example"),
}


@pytest.mark.parametrize("record", [0, 1, 63, 64, 130])
@pytest.mark.parametrize("first", FAULTS)
def test_the_first_faulty_record_is_named_and_those_before_it_are_whole(first, record, path):
    features = {
        "a": Feature("int64"),
        "b": Feature("int8", ()),
        "c": Feature("bytes", ()),
        "d": Feature("uint8", (-1,), encoding="zlib"),
    }

    def row(number, fault):
        if isinstance(fault, bytes):
            return fault
        values = {"a": [number] * (number % 3), "b": number % 100, "c": b"%d" % number} | fault
        return {name: value for name, value in values.items() if value is not None}

    change, message = FAULTS[first]
    faults = [{}] * record + [change] + [later for later, _ in FAULTS.values()]
    records = tp.TFRecords(write_records(path, [row(*pair) for pair in enumerate(faults)]), features)
    found = []
    for read in (lambda: records[:], lambda: found.extend(records)):
        with pytest.raises(
            (tp.InvalidArgumentError, tp.FormatError, tp.DataLossError), match=message
        ) as caught:
            read()
        assert caught.value.record == record
    assert [{"a": one["a"].tolist(), "b": one["b"], "c": one["c"]} for one in found] == [
        row(number, {}) for number in range(record)
    ]


def test_a_map_of_over_a_megabyte_of_short_entries():
    names = [f"{number:05}" for number in range(70_000)]
    blob = field(1, *(entry(name, "int64", [int(name)]) for name in names))
    assert len(blob) > 2**20
    wanted = names[:300] + names[55_000:63_000] + names[-3:]
    batch = tp.parse_examples([blob, blob], dict.fromkeys(wanted, Feature("int64", ())))
    assert {name: column.tolist() for name, column in batch.items()} == {
        one: [int(one)] * 2 for one in wanted
    }


def test_a_name_in_the_other_section_counts_only_if_it_is_nowhere_else():
    plain = field(1, entry("x", "int64", [1]))
    listed = field(2, field(1, field(1, "x"), field(2, field(1, field(3, items_of("int64", [2]))))))
    for is_list, own, other, value in [(False, plain, listed, 1), (True, listed, plain, [2])]:
        features = {"x": Feature("int64", sequence=is_list)}
        blobs = [own, own + other, other + own, b""] * 20
        found = tp.parse_examples(blobs, features)["x"]
        assert [[item.tolist() for item in row] for row in found] == [[value], [value], [value], []] * 20
        with pytest.raises(tp.InvalidArgumentError, match=f"pass sequence={not is_list}") as caught:
            tp.parse_examples([*blobs, other], features)
        assert caught.value.record == 80


def test_a_constraint_is_checked_for_its_own_record_in_a_later_block(tmp_path):
    rows = [{"x/ragged_flat_values": [1, 2], "x/ragged_row_lengths_0": [1, 1]}] * 100
    rows[70] = rows[70] | {"x/ragged_row_lengths_0": [1, 2]}
    records = data_set(tmp_path, features_dict(x=sequence(sequence(tensor("int8")))), rows)
    assert len(records[:70]["x"]) == 70
    with pytest.raises(tp.DataLossError, match="do not add up") as caught:
        records[:]
    assert caught.value.record == 70


def test_many_columns_stream_whole_in_large_runs(path):
    columns = {f"feature_{number}": np.arange(5000) * number for number in range(300)}
    with tp.TFRecordWriter(path, durable=False) as writer:
        writer.write_batch(columns)
    records = tp.TFRecords(path, "infer")
    found = [(record["feature_1"], record["feature_299"]) for record in records]
    assert found == [(number, 299 * number) for number in range(5000)]
