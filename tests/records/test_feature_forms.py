"""Features that are read as another dtype, as rows, or from arrays in bytes values."""

import pickle
import zlib

import ml_dtypes
import numpy as np
import pytest

import tensorpack_rs as tp
from support import PEAK_MB, field, python, shape_field, write_records
from tensorpack_rs import Feature, Ragged


def read(path, values, feature):
    write_records(path, [{} if value is None else {"x": value} for value in values])
    return tp.TFRecords(path, {"x": pickle.loads(pickle.dumps(feature))})[:]["x"]


def tensor(dtype, shape, *values):
    return field(1, dtype) + shape_field(2, shape) + b"".join(values)


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "uint8", "uint16", "uint32", "int4", "uint2"])
def test_integers_convert_to_their_limits(name, path):
    limits = ml_dtypes.iinfo(name)
    got = read(path, [[limits.min, limits.max], None], Feature(name, 2, default=1))
    assert got.dtype == name and got.tolist() == [[limits.min, limits.max], [1, 1]]
    for misfit in (limits.min - 1, limits.max + 1):
        with pytest.raises(tp.InvalidArgumentError, match=f'model: record 1 .*"x": {misfit} does not fit'):
            read(path, [0, misfit], Feature(name, ()))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_converts(dtype, path):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        floats = halves.astype(np.float32)
    got = read(path, [floats], Feature(dtype)).values
    is_number = ~np.isnan(floats)
    assert got[is_number].tobytes() == halves[is_number].tobytes()
    assert np.isnan(got[~is_number].astype(np.float32)).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("bool", 2), ("uint64", -1), ("bfloat16", 257.0)] + [("float16", x) for x in (0.1, 65536.0, 2.0**-25)],
)
def test_nothing_is_rounded(name, value, path):
    with pytest.raises(tp.InvalidArgumentError, match=f"does not fit {name}"):
        read(path, [value], Feature(name, ()))


def test_rows_of_a_flat_list(path):
    got = read(path, [range(4), None, [], [8, 9]], Feature("int32", (-1, 2)))
    assert got.values.dtype == np.int32
    assert [row.tolist() for row in got] == [[[0, 1], [2, 3]], [], [], [[8, 9]]]
    assert read(path, [None], Feature("float64", (-1, 2), default=0.5))[0].tolist() == [[0.5, 0.5]]
    with pytest.raises(tp.InvalidArgumentError, match=r"3 values, but its shape \(-1, 2\) needs a multiple"):
        read(path, [range(3)], Feature("int64", (-1, 2)))


@pytest.mark.parametrize("name", ["float64", "uint8", "bool", "complex64", "bfloat16"])
@pytest.mark.parametrize(("encoding", "encode"), [("raw", bytes), ("zlib", zlib.compress)])
def test_arrays_in_bytes(encoding, encode, name, path):
    arrays = (np.arange(3 * 700 * 900) % 7).reshape(3, 700, 900).astype(name)
    stored = [encode(array.tobytes()) for array in arrays]
    got = read(path, stored, Feature(name, (700, 900), encoding=encoding))
    assert got.dtype == name and np.array_equal(got, arrays)
    steps = read(path, [stored, None, stored[:1]], Feature(name, (-1, 700, 900), encoding=encoding))
    assert steps.lengths.tolist() == [3, 0, 1] and np.array_equal(steps[0], arrays)


def test_tensor_protos(path):
    content = tensor(3, (2, 2), field(4, np.int32([1, 2, 3, -4]).tobytes()))
    repeated = tensor(3, (2, 2), field(7, 5), field(7, 6))
    got = read(path, [content, repeated, tensor(3, (2, 2))], Feature("int32", (2, 2), encoding="tensor"))
    assert got.tolist() == [[[1, 2], [3, -4]], [[5, 6], [6, 6]], [[0, 0], [0, 0]]]
    words = tensor(7, (2,), field(8, b"a"), field(8, b"bc"))
    assert read(path, [words], Feature("bytes", encoding="tensor"))[0].tolist() == [b"a", b"bc"]


