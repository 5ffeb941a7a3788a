//! Drives each parser as far as its input allows. An error is fine: only a panic, a hang or a large
//! allocation is a finding. Checksums always match in this build, so that mutations get past them.

use std::path::Path;
use std::sync::Arc;

use tensorpack_core::Result;
use tensorpack_core::catalog::{Catalog, Entry};
use tensorpack_core::engine::{self, Verify};
use tensorpack_core::formats;
use tensorpack_core::io::{Bytes, Source};
use tensorpack_core::records::example::{Feature, Kind, Schema, Survey};
use tensorpack_core::records::tfrecord::{TfRecords, detect};
use tensorpack_core::records::{Cursor, FileOptions, Indices, RecordFile, Records, Values, gather};
use tensorpack_core::table::Table;
use tensorpack_core::tensor::{Axis, DType, Selection};

/// A graph may rightly expand one value to a gigabyte, which would only slow the search.
const MOST_ELEMENTS: u64 = 1 << 18;

fn source(bytes: &[u8]) -> Arc<Source> {
    Source::from_bytes(bytes.to_vec())
}

pub fn table(bytes: &[u8]) -> Result<()> {
    let table = Table::open(source(bytes))?;
    let _ = table.get(b"");
    table.for_each(|key, _| table.get(key).map(drop))
}

pub fn v1(bytes: &[u8]) -> Result<()> {
    // A second shard, if the input is two joined at this mark.
    let mark = bytes.windows(6).position(|window| window == b"<next>");
    let shards =
        mark.map_or_else(|| vec![source(bytes)], |at| vec![source(&bytes[..at]), source(&bytes[at + 6..])]);
    read_all(&formats::v1::read(&shards)?)
}

/// Two bytes give the size of the index, and every data file is what follows that.
pub fn v2(bytes: &[u8]) -> Result<()> {
    let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(()) };
    let (index, data) = rest.split_at(rest.len().min(u16::from_le_bytes(*len).into()));
    read_all(&formats::v2::read(&source(index), |count| Ok(vec![source(data); count as usize]))?)
}

pub fn package(bytes: &[u8]) -> Result<()> {
    read_all(&formats::package::read(&source(bytes))?)
}

pub fn graph(bytes: &[u8]) -> Result<()> {
    let _ = formats::object_graph::variables(bytes);
    read_all(&formats::graph::read(&source(bytes))?)
}

pub fn state_file(bytes: &[u8]) -> Result<()> {
    formats::state_file::starts_like_state(bytes);
    formats::state_file::latest(bytes).map(drop)
}

pub fn tfrecord(bytes: &[u8]) -> Result<()> {
    for compression in ["auto", "zlib", "snappy"] {
        let options = FileOptions::new("tfrecord", compression, detect, false, None)?;
        let file = Arc::new(RecordFile::new(source(bytes), String::new(), Arc::new(options)));
        let records = Arc::new(TfRecords::new(vec![file], None, true));
        for salvage in [false, true] {
            let mut cursor = Cursor::new(records.clone(), salvage);
            while let Ok(Some(_)) = cursor.advance() {}
        }
        if let Ok(counts) = records.counts() {
            let _ =
                gather(&*records, Indices::Resolved(&Vec::from_iter((0..counts.sound().min(1000)).rev())));
        }
    }
    Ok(())
}

/// Parses each feature that the record has in every way that it can be asked for.
pub fn example(bytes: &[u8]) -> Result<()> {
    let (record, mut survey) = (Bytes::from(bytes.to_vec()), Survey::default());
    survey.add(&record);
    for (sequence, name) in
        survey.features.into_keys().take(4).chain([(false, "a".into()), (true, "a".into())])
    {
        for kind in [Kind::Bytes, Kind::Float32, Kind::Int64] {
            for len in [None, Some(1)] {
                let default = (kind == Kind::Int64).then(|| Values::Int64(vec![7]));
                let schema = Schema::new(vec![Feature { name: name.clone(), kind, len, default, sequence }]);
                let mut parser = schema.parser(2);
                let pushed = (0..2).take_while(|_| parser.push(&record, 0..record.len()).is_ok()).count();
                let batch = parser.finish();
                let rows =
                    batch.columns[0].offsets.last().map_or(pushed, |ends| ends[ends.len() - 1] as usize);
                assert_eq!((batch.len, batch.columns[0].values.count()), (pushed, rows));
            }
        }
    }
    Ok(())
}

fn read_all(catalog: &Catalog) -> Result<()> {
    for entry in catalog.known() {
        let _ = (entry.bytes(), engine::view(entry, true), read(entry, None));
        let strided =
            |&dim: &u64| Axis::Steps { first: dim / 3, step: 2, count: (dim / 3).min(5), reversed: true };
        let _ = read(entry, Some(&Selection(entry.shape.iter().map(strided).collect())));
    }
    engine::check(catalog, Path::new(""), |_| Ok(())).map(drop)
}

fn read(entry: &Entry, selection: Option<&Selection>) -> Result<()> {
    let plan = engine::plan(&[(entry, selection)], Path::new(""))?.remove(0);
    if plan.elements() > MOST_ELEMENTS {
        return Ok(());
    }
    if entry.dtype == DType::STRING {
        return plan.strings(true).map(|strings| assert_eq!(strings.iter().count() as u64, plan.elements()));
    }
    // Results are not zeroed before use, so a byte that differs here would be one that was never written.
    let [mut first, mut second] =
        [0x55, 0xaa].map(|junk| vec![junk; (plan.elements() * entry.dtype.size()) as usize]);
    let plans = [plan];
    engine::fill(&plans, vec![&mut first], Verify::WhileCopying)?;
    engine::fill(&plans, vec![&mut second], Verify::BeforeCopying)?;
    assert!(first == second);
    Ok(())
}
