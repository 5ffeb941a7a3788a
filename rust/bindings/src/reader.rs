//! An open tensor file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorpack_core::catalog;
use tensorpack_core::engine::{self, Plan, Verify};
use tensorpack_core::formats::Format;
use tensorpack_core::memory::Arena;
use tensorpack_core::open::{self, ReadOptions};
use tensorpack_core::save;
use tensorpack_core::tensor::{Axis, DType, Region, Selection};
use tensorpack_core::{ensure, err};

use crate::arrays::{self, Array, Memory, Target};
use crate::call::{Result, detached, to_object};
use crate::{PickledStamp, pickle_stamp, unpickle_stamp};

#[pyclass(frozen, module = "tensorpack_rs._native")]
pub struct Reader(open::Reader);

/// Format, path, files, preferred shard, verify and mmap.
type State = (String, OsString, Vec<(OsString, PickledStamp)>, Option<usize>, bool, bool);

#[derive(FromPyObject)]
enum Paths {
    One(PathBuf),
    Listed(Vec<PathBuf>),
}

#[derive(FromPyObject)]
enum AxisSpec<'py> {
    /// First, step, count and whether reversed.
    Steps((u64, u64, u64, bool)),
    /// An array of int64.
    Listed(Array<'py>),
}

fn selection(axes: Vec<AxisSpec>) -> Result<Selection> {
    let axis = |spec| match spec {
        AxisSpec::Steps((first, step, count, reversed)) => Ok(Axis::Steps { first, step, count, reversed }),
        AxisSpec::Listed(rows) => {
            let rows = Memory::of(&rows)?;
            Ok(Axis::listed(rows.as_ref().as_chunks().0.iter().map(|row| u64::from_le_bytes(*row))))
        }
    };
    axes.into_iter().map(axis).collect::<Result<_>>().map(Selection)
}

#[pymethods]
impl Reader {
    #[new]
    fn new(
        py: Python,
        path: Paths,
        format: Option<&str>,
        verify: bool,
        mmap: bool,
        preferred_shard: Option<usize>,
    ) -> Result<Self> {
        detached(py, || {
            let format = format.map(Format::from_name).transpose()?;
            let mut target = match path {
                Paths::One(path) => open::Target::locate(&path, format)?,
                Paths::Listed(files) if format.is_none_or(|format| format == Format::V1) => {
                    open::Target::listed(&files)?
                }
                Paths::Listed(_) => return Err(err!(InvalidArgument, "a list of files is a V1 checkpoint")),
            };
            target.preferred = preferred_shard.or(target.preferred);
            open::Reader::open(&target, ReadOptions { verify, mmap }).map(Self)
        })
    }

    fn state(&self) -> State {
        let open::Reader { format, files, options, preferred_shard, .. } = &self.0;
        let files = files.iter().map(|file| (file.path().into(), pickle_stamp(file.stamp()))).collect();
        (format.name().into(), self.path(), files, *preferred_shard, options.verify, options.mmap)
    }

    #[staticmethod]
    fn from_state(py: Python, state: State) -> Result<Self> {
        let (format, path, files, preferred, verify, mmap) = state;
        let stamps: Vec<_> =
            files.into_iter().map(|(path, stamp)| (path.into(), unpickle_stamp(stamp))).collect();
        let target = open::Target {
            format: Format::from_name(&format)?,
            path: path.into(),
            shards: Vec::new(),
            preferred,
        };
        detached(py, || open::Reader::reopen(&target, &stamps, ReadOptions { verify, mmap }).map(Self))
    }

