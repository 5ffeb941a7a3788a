"""Files of records that start with their own number, so that any record can be checked by itself."""

import numpy as np

import tensorpack_rs as tp

# A TFRecord's length and the checksum of that lie before it, and its own checksum after it.
HEADER_BYTES = 12
FOOTER_BYTES = 4

_NUMBER_BYTES = 8
_STARTS = 65_521
_NOISE = np.random.default_rng(0).bytes(2**18)


def record(number, size):
    start = number % _STARTS
    return number.to_bytes(_NUMBER_BYTES, "little") + _NOISE[start : start + size - _NUMBER_BYTES]


def sizes_around(mean, total_bytes):
    """Sizes within a tenth of `mean`, which add up to about `total_bytes`."""
    spread = mean // 10
    return np.random.default_rng(0).integers(mean - spread, mean + spread, size=total_bytes // mean)


def write_fixed(path, numbers, sizes):
    with open(path, "wb", buffering=2**20) as file:
        for number in numbers.tolist():
            file.write(record(number, sizes[number]))


def write_tfrecords(path, numbers, sizes):
    with tp.TFRecordWriter(path, durable=False) as writer:
        for number in numbers.tolist():
            writer.write(record(number, sizes[number]))


def tfrecord_offsets(sizes):
    """Where each record's frame starts, and where the last one ends."""
    ends = np.cumsum(sizes + HEADER_BYTES + FOOTER_BYTES)
    return np.concatenate([[0], ends])


def consume(batches):
    """Gives each record's number, as bytes, and the last batch whole. A batch is an array or a list."""
    numbers = []
    for batch in batches:
        if isinstance(batch, np.ndarray):
            numbers.append(batch[:, :_NUMBER_BYTES].tobytes())
        else:
            numbers.extend(item[:_NUMBER_BYTES] for item in batch)
    return b"".join(numbers), batch


def in_order(order, sizes):
    """A check of what `consume` gave."""

    def check(result):
        numbers, last_batch = result
        assert np.array_equal(np.frombuffer(numbers, "<u8"), order)
        last_numbers = order[-len(last_batch) :].tolist()
        for number, found in zip(last_numbers, last_batch, strict=True):
            assert bytes(found) == record(number, sizes[number])

    return check
