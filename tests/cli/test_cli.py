import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorpack_rs as tp
from support import GOLDEN, copy_golden, flip, write_bundle, write_records
from systems import needs_terminal, shown_on_a_terminal

COMMAND = [sys.executable, "-m", "tensorpack_rs"]


@pytest.fixture
def cli(capsys):
    from tensorpack_rs._cli import main

    def run(*arguments, code=0):
        try:
            assert main([*map(str, arguments)]) == code
        except SystemExit as stop:
            assert stop.code == code
        out, error = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out + error

    return run


def test_inspect(cli):
    folder = GOLDEN / "tf-2.21/v2-savedmodel"
    lines = [" ".join(line.split()) for line in cli("inspect", folder).splitlines()]
    assert "kernel/.ATTRIBUTES/VARIABLE_VALUE dense/kernel float32 [6, 4] 96 B 1" in lines
    assert (lines[0], lines[-1]) == ("format: checkpoint-v2", "4 tensors, 31 elements, 399 B")
    assert cli("inspect", folder, "blocks/0", "--json", "dense/*")["totals"]["elements"] == 27
    assert "global_step =\n1000\n" in cli("inspect", GOLDEN / "tf-2.21/v1-saver", "--values")
    for flags in (["--json"], []):
        assert cli("inspect", GOLDEN / "tf-2.21/v2-dtypes", "--stats", "--values", *flags)


def test_statistics(cli, path, random):
    values = random.normal(size=700_000)
    tp.save(
        path,
        {
            "a": np.append(values, [np.nan, np.inf, -np.inf]),
            "b": [1.7e308, 1.7e308, -1.7e308],
            "c": [2**63 - 1],
        },
    )
    a, b, c = (tensor["stats"] for tensor in cli("inspect", path, "--stats", "--json")["tensors"])
    assert (a["min"], a["max"], a["nan"], a["inf"]) == (values.min(), values.max(), 1, 2)
    assert a["mean"] == pytest.approx(values.mean()) and a["histogram"] == np.histogram(values, 8)[0].tolist()
    assert b["mean"] == pytest.approx(1.7e308 / 3) and c["max"] == 2**63 - 1


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda data: os.truncate(data, 100), "cut download"),
        (lambda data: flip(data, 100), "bytes were changed"),
        (os.remove, "not copied"),
        (lambda data: shutil.copy(str(data).replace("1000", "900"), data), "index is from another save"),
        (lambda data: data.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (
            lambda data: data.with_suffix(".index").write_text(
                "version https://git-lfs.github.com/spec/v1\n"
            ),
            "Git LFS",
        ),
        (lambda data: os.truncate(data.with_suffix(".index"), 100), "cut download"),
        (lambda data: os.truncate(data.with_suffix(".index"), 0), "never got going"),
    ],
)
def test_verify_names_the_likely_cause(cli, harm, cause, tmp_path):
    folder = copy_golden("tf-2.21/v2-saver", tmp_path / "cut short")
    assert "OK" in cli("verify", folder)
    harm(folder / "model.ckpt-1000.data-00000-of-00001")
    assert cause in cli("verify", folder, "--json", code=1)["problems"][0]["cause"]
    assert "DAMAGED" in cli("verify", folder, code=1)


def test_verify_records_and_files_without_checksums(cli, tmp_path):
    assert "no checksums" in cli("verify", GOLDEN / "tf-1.15/package-raw")
    assert cli("verify", GOLDEN / "tf-2.21/tfrecord/*", "--json")["records"] == 96
    assert "0 records" in cli("verify", write_records(tmp_path / "none.tfrecord", []))
    records = write_records(tmp_path / "records", [b"four"] * 5)
    flip(records, 0)
    flip(records, 75)
    verdict = cli("verify", records, "--json", code=1)
    assert (verdict["records"], len(verdict["problems"])) == (3, 2)


