//! What the Python layer hands to a writer.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tensorpack_core::formats::{Item, Payload};
use tensorpack_core::io::Visitor;
use tensorpack_core::tensor::{DType, Region};
use tensorpack_core::{Error, ensure};

use crate::arrays::{Array, Memory};
use crate::call::Result;

/// The name, dtype, whole shape, a slice's bounds, and the elements in row-major order.
#[derive(FromPyObject)]
pub struct ItemSpec<'py>(String, String, Vec<u64>, Option<Vec<(u64, u64)>>, Bound<'py, PyAny>);

impl ItemSpec<'_> {
    /// The elements are a contiguous array, a list of `bytes`, or a function that gives a run of them.
    pub fn into_item(self) -> Result<Item<'static>> {
        let Self(name, dtype, shape, bounds, data) = self;
        let (dtype, mut offsets) = (DType::from_name(&dtype)?, Vec::new());
        let sliced = |bounds: Vec<_>| Region(bounds.into_iter().map(|(start, stop)| start..stop).collect());
        let region = bounds.map_or_else(|| Region::whole(&shape), sliced);
        let payload: Box<dyn Payload> = if let Ok(array) = data.cast() {
            Box::new(Memory::of(array)?)
        } else if let Ok(strings) = data.cast() {
            Box::new(join(strings, &mut offsets)?)
        } else {
            Box::new(Produced { produce: data.unbind(), element: dtype.size().max(1) })
        };
        Ok(Item { name, dtype, shape: shape.into(), region, offsets, payload })
    }
}

pub fn into_items(specs: Vec<ItemSpec>) -> Result<Vec<Item<'static>>> {
    specs.into_iter().map(ItemSpec::into_item).collect()
}

fn join(strings: &Bound<PyList>, offsets: &mut Vec<u64>) -> Result<Vec<u8>> {
    let mut joined = Vec::new();
    offsets.push(0);
    for string in strings {
        let string = string.cast::<PyBytes>().map_err(PyErr::from)?.as_bytes();
        joined.try_reserve(string.len()).map_err(Error::from)?;
        joined.extend_from_slice(string);
        offsets.push(joined.len() as u64);
    }
    Ok(joined)
}

/// Elements that Python makes a run at a time, on whichever thread is writing them.
struct Produced {
    produce: Py<PyAny>,
    element: u64,
}

impl Payload for Produced {
    fn with_bytes(&self, range: Range<u64>, visit: Visitor) -> tensorpack_core::Result<()> {
        let (first, stop) = (range.start / self.element, range.end.div_ceil(self.element));
        let run = Python::attach(|py| {
            let run = self.produce.call1(py, (first, stop))?;
            Memory::of(&run.extract::<Array>(py).map_err(PyErr::from)?)
        })?;
        let is_as_asked = run.as_ref().len() as u64 == (stop - first) * self.element;
        ensure!(is_as_asked, InvalidArgument, "the data changed while it was being written");
        let start = first * self.element;
        run.with_bytes(range.start - start..range.end - start, visit)
    }
}