    #[getter]
    fn format(&self) -> &'static str {
        self.0.format.name()
    }

    #[getter]
    fn path(&self) -> OsString {
        self.0.path.clone().into()
    }

    #[getter]
    fn files(&self) -> Vec<OsString> {
        self.0.files.iter().filter(|file| file.stamp().is_some()).map(|file| file.path().into()).collect()
    }

    /// All the names or, unless `complete`, those that are known in spite of damage.
    #[pyo3(signature = (*, complete = true))]
    fn names(&self, py: Python, complete: bool) -> Result<Vec<&str>> {
        let list = || {
            self.0.catalog().and_then(|catalog| if complete { catalog.all() } else { Ok(catalog.known()) })
        };
        Ok(detached(py, list)?.iter().map(|entry| entry.name.as_str()).collect())
    }

    fn count(&self, py: Python) -> Result<usize> {
        detached(py, || Ok(self.0.catalog()?.all()?.len()))
    }

    fn contains(&self, py: Python, name: &str) -> Result<bool> {
        detached(py, || Ok(self.0.find(name)?.is_some()))
    }

    /// The dtype and shape, from the preferred shard alone if it has them.
    fn describe(&self, py: Python, name: &str) -> Result<(&'static str, Vec<u64>)> {
        detached(py, || self.0.describe(name).map(|entry| (entry.dtype.name(), entry.shape.to_vec())))
    }

    fn nbytes(&self, py: Python, name: &str) -> Result<u64> {
        detached(py, || Ok(self.0.entry(name)?.bytes()))
    }

    /// The bounds of each stored slice.
    fn slices(&self, py: Python, name: &str) -> Result<Vec<Vec<(u64, u64)>>> {
        let bounds = |region: &Region| region.0.iter().map(|range| (range.start, range.end)).collect();
        let entry = detached(py, || self.0.entry(name))?;
        Ok(entry.pieces.iter().map(|piece| bounds(&piece.region)).collect())
    }

    fn is_view(&self, py: Python, name: &str) -> Result<bool> {
        detached(py, || Ok(self.0.entry(name)?.viewable().is_some()))
    }

    fn view<'py>(&self, py: Python<'py>, name: &str) -> Result<Option<Array<'py>>> {
        let entry = detached(py, || self.0.describe(name))?;
        let bytes = detached(py, || entry.view(self.0.options.verify))?;
        bytes.map(|bytes| arrays::view(bytes, arrays::descr(py, entry.dtype)?, &entry.shape)).transpose()
    }

    /// A new array with one dimension for each of the tensor's, or of `shape` if that is given.
    #[pyo3(signature = (name, axes = None, shape = None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        axes: Option<Vec<AxisSpec>>,
        shape: Option<Vec<u64>>,
    ) -> Result<Array<'py>> {
        let selection = axes.map(selection).transpose()?;
        let mut plan = detached(py, || self.0.plan(name, selection.as_ref()))?;
        plan.shape = shape.map_or(plan.shape, Into::into);
        Ok(self.carry_out(py, vec![plan])?.pop().ok_or_else(|| err!(InvalidArgument, "nothing was read"))?)
    }

    /// Fills arrays of numbers. Damage leaves them as they were. The faster `one_pass` copies bytes
    /// before their verdict, so it zeroes them all if it fails or is interrupted.
    fn read_into(
        &self,
        py: Python,
        requests: Vec<(String, Vec<AxisSpec>, Array)>,
        one_pass: bool,
    ) -> Result<()> {
        let (mut wanted, mut targets) = (Vec::new(), Vec::new());
        for (name, axes, array) in requests {
            wanted.push((name, selection(axes)?));
            targets.push(Target::existing(&array)?);
        }
        let verify = self.0.verify_mode(if one_pass { Verify::WhileCopying } else { Verify::BeforeCopying });
        detached(py, || {
            let plan = |(name, selection): &(String, _)| self.0.plan(name, Some(selection));
            let plans = wanted.iter().map(plan).collect::<tensorpack_core::Result<Vec<_>>>()?;
            let filled = match Target::all_bytes(&mut targets) {
                Some(buffers) => engine::refill(&plans, buffers, verify),
                // Tied weights share their memory, and so take turns.
                None => (plans.into_iter().zip(&mut targets))
                    .try_for_each(|(plan, target)| engine::refill(&[plan], vec![target.bytes()], verify)),
            };
            if one_pass && filled.is_err() {
                targets.iter_mut().for_each(|target| target.bytes().fill(0));
            }
            filled
        })
    }

    /// Elements `start..stop` of a tensor of numbers, in row-major order.
    fn read_flat<'py>(&self, py: Python<'py>, name: &str, start: u64, stop: u64) -> Result<Array<'py>> {
        let (dtype, plans) = detached(py, || {
            let entry = self.0.describe(name)?;
            ensure!(start <= stop && stop <= entry.elements(), OutOfRange, "no elements {start}..{stop}");
            let regions = Region::covering(&entry.shape, start..stop);
            let plans = regions.iter().map(|region| self.0.plan(name, Some(&region.into())));
            Ok((entry.dtype, plans.collect::<tensorpack_core::Result<Vec<_>>>()?))
        })?;
        let mut target = Target::new(arrays::descr(py, dtype)?, &[stop - start])?;
        let mut rest = target.bytes();
        let share =
            |plan: &Plan| rest.split_off_mut(..(plan.elements() * dtype.size()) as usize).unwrap_or_default();
        let buffers = plans.iter().map(share).collect();
        detached(py, || engine::fill(&plans, buffers, self.0.verify_mode(Verify::BeforeCopying)))?;
        Ok(target.into_array(py))
    }

    fn load<'py>(&self, py: Python<'py>, names: Option<Vec<String>>) -> Result<Bound<'py, PyDict>> {
        let plans = detached(py, || match &names {
            Some(names) => names.iter().map(|name| self.0.plan(name, None)).collect(),
            None => self.0.plan_all(),
        })?;
        let (loaded, entries) = (PyDict::new(py), plans.iter().map(|plan| plan.entry).collect::<Vec<_>>());
        for (entry, array) in entries.into_iter().zip(self.carry_out(py, plans)?) {
            loaded.set_item(&entry.name, array)?;
        }
        Ok(loaded)
    }

    /// Fails unless all of a tensor is there.
    fn locate(&self, py: Python, name: &str) -> Result<()> {
        detached(py, || self.0.plan(name, None).map(drop))
    }

    /// Fails unless all of a tensor is there and, for numbers, matches its checksums.
    fn verify(&self, py: Python, name: &str) -> Result<()> {
        detached(py, || self.0.plan(name, None)?.verify())
    }

    /// The bytes of each piece as they are in the file, for a tensor whose values are beyond us.
    fn stored(&self, py: Python, name: &str) -> Result<Vec<Vec<u8>>> {
        detached(py, || {
            let entry = self.0.entry(name)?;
            let bytes =
                |stored: &catalog::Stored| stored.blame(name, stored.bytes(true).map(|bytes| bytes.to_vec()));
            entry.pieces.iter().map(|piece| bytes(piece.stored(entry)?)).collect()
        })
    }

    /// Each problem, with the tensor that it makes unreadable.
    fn check(&self, py: Python) -> Result<Vec<(Option<String>, Py<PyAny>)>> {
        let problems = detached(py, || engine::check(self.0.catalog()?, &self.0.path))?;
        Ok(problems.into_iter().map(|problem| (problem.tensor, to_object(py, problem.error))).collect())
    }

    fn element_names(&self, py: Python) -> Result<Vec<&String>> {
        Ok(detached(py, || self.0.catalog())?.elements.keys().collect())
    }

    fn element<'py>(&self, py: Python<'py>, name: &str) -> Result<Array<'py>> {
        let bytes = detached(py, || self.0.element(name))?;
        let shape = [bytes.len() as u64];
        arrays::view(bytes, arrays::descr(py, DType::UINT8)?, &shape)
    }

    fn metadata(&self, py: Python) -> Result<Option<&BTreeMap<String, String>>> {
        Ok(detached(py, || self.0.catalog())?.metadata.as_ref())
    }

    fn has_graph(&self, py: Python) -> Result<bool> {
        Ok(detached(py, || self.0.catalog())?.graph.is_some())
    }

    fn has_checksums(&self, py: Python) -> Result<bool> {
        let elements = &detached(py, || self.0.catalog())?.elements;
        Ok(self.0.format.is_checkpoint()
            || self.0.format == Format::Package && elements.values().all(|at| at.checksum.is_some()))
    }

    fn pack_graph(&self, py: Python, target: PathBuf, min_bytes: u64) -> Result<()> {
        detached(py, || save::pack_graph(&self.0, &target, min_bytes))
    }
}

