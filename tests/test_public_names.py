"""What programs may rely on. Later releases may add to these lists, and never take from them."""

import inspect
import re

import tensorpack_rs as tp
from support import GOLDEN, python
from tensorpack_rs import _cli, compat

ERRORS = {
    "Error": Exception,
    "DataLossError": tp.Error,
    "FormatError": ValueError,
    "NotFoundError": KeyError,
    "InvalidArgumentError": ValueError,
    "OutOfRangeError": IndexError,
    "UnimplementedError": NotImplementedError,
}
CALLS = """
Feature(dtype, shape=None, *, default=None, sequence=False)
FixedLengthRecords(paths, record_bytes=None, *, dtype=None, header_bytes=0, footer_bytes=0, hop_bytes=0,
    compression='auto', drop_partial=False, mmap=True, cache_dir=None, storage_options=None)
FixedLengthRecords.key(index)
Loader(records, batch_size, *, shuffle=False, seed=0, window=None, rank=0, world_size=1, tail='pad',
    prefetch=2)
Loader.load_state_dict(state)
Loader.sampler()
Loader.set_epoch(epoch)
Loader.state_dict(consumed=None)
PackedLiteralReader(path, *, storage_options=None)
PackedLiteralReader.close()
PackedLiteralReader.is_exhausted()
PackedLiteralReader.read(shape, dtype='float32', layout=None)
Ragged(values, offsets)
Ragged.padded(fill=None)
TFRecordWriter(path, *, compression=None, durable=True, storage_options=None)
TFRecordWriter.abort()
TFRecordWriter.close()
TFRecordWriter.write(record)
TFRecords(paths, features=None, *, compression='auto', verify=True, index_dir=None, mmap=True, cache_dir=None,
    storage_options=None)
TFRecords.key(index)
TFRecords.salvage()
Writer(path, *, format=None, shard=None, durable=True, tf_exact=False, storage_options=None)
Writer.abort()
Writer.add(name, array, dtype=None)
Writer.add_bytes(name, data)
Writer.add_slice(name, block, start, shape, dtype=None)
Writer.close()
convert(src, dst, *, format=None, include=None, exclude=None, rename=None, clean_names=False,
    drop_optimizer=False, cast=None, shards=None, skip_damaged=False, dry_run=False, force=False,
    storage_options=None)
load(path, names=None, *, verify=True, mmap=True, storage_options=None)
merge_shards(path, *, storage_options=None)
open(path, *, format=None, verify=True, mmap=True, preferred_shard=None, storage_options=None)
pack_graph(src, dst, min_bytes=10000, *, storage_options=None)
save(path, tensors, *, format=None, durable=True, tf_exact=False, storage_options=None)
set_threads(n)
file.info(name)
file.read(name, index=Ellipsis, out=None)
file.check()
file.close()
compat.latest_checkpoint(checkpoint_dir, latest_filename=None, *, storage_options=None)
compat.list_variables(ckpt_dir_or_file, *, storage_options=None)
compat.load_checkpoint(ckpt_dir_or_file, *, storage_options=None)
compat.load_variable(ckpt_dir_or_file, name, *, storage_options=None)
"""
FLAGS = {
    "inspect": "--stats --values --json",
    "verify": "--json",
    "diff": "--atol --rtol --json",
    "convert": "--format --include --exclude --rename --clean-names --drop-optimizer --cast --shards "
    "--skip-damaged --dry-run --force",
    "records": "--head --index-dir --json",
}


def calls(name, thing):
    """Its signature and those of its methods, without their types."""
    parameters = [one for one in inspect.signature(thing).parameters.values() if one.name != "self"]
    yield f"{name}{inspect.Signature([one.replace(annotation=one.empty) for one in parameters])}"
    for member, method in inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else ():
        if not member.startswith("_") and method.__module__.startswith("tensorpack_rs"):
            yield from calls(f"{name}.{member}", method)


def offered():
    things = {name: getattr(tp, name) for name in tp.__all__ if name not in ERRORS}
    file = tp.open(GOLDEN / "tf-2.21/v2-saver")
    things |= {f"file.{name}": getattr(file, name) for name in ("info", "read", "check", "close")}
    things |= {f"compat.{name}": getattr(compat, name) for name in compat.__all__}
    return [call for name, thing in things.items() for call in calls(name, thing)]


def test_functions_and_classes():
    assert offered() == CALLS.replace(",\n    ", ", ").strip().splitlines()
    assert {name for name in dir(tp) if name[0] != "_"} - {"compat", "torch"} == set(tp.__all__)
    assert all(issubclass(getattr(tp, name), base) for name, base in ERRORS.items())
    assert all(issubclass(getattr(tp, name), tp.Error) for name in ERRORS)


def test_flags(capsys):
    for command, flags in FLAGS.items():
        try:
            _cli.main([command, "--help"])
        except SystemExit:
            usage = capsys.readouterr().out.split("\n\n")[0]
        assert re.findall(r"--[a-z-]+", usage) == flags.split()


def test_importing_and_reading_load_nothing_heavy():
    code = """
        tp.load(sys.argv[1])
        print({"ml_dtypes", "rich", "torch", "tensorflow", "google", "argparse"} & sys.modules.keys())
    """
    assert python(code, GOLDEN / "tf-2.21/v2-saver") == "set()"
