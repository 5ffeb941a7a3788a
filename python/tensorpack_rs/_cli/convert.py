"""`tensorpack-rs convert`."""

import argparse

from .._convert.conversion import FORMATS, Conversion
from . import output
from .output import counted, say

SUMMARY = "copy tensors to another format, or under other names"
EXAMPLES = r"""  tensorpack-rs convert saved_model/ model.safetensors --clean-names
  tensorpack-rs convert model.ckpt small.ckpt --drop-optimizer --cast float16
  tensorpack-rs convert model.ckpt new.ckpt --rename '^old/(.*)' 'new/\1' --dry-run
  tensorpack-rs convert frozen.pb model.pbmm

Globs go by the names in SRC, as in inspect.
Then --clean-names applies, then each --rename."""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC")
    add(
        "dst",
        metavar="DST",
        help=".safetensors, .pbmm and .npz choose those formats; any other is a V2 prefix",
    )
    add("--format", choices=FORMATS, metavar="FORMAT", help=f"the format of DST: {', '.join(FORMATS)}")
    add("--include", metavar="GLOB", action="append", help="keep only the names that match one (repeatable)")
    add("--exclude", metavar="GLOB", action="append", help="leave out the names that match (repeatable)")
    add("--rename", metavar=("REGEX", "REPLACEMENT"), nargs=2, action="append", help="as re.sub (repeatable)")
    add("--clean-names", action="store_true", help="remove /.ATTRIBUTES/VARIABLE_VALUE from TF 2 keys")
    add("--drop-optimizer", action="store_true", help="leave out slots and other optimizer state")
    add("--cast", metavar="DTYPE", help="round the float tensors to DTYPE; overflow is refused")
    add("--shards", metavar="N", type=int, help="spread a checkpoint over N files")
    add("--skip-damaged", action="store_true", help="export what survives, list the rest, and exit with 1")
    add("--dry-run", action="store_true", help="show what would be written")
    add("--force", action="store_true", help="replace DST if it exists")


def run(arguments: argparse.Namespace) -> int:
    try:
        conversion = Conversion(
            arguments.src,
            arguments.dst,
            format=arguments.format,
            shards=arguments.shards,
            force=arguments.force,
            skip_damaged=arguments.skip_damaged,
        )
    except FileExistsError as error:
        output.complain(f"{error.filename} exists: pass --force to replace it")
        return output.WRONG_CALL
    conversion.choose(arguments.include, arguments.exclude, arguments.drop_optimizer)
    conversion.name(arguments.clean_names, arguments.rename)
    conversion.prepare(arguments.cast)
    report = conversion.report
    if arguments.dry_run:
        output.table(["name", "becomes"], list(report.written.items()))
        say()
    else:
        with output.progress("converting", conversion.elements) as advance:
            conversion.on_progress = advance
            conversion.write()
    for name in report.dropped:
        say(f"dropped {name}")
    for notice in report.notices:
        say(f"note: {notice}")
    for skipped in report.skipped:
        output.complain(f"skipped: {skipped}")
    verb = "would write" if arguments.dry_run else "wrote"
    say(f"{verb} {counted(len(report.written), 'tensor')} to {arguments.dst} ({report.format})")
    return output.DAMAGED if report.skipped else output.SUCCESS
