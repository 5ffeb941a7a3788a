import pickle

import pytest

import tensorpack_rs as tp
from support import field, write_records
from tensorpack_rs import Feature


def test_all_of_a_small_set_counts(tmp_path):
    usual = {"label": 1, "box": [0.5, 2], "ids": [1], "name": "a", "never": []}
    for number in range(40):
        write_records(tmp_path / f"{number:02}", [usual] * 50)
    write_records(tmp_path / "21", [usual] * 2000 + [usual | {"ids": [1, 2], "rare": 0.5}])
    records = pickle.loads(pickle.dumps(tp.TFRecords(tmp_path / "*", "infer")))
    assert records.features == {
        "box": Feature("float32", (2,)),
        "ids": Feature("int64"),
        "label": Feature("int64", ()),
        "name": Feature("bytes", ()),
        "rare": Feature("float32"),
    }
    assert records[:]["rare"].values.tolist() == [0.5]
    assert tp.TFRecords(tmp_path / "*").features is None


def test_a_large_set_is_sampled_all_over(tmp_path):
    for name in "ab":
        write_records(tmp_path / name, [{name: bytes(2**20)}] * 20 + [{"late": 1}])
    assert list(tp.TFRecords(tmp_path / "*", "infer").features) == ["a", "b"]


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([{"x": 1}, {"x": 0.5}], tp.InvalidArgumentError, "'x' holds float32 and int64"),
        ([{"x": 1}, b"text"], tp.FormatError, "record 1: not an Example"),
        ([], tp.InvalidArgumentError, "no records"),
    ],
)
def test_what_cannot_be_inferred(rows, error, message, path):
    with pytest.raises(error, match=f"model: .*{message}"):
        tp.TFRecords(write_records(path, rows), "infer")


@pytest.mark.parametrize("has_context", [False, True])
def test_a_list_of_examples_is_no_example(has_context, path):
    """TF-Ranking's ExampleListWithContext."""
    document, query = tp.encode_examples({"x": [1, 2], "y": [0.5, 1.5]})
    listed = field(1, document) + field(1, document) + (field(2, query) if has_context else b"")
    with pytest.raises(tp.FormatError, match="record 0: not an Example"):
        tp.TFRecords(write_records(path, [listed]), "infer")
    with pytest.raises(tp.FormatError, match="not an Example"):
        tp.parse_examples([listed], "infer")


def test_parsing_bytes_from_elsewhere(path):
    blobs = tp.TFRecords(write_records(path, [{"x": [1, 2]}, {"x": [3]}]))[:]
    for features in ("infer", {"x": Feature("uint8")}):
        batch = tp.parse_examples([blobs[0], memoryview(blobs[1])], features)
        assert batch["x"].padded().tolist() == [[1, 2], [3, 0]]
    assert tp.parse_examples([], {"x": Feature("int32", 2)})["x"].shape == (0, 2)
    with pytest.raises(tp.InvalidArgumentError, match='record 1: feature "x" has 1 values') as raised:
        tp.parse_examples(blobs, {"x": Feature("int64", 2)})
    assert raised.value.record == 1
    with pytest.raises(tp.InvalidArgumentError, match="list of bytes"):
        tp.parse_examples(blobs[0], "infer")


def test_two_kinds_in_a_set_are_not_blamed_on_its_first_file(tmp_path):
    files = [write_records(tmp_path / f"part-{number}", [{"x": x}]) for number, x in enumerate([1, 1, 1.5])]
    with pytest.raises(tp.InvalidArgumentError, match=r"^feature 'x' holds float32 and int64") as caught:
        tp.TFRecords(files, "infer")
    assert caught.value.path is None