impl Reader {
    /// The result of each plan. All the numbers are read in one go, on all cores.
    fn carry_out<'py>(&self, py: Python<'py>, plans: Vec<Plan>) -> Result<Vec<Array<'py>>> {
        let count = plans.len();
        let (mut results, mut numbers, mut targets) =
            (Vec::with_capacity(count), Vec::with_capacity(count), Vec::with_capacity(count));
        let size = |plan: &Plan| (plan.elements() * plan.entry.dtype.size()) as usize;
        let mut arena = Arena::for_sizes(plans.iter().map(size));
        for plan in plans {
            if plan.entry.dtype == DType::STRING {
                let strings = detached(py, || plan.strings(self.0.options.verify))?;
                results.push(Some(arrays::strings(py, strings.iter(), &plan.shape)?));
            } else {
                let descr = arrays::descr(py, plan.entry.dtype)?;
                targets.push(match arena.as_mut().and_then(|arena| arena.take(size(&plan))) {
                    Some(plot) => Target::in_plot(plot, descr, &plan.shape)?,
                    None => Target::new(descr, &plan.shape)?,
                });
                numbers.push(plan);
                results.push(None);
            }
        }
        // New arrays share no memory.
        let buffers = targets.iter_mut().map(Target::bytes).collect();
        detached(py, || engine::fill(&numbers, buffers, self.0.verify_mode(Verify::WhileCopying)))?;
        let mut filled = targets.into_iter().map(|target| target.into_array(py));
        Ok(results.into_iter().filter_map(|strings| strings.or_else(|| filled.next())).collect())
    }
}