def test_diff(cli, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    common = {"nan": [np.nan, np.inf], "text": [b"a"]}
    tp.save(
        a, common | {"w": [1.0, 2.0], "big": [2**62], "dtype": [1], "shape": [1], "left": 1, "lost": [1.0]}
    )
    tp.save(
        b, common | {"w": [1.0, 2.5], "big": [2**62 + 1], "dtype": [1.0], "shape": [[1]], "lost": [np.nan]}
    )
    result = cli("diff", a, b, "--json", code=1)
    found = {one["name"]: one.get("max_difference") for one in result["different"]}
    assert (found, result["only_in_a"]) == (
        {"big": 1, "dtype": 0, "lost": "inf", "shape": None, "w": 0.5},
        ["left"],
    )
    assert "dtype int64 vs float64" in cli("diff", a, b, code=1)
    tp.save(a, {"w": [1.0, 2.0], "i": np.int8([-128])})
    tp.save(b, {"w": np.float16([1.0, 2.5]), "i": np.int8([-128])})
    for flag, value, code in [
        ("--atol", 0.5, 0),
        ("--atol", 0.4, 1),
        ("--rtol", 0.2, 0),
        ("--rtol", 0.19, 1),
    ]:
        assert "largest difference 0.5" in cli("diff", a, b, flag, value, code=code)


def test_values_that_cannot_be_read_are_still_checked(cli, tmp_path):
    for name, start in {"a": 0, "b": 1}.items():
        np.savez(tmp_path / f"{name}.npz", times=np.arange(start, start + 5000).astype("M8[s]"))
        write_bundle(tmp_path / name, {"iterator": (21, [], b"\1%d1234" % start)})
    for a, b in [("a.npz", "b.npz"), ("a", "b")]:
        assert "equal" in cli("diff", tmp_path / a, tmp_path / a)
        assert "stored bytes" in cli("diff", tmp_path / a, tmp_path / b, code=1)
    flip(tmp_path / "a.npz", 20_000)
    assert "bytes were changed" in cli("verify", tmp_path / "a.npz", code=1)


def test_convert(cli, path, tmp_path):
    tp.save(path, {"w": np.ones(9), "w/Adam": 2.0, "x": 3})
    out = tmp_path / "out.safetensors"
    assert "would write 3" in cli("convert", path, out, "--dry-run") and not out.exists()
    assert "dropped w/Adam" in cli(
        "convert", path, out, "--drop-optimizer", "--rename", "w", "v", "--cast", "float16"
    )
    assert "--force" in cli("convert", path, out, code=2) and tp.open(out).info("v").dtype == "float16"
    flip(path.with_suffix(".data-00000-of-00001"), 0)
    assert 'tensor "w"' in cli("convert", path, out, "--force", "--skip-damaged", code=1)
    assert list(tp.open(out)) == ["w/Adam", "x"]


def test_records_gives_a_dict_that_works(cli, path, tmp_path):
    rows = [
        {"label": n, "ids": range(n), "box": [0.5] * 4, 'a "b"\n': "x"} | {"rare": 1.0} for n in range(1, 6)
    ]
    del rows[2]["rare"]
    write_records(path, rows, compression="gzip")
    shown = cli("records", path, "--head", 1, "--index-dir", tmp_path / "indexes")
    scope = {"tp": tp}
    exec(shown[shown.index("features = ") : shown.index("record 0")], scope)
    shapes = {name: feature.shape for name, feature in scope["features"].items()}
    assert shapes == {"label": (), "ids": None, "box": (4,), 'a "b"\n': (), "rare": None}
    assert tp.TFRecords(path, scope["features"])[:]["label"].tolist() == [1, 2, 3, 4, 5]
    assert shown.startswith("5 records") and len(os.listdir(tmp_path / "indexes")) == 1
    assert cli("records", path, path, "--json")["head"][1]["ids"] == [0, 1]


def test_records_surveys_a_large_set_in_parts(cli, path):
    rows = [{"pad": bytes(20_000), "ids": range(n % 7 + 1), f"own{n // 100}": 0.5} for n in range(1000)]
    found = cli("records", write_records(path, [*rows, b"text", {"ids": b"x"}]), "--json", "--head", 0)
    features = {one["name"]: (one["kinds"], one["records"], one["lengths"]) for one in found["features"]}
    assert (found["count"], found["not_examples"], len(features)) == (1002, 1, 12)
    assert features["ids"] == (["bytes", "int64"], 1001, [1, 7])
    assert features["own9"] == (["float32"], 100, [1, 1])


def test_records_says_why_it_leaves_a_feature_out(cli, path):
    shown = cli("records", write_records(path, [{"id": 1, "price": 2}, {"id": 2, "price": 2.5}]))
    note = "note: price holds float32 and int64 in different records, so it is left out below\n"
    _, below = shown.split(note)
    assert "id: 2" in below and "price" not in below


def test_records_count_only_counts(cli, path):
    write_records(path, [{"x": b"four"}] * 5)
    flip(path, 15)
    assert cli("records", path, path, "--count") == "10 records in 2 files\n"
    assert cli("records", path, "--count", "--json") == {"count": 5, "files": [str(path)]}
    flip(path, os.path.getsize(path) // 5)
    assert "record 1" in cli("records", path, "--count", code=1)


def test_records_json_gives_each_value_its_own_text(cli, path):
    values = [b"\xff", rb"\xff", rb"\x5cxff", b"\\\xff", rb"a\b", "é".encode()]
    (record,) = cli("records", write_records(path, [{"x": values}]), "--json")["head"]
    assert record["x"] == [r"\xff", r"\x5cxff", r"\x5cx5cxff", r"\\xff", r"a\b", "é"]


@needs_terminal
def test_records_names_images(path):
    row = {"photo": b"\xff\xd8\xff\xe0" + bytes(146_200), "icon": b"\x89PNG\r\n\x1a\n", "text": b"BMW GIF89a"}
    shown = on_a_terminal("records", write_records(path, [row]))
    assert "photo: JPEG, 146 kB" in shown and "icon: PNG, 8 B" in shown and "text: b'BMW GIF89a'" in shown


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["frobnicate"],
        ["diff", "a"],
        ["inspect", "nothing"],
        ["verify", __file__],
        ["records", "nothing*"],
        ["inspect", GOLDEN / "tf-2.21/v2-saver", "no such name"],
        ["inspect", "x", "--what"],
        ["records", __file__],
    ],
    ids=lambda arguments: " ".join(os.path.basename(word) for word in arguments),
)
def test_a_wrong_call_gets_one_line(cli, arguments):
    message = cli(*arguments, code=2)
    assert message.startswith("tensorpack-rs: ") and message.count("\n") == 1


