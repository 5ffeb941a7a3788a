from ._stubs.files import InputFile, Location, MemoryStore, OutputFile, Request, inflation_limit, set_threads
from ._stubs.records import (
    Cursor,
    Prefetcher,
    RecordFiles,
    Records,
    RecordWriter,
    Schedule,
    parse_examples,
    survey_examples,
)
from ._stubs.tensors import (
    Inventory,
    LiteralReader,
    Reader,
    Writer,
    check_item,
    latest_checkpoint,
    merge_shards,
    object_graph_variables,
    save_shards,
)

__all__ = [
    "IS_OPTIMIZED",
    "VERSION",
    "Cursor",
    "InputFile",
    "Inventory",
    "LiteralReader",
    "Location",
    "MemoryStore",
    "OutputFile",
    "Prefetcher",
    "Reader",
    "RecordFiles",
    "RecordWriter",
    "Records",
    "Request",
    "Schedule",
    "Writer",
    "check_item",
    "inflation_limit",
    "latest_checkpoint",
    "merge_shards",
    "object_graph_variables",
    "parse_examples",
    "save_shards",
    "set_threads",
    "survey_examples",
]

IS_OPTIMIZED: bool
VERSION: str
