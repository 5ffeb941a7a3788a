//! The parsers of record files, of their indexes and outlines, and of Examples.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tensorpack_core::Result;
use tensorpack_core::encoding::crc;
use tensorpack_core::io::Source;
use tensorpack_core::records::example::{Encoding, Example, Feature, ItemShape, Schema, Shape, Survey};
use tensorpack_core::records::steps::{Episodes, StepColumn, StepSchema, Steps};
use tensorpack_core::records::tfrecord::{TfRecords, detect};
use tensorpack_core::records::{Cursor, FileOptions, Indices, RecordFile, Records, gather, npy_headers};
use tensorpack_core::tensor::DType;

use crate::sources::{in_store, source, split};

const FORMS: [(&str, Option<Encoding>); 9] = [
    ("string", None),
    ("float32", None),
    ("float16", None),
    ("int64", None),
    ("uint8", None),
    ("float32", Some(Encoding::Raw)),
    ("float32", Some(Encoding::Zlib)),
    ("float32", Some(Encoding::Tensor)),
    ("string", Some(Encoding::Tensor)),
];

fn record_file(source: Arc<Source>, compression: &str) -> Result<Arc<RecordFile>> {
    let options = FileOptions::new("tfrecord", compression, detect, false, None)?;
    Ok(Arc::new(RecordFile::new(source, String::new(), Arc::new(options))))
}

pub fn tfrecord(bytes: &[u8]) -> Result<()> {
    for compression in ["auto", "zlib", "snappy"] {
        let file = record_file(source("records", bytes), compression)?;
        let records = Arc::new(TfRecords::new(vec![file], None, true));
        for salvage in [false, true] {
            let mut cursor = Cursor::new(records.clone(), salvage);
            while let Ok(Some(_)) = cursor.advance() {}
        }
        let _ = gather_backwards(&*records);
    }
    Ok(())
}

/// A file, and then a stored index of it without its checksum.
pub fn tfrecord_index(bytes: &[u8]) -> Result<()> {
    let (file, Some(message)) = split(bytes) else { return Ok(()) };
    let records = TfRecords::new(vec![record_file(in_store("records", file), "auto")?], None, true);
    let index = [message, &crc::mask(crc::of(message)).to_le_bytes()].concat();
    records.adopt_index(&[&index]);
    gather_backwards(&records)
}

/// A file of two episodes, and then a stored outline of it. Without a valid one, the file is outlined.
pub fn outline(bytes: &[u8]) -> Result<()> {
    let (file, stored) = split(bytes);
    let mut columns = Vec::new();
    for (name, dtype, shape) in [
        ("steps/action", "float32", vec![2]),
        ("steps/id", "int64", vec![]),
        ("steps/note", "string", vec![]),
    ] {
        let feature =
            Feature::new(name.to_owned(), DType::from_name(dtype)?, Shape::Fixed(shape), None, false)?;
        columns.push(StepColumn { feature, offsets: vec![-1, 0, 300], has_flags: true, shapes: None });
    }
    let steps = Steps::open(
        vec![record_file(in_store("episodes", file), "auto")?],
        vec![Episodes { records: 0..2, stated_count: 2 }],
        StepSchema::new(columns, "steps/".to_owned())?,
        true,
        stored.map(|stored| stored.to_vec().into()).into_iter().collect(),
        &AtomicU64::new(0),
    )?;
    gather_backwards(&steps)
}

fn gather_backwards(records: &dyn Records) -> Result<()> {
    let indices: Vec<_> = (0..records.counts()?.sound().min(1000)).rev().collect();
    gather(records, Indices::Resolved(&indices)).map(drop)
}

pub fn npy(bytes: &[u8]) -> Result<()> {
    npy_headers(&[record_file(source("rows.npy", bytes), "none")?]).map(drop)
}

/// Parses each feature that the record has in every way that it can be asked for.
pub fn example(bytes: &[u8]) -> Result<()> {
    let mut survey = Survey::default();
    survey.add(bytes);
    let absent = [(false, "a".to_owned()), (true, "a".to_owned())];
    for (sequence, name) in survey.features().into_keys().take(4).chain(absent) {
        let (image, rows) = (ItemShape(vec![Some(2), Some(2), None]), ItemShape(vec![None, Some(2)]));
        for (item, encoding) in [(image, Encoding::Image), (rows, Encoding::Zlib)] {
            let feature =
                Feature::of_items(name.clone(), DType::UINT8, Shape::Rows(vec![]), item, encoding, sequence)?;
            parse_twice(bytes, feature, DType::UINT8)?;
        }
        for (dtype, encoding) in FORMS {
            for shape in [Shape::Any, Shape::Fixed(vec![]), Shape::Rows(vec![2])] {
                let dtype = DType::from_name(dtype)?;
                parse_twice(bytes, Feature::new(name.clone(), dtype, shape, encoding, sequence)?, dtype)?;
            }
        }
    }
    Ok(())
}

fn parse_twice(example: &[u8], mut feature: Feature, dtype: DType) -> Result<()> {
    if dtype.name() == "int64" {
        feature.set_default_numbers(&7i64.to_le_bytes())?;
    }
    let schema = Schema::new(vec![feature]);
    let examples = [Example { bytes: example, owner: None }; 2];
    let (batch, failure) = schema.parse(examples.into_iter().map(Ok), None);
    assert_eq!(batch.len == examples.len(), failure.is_none());
    // Each level has a row for each row that the level before it ends with.
    let mut rows = batch.len;
    for offsets in &batch.columns[0].offsets {
        assert!(offsets.is_sorted() && offsets.len() == rows + 1);
        rows = offsets[rows] as usize;
    }
    Ok(())
}
