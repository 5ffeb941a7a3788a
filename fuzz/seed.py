"""Fills fuzz/corpus/ with the tests' files, in the form that each target takes."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorpack_rs as tp

ROOT = Path(__file__).parent.parent
MOST_BYTES = 60_000


def seeds(path: Path) -> Iterator[tuple[str, bytes]]:
    content = path.read_bytes()
    if path.name == "checkpoint":
        yield "state_file", content
    elif path.suffix == ".index":
        data = max((shard.read_bytes() for shard in path.parent.glob(f"{path.stem}.data-*")), key=len)
        yield "table", content
        yield "v2", len(content).to_bytes(2, "little") + content + data
    elif path.suffix in (".pb", ".pbmm"):
        yield "graph" if path.suffix == ".pb" else "package", content
    elif path.parent.name.startswith("v1") and path.suffix != ".meta":
        yield from (("table", content), ("v1", content), ("v1", content + b"<next>" + content))
    elif "tfrecord" in str(path.relative_to(ROOT)):
        yield "tfrecord", content
        yield from (("example", record) for record in tp.TFRecords(path).salvage())


def made() -> Iterator[tuple[str, bytes]]:
    """Small files mutate faster than TensorFlow's."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "small")
        for target, format in (("v1", "checkpoint-v1"), ("package", "package")):
            tp.save(path, {"a": [[1.5, 2.5]], "b/c": [1, -2, 300]}, format=format)
            yield target, path.read_bytes()
        tp.pack_graph(ROOT / "tests/golden/tf-1.15/package-graph/frozen.pb", path, min_bytes=16)
        yield "package", path.read_bytes()


def main() -> None:
    files = [path for path in (ROOT / "tests/golden").rglob("*") if path.is_file()]
    found = (seed for path in files if path.stat().st_size < MOST_BYTES for seed in seeds(path))
    for target, content in (*found, *made()):
        folder = ROOT / "fuzz/corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        (folder / hashlib.sha1(content).hexdigest()).write_bytes(content[:MOST_BYTES])


if __name__ == "__main__":
    main()