@pytest.mark.parametrize(
    ("encoding", "shape", "value", "message"),
    [
        ("raw", (2,), bytes(4), "has 1 values, but its shape needs 2"),
        ("raw", (2,), bytes(12), r"more than the 8 bytes of int32 \(2,\)"),
        ("raw", None, bytes(5), "holds 5 bytes"),
        ("raw", (-1, 2), [bytes(4), bytes(4)], "multiple of 8"),
        ("raw", (2,), [1, 2], "holds int64, not bytes"),
        ("zlib", (2,), zlib.compress(bytes(10**6)), "more than the 8 bytes"),
        ("zlib", (2,), zlib.compress(bytes(8))[:-1], "cut short"),
        ("zlib", (2,), zlib.compress(bytes(8)) + b"!", "goes on after"),
        ("zlib", (2,), b"plain", "no sound zlib stream"),
        ("tensor", (2,), b"\xff", "no TensorProto"),
        ("tensor", (2,), tensor(1, (2,)), "is float32, not int32"),
        ("tensor", (2, 3), tensor(3, (3, 2)), r"shape \(3, 2\), not \(2, 3\)"),
        ("tensor", (2,), tensor(3, (2,), field(4, bytes(4))), "content has 4 bytes"),
        ("tensor", None, tensor(3, (2**40,)), "over 256 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_array_is_named(encoding, shape, value, message, path):
    with pytest.raises(tp.Error, match=f'model: record 0 .*feature "x".*{message}'):
        read(path, [value], Feature("int32", shape, encoding=encoding))


def test_short_and_long_strings_keep_their_order(path):
    rows = [[bytes([n]) * size for size in (0, 5000, 3, 0, 2048)] for n in range(250)] * 2
    assert [row.tolist() for row in read(path, rows, Feature("bytes"))] == rows


def test_ragged_rows_and_padding():
    rows = [[0, 1, 2], [], [3], [4, 5]]
    ragged = Ragged(np.arange(6, dtype=np.uint8), np.array([0, 3, 3, 4, 6]))
    assert ragged.lengths.tolist() == [3, 0, 1, 2]
    for index in (slice(1, 4), slice(None, None, -2), slice(3, 1), slice(-1, None)):
        assert [row.tolist() for row in ragged[index]] == rows[index] and ragged[index].offsets[0] == 0
    assert [row.tolist() for row in ragged[[-1, 0]]] == [[4, 5], [0, 1, 2]]
    assert ragged[2:].padded(9, length=3).tolist() == [[3, 9, 9], [4, 5, 9]]
    assert ragged.padded(length=2, truncate=True).tolist() == [[0, 1], [0, 0], [3, 0], [4, 5]]
    with pytest.raises(tp.InvalidArgumentError, match="row 0 has a length of 3, over length=2"):
        ragged.padded(length=2)
    with pytest.raises(tp.InvalidArgumentError, match="uint8"):
        ragged.padded(-1)
    with pytest.raises(tp.OutOfRangeError):
        ragged[[4]]
    nested = Ragged(ragged, np.array([0, 1, 4]))
    assert nested[1:].padded(9, length=2, truncate=True).tolist() == [[[9], [3]]]


def test_compressed_arrays_stream_in_bounded_memory(path):
    write_records(path, [{"x": zlib.compress(bytes(range(256)) * 2048)}] * 2000)
    code = f"""
        records = tp.TFRecords(sys.argv[1], {{"x": tp.Feature("uint8", encoding="zlib")}})
        assert sum(len(record["x"]) for record in records) == 2000 << 19
        print({PEAK_MB})
    """
    assert int(python(code, path)) < 250


def test_a_long_default_string_streams_in_bounded_memory(path):
    write_records(path, [{"x": b"a"}] + [{}] * 3000)
    code = f"""
        records = tp.TFRecords(sys.argv[1], {{"x": tp.Feature("bytes", (), default=bytes(500_000))}})
        assert sum(len(record["x"]) for record in records) == 1 + 3000 * 500_000
        print({PEAK_MB})
    """
    assert int(python(code, path)) < 250