def test_help_and_version(cli):
    assert tp.__version__ in cli("--version")
    for command in ([], ["inspect"], ["verify"], ["diff"], ["convert"], ["records"]):
        assert "examples:" in cli(*command, "--help")
        # cmd.exe would pass single quotes on.
        assert " '" not in cli(*command, "--help").partition("examples:")[2]


def on_a_terminal(*arguments):
    _, shown = shown_on_a_terminal([*COMMAND, *arguments], 150)
    return shown


@pytest.mark.parametrize("place", ["pipe", pytest.param("terminal", marks=needs_terminal)])
def test_names_stay_text(place, cli, path, tmp_path):
    name = "[red]\x1b]0;title\x07\n\u202e:smile:"
    tp.save(path, {name: [name]})
    tp.save(tmp_path / "other", {})
    write_records(tmp_path / "records", [{name: name}])
    for arguments, code in [
        (["inspect", path, "--values", "--stats"], 0),
        (["diff", path, tmp_path / "other"], 1),
        (["convert", path, tmp_path / "new", "--dry-run"], 0),
        (["convert", path, tmp_path / "new.pbmm"], 2),
        (["records", tmp_path / "records"], 0),
    ]:
        shown = cli(*arguments, code=code) if place == "pipe" else on_a_terminal(*arguments)
        assert "[red]" in shown and ":smile:" in shown and not set("\x07\u202e") & set(shown)
    assert "─" not in cli("inspect", path) if place == "pipe" else "─" in on_a_terminal("inspect", path)


def test_quiet_on_a_closed_pipe(path):
    tp.save(path, dict.fromkeys(map(str, range(9000)), 1))
    with subprocess.Popen(
        [*COMMAND, "inspect", path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_diff_is_exact_between_signed_and_unsigned(cli, tmp_path):
    tp.save(tmp_path / "a", {"w": np.int64([2**62 + 1, 5, -1])})
    tp.save(tmp_path / "b", {"w": np.uint64([2**62, 5, 2**64 - 1])})
    assert "2 of 3 values" in cli("diff", tmp_path / "a", tmp_path / "b", code=1)


def test_a_shard_size_in_bytes(cli, path):
    tp.save(path, {"a": np.ones(50), "b": np.ones(50)})
    cli("convert", path, f"{path}.safetensors", "--max-shard-bytes", "500B")
    assert len(list(path.parent.glob("*-of-00002.safetensors"))) == 2
