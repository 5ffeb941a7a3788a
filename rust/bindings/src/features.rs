//! The features to read of Examples.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tensorpack_core::records::example::{self, Encoding, Kind, Shape, Survey};
use tensorpack_core::tensor::DType;

use crate::arrays::{self, Memory};
use crate::call::Result;
use crate::columns::Form;

/// The name, whether it is a feature list, its kinds, the records that have it, and its fewest and most values.
pub type Surveyed = (String, bool, Vec<&'static str>, u64, Option<(usize, usize)>);

/// The attributes of a `tensorpack_rs.Feature`.
#[derive(FromPyObject)]
pub struct Feature<'py> {
    dtype: String,
    shape: Option<Vec<i64>>,
    encoding: Option<String>,
    sequence: bool,
    /// A list of `bytes`, or a contiguous array of `dtype`.
    #[pyo3(attribute("_default"))]
    default: Option<Bound<'py, PyAny>>,
}

impl Feature<'_> {
    fn shape(&self) -> Shape {
        let unsigned = |dims: &[i64]| dims.iter().map(|&dim| dim as u64).collect();
        match self.shape.as_deref() {
            None => Shape::Any,
            Some([-1, row @ ..]) => Shape::Rows(unsigned(row)),
            Some(dims) => Shape::Fixed(unsigned(dims)),
        }
    }

    fn to_core(&self, py: Python, name: String) -> Result<(example::Feature, Form)> {
        let dtype = if self.dtype == "bytes" { DType::STRING } else { DType::from_name(&self.dtype)? };
        let encoding = self.encoding.as_deref().map(Encoding::from_name).transpose()?;
        let mut feature = example::Feature::new(name.clone(), dtype, self.shape(), encoding, self.sequence)?;
        if let Some(default) = &self.default {
            if dtype == DType::STRING {
                feature.set_default_strings(&default.extract::<Vec<PyBackedBytes>>()?)?;
            } else {
                feature.set_default_numbers(Memory::of(default.cast().map_err(PyErr::from)?)?.as_ref())?;
            }
        }
        let form = Form {
            name,
            element: arrays::descr(py, dtype)?.unbind(),
            row_shape: self.shape().row().to_vec(),
            levels: feature.levels(),
        };
        Ok((feature, form))
    }
}

/// What the core parses by, and the forms of the columns that it then gives.
pub fn schema(py: Python, named: Vec<(String, Feature)>) -> Result<(example::Schema, Vec<Form>)> {
    let mut features = Vec::new();
    let mut forms = Vec::new();
    for (name, feature) in named {
        let (feature, form) = feature.to_core(py, name)?;
        features.push(feature);
        forms.push(form);
    }
    Ok((example::Schema::new(features), forms))
}

pub fn surveyed(survey: Survey) -> Vec<Surveyed> {
    let mut features = Vec::new();
    for ((sequence, name), seen) in survey.features {
        let kinds = seen.kinds.into_iter().map(Kind::name).collect();
        features.push((name, sequence, kinds, seen.records, seen.lengths));
    }
    features
}
