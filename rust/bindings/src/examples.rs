//! Examples as `bytes` objects, which come from no file.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tensorpack_core::records::example;

use crate::call::{Result, detached};
use crate::columns;
use crate::features::{self, Feature, Surveyed};

#[pyfunction]
pub fn parse_examples<'py>(
    py: Python<'py>,
    blobs: Vec<Bound<'py, PyBytes>>,
    features: Vec<(String, Feature)>,
) -> Result<Bound<'py, PyList>> {
    let (schema, forms) = features::schema(py, features)?;
    let examples: Vec<_> = blobs.iter().map(|blob| blob.as_bytes()).collect();
    let batch = detached(py, || example::parse_all(&schema, &examples))?;
    columns::to_python(py, batch, Some(&forms))
}

#[pyfunction]
pub fn survey_examples(py: Python, blobs: Vec<Bound<PyBytes>>) -> Result<Vec<Surveyed>> {
    let examples: Vec<_> = blobs.iter().map(|blob| blob.as_bytes()).collect();
    Ok(features::surveyed(detached(py, || example::survey_all(&examples))?))
}
