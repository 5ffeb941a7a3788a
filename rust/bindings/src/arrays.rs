//! NumPy arrays of any dtype, as plain bytes.
//!
//! Like NumPy's own functions, we work on an array's memory with the GIL released. A reference keeps that
//! memory in place. A program must not change an array while a call on another thread is using it.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, npy_intp};
use numpy::{
    PY_ARRAY_API, PyArray1, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use once_cell::race::OnceBox;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use tensorpack_core::ensure;
use tensorpack_core::io::Bytes;
use tensorpack_core::memory::Allocation;
use tensorpack_core::open::PrivateBytes;
use tensorpack_core::tensor::DType;

use crate::call::{Result, check_signals, detached};
use crate::interpreter;

pub type Array<'py> = Bound<'py, PyUntypedArray>;
pub type Descr<'py> = Bound<'py, PyArrayDescr>;

/// Keeps the memory of an array alive, as its `base`.
#[pyclass(frozen, module = "tensorpack_rs._native")]
struct Owner {
    _kept: Box<dyn Any + Send + Sync>,
    address: usize,
    len: usize,
    is_writable: bool,
}

#[pymethods]
impl Owner {
    /// NumPy asks for a writable buffer before it lets an array's `writeable` flag be set.
    unsafe fn __getbuffer__(this: Bound<Self>, view: *mut ffi::Py_buffer, flags: i32) -> PyResult<()> {
        let &Self { address, len, is_writable, .. } = this.get();
        let start = ptr::with_exposed_provenance_mut(address);
        let read_only = i32::from(!is_writable);
        // SAFETY: Python passes a valid `view`, which then holds a reference to us and so to the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, read_only, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Runs the lazy initialization of NumPy's API and of `Owner` at import. It takes a lock, which must not be
/// held during a `fork`.
pub fn initialize(py: Python) -> PyResult<()> {
    py.import("numpy")?;
    PyArray1::<u8>::from_vec(py, Vec::new());
    py.get_type::<Owner>();
    Ok(())
}

/// The NumPy dtype that a tensor of `dtype` reads as.
pub fn descr(py: Python<'_>, dtype: DType) -> Result<Descr<'_>> {
    static KNOWN: [OnceBox<Py<PyArrayDescr>>; DType::COUNT] = [const { OnceBox::new() }; DType::COUNT];
    let look_up = || -> PyResult<_> {
        let found = interpreter::call(
            &py.import("tensorpack_rs._common.dtypes")?.getattr("numpy_dtype")?,
            &PyTuple::new(py, [dtype.name()])?,
        )?;
        Ok(Box::new(found.cast_into::<PyArrayDescr>()?.unbind()))
    };
    let slot = &KNOWN[dtype.number() as usize];
    Ok(slot.get_or_try_init(look_up)?.bind(py).clone())
}

/// The memory of a C-contiguous array of plain values.
pub struct Memory {
    array: Py<PyUntypedArray>,
    start: *mut u8,
    len: usize,
}

// SAFETY: the pointer is to memory that `array` keeps alive, and is tied to no thread.
unsafe impl Send for Memory {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn of(array: &Array) -> Result<Self> {
        let descr = array.dtype();
        let is_plain = array.is_c_contiguous() && !descr.has_object();
        ensure!(is_plain, InvalidArgument, "the array is not C-contiguous, or holds objects");
        // SAFETY: the pointer is to a live array object, and this thread is attached.
        let start = unsafe { (*array.as_array_ptr()).fields.data.cast() };
        Ok(Self { array: array.clone().unbind(), start, len: array.len() * descr.itemsize() })
    }

    fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// # Safety
    /// The array must be writable, and no other slice of its memory may exist meanwhile.
    unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `as_ref`, and the caller guarantees the rest.
        if self.len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.start, self.len) } }
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: a contiguous array has `len` bytes at `start`, for as long as we refer to it.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.start, self.len) } }
    }
}

/// A new array, which nothing else refers to until `into_array`.
pub struct NewArray(Memory);

impl NewArray {
    /// From this size on the allocator may have pages that are zero already.
    const CALLOC_BYTES: u64 = 64 << 10;

    pub fn zeroed(descr: Descr, shape: &[u64]) -> Result<Self> {
        let py = descr.py();
        let bytes = shape.iter().fold(descr.itemsize() as u64, |bytes, &dim| bytes.saturating_mul(dim));
        if bytes >= Self::CALLOC_BYTES {
            let arguments = (PyTuple::new(py, shape)?, descr).into_pyobject(py)?;
            let zeros = interpreter::call(&py.import("numpy")?.getattr("zeros")?, &arguments)?;
            return Memory::of(zeros.cast().map_err(PyErr::from)?).map(Self);
        }
        // SAFETY: without `data`, NumPy allocates the memory itself.
        let memory = Memory::of(&unsafe { new_array(descr, shape, ptr::null_mut(), 0) }?)?;
        // SAFETY: the array has `len` writable bytes at `start`, and no slice of them exists yet.
        unsafe { ptr::write_bytes(memory.start, 0, memory.len) };
        Ok(Self(memory))
    }

    /// `allocation` has the array's size. The caller must write all of it.
    pub fn in_arena(allocation: Allocation, descr: Descr, shape: &[u64]) -> Result<Self> {
        let (start, len) = allocation.span();
        // SAFETY: an allocation's bytes are writable and its own, and stay put while it lives.
        Memory::of(&unsafe {
            array_over(Box::new(allocation), start, len, descr, shape, NPY_ARRAY_WRITEABLE)
        }?)
        .map(Self)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the array is writable, and only this value refers to it.
        unsafe { self.0.bytes_mut() }
    }

    pub fn into_array(self, py: Python<'_>) -> Array<'_> {
        self.0.array.into_bound(py)
    }
}

/// Calls `fill` to write a caller's arrays, with the GIL released. `fill` gets their positions and their
/// bytes. It gets them all at once, or one at a time if some share memory, as tied weights do. With
/// `zeroes_on_failure`, a failure sets them all to zero.
pub fn fill_existing(
    py: Python,
    arrays: &[Array],
    zeroes_on_failure: bool,
    fill: impl Fn(Range<usize>, Vec<&mut [u8]>) -> tensorpack_core::Result<()> + Send,
) -> Result<()> {
    let mut memories = Vec::new();
    for array in arrays {
        // SAFETY: the pointer is to a live array object, and this thread is attached.
        let flags = unsafe { (*array.as_array_ptr()).fields.flags };
        ensure!(flags & NPY_ARRAY_WRITEABLE != 0, InvalidArgument, "the array to fill is read-only");
        memories.push(Memory::of(array)?);
    }
    let mut spans: Vec<_> = memories.iter().map(Memory::addresses).filter(|span| !span.is_empty()).collect();
    spans.sort_unstable_by_key(|span| span.start);
    let are_disjoint = spans.is_sorted_by(|a, b| a.end <= b.start);
    let group_len = if are_disjoint { memories.len().max(1) } else { 1 };
    let memories = &mut memories;
    detached(py, move || {
        let mut filled = Ok(());
        for (number, group) in memories.chunks_mut(group_len).enumerate() {
            let positions = number * group_len..number * group_len + group.len();
            // SAFETY: the arrays are writable, those of one group share no byte, and `fill` cannot keep them.
            let buffers = group.iter_mut().map(|one| unsafe { one.bytes_mut() }).collect();
            filled = filled.and_then(|()| fill(positions, buffers));
        }
        if zeroes_on_failure && filled.is_err() {
            for memory in memories {
                // SAFETY: the array is writable, and this is the only slice at this moment.
                unsafe { memory.bytes_mut() }.fill(0);
            }
        }
        filled
    })
}

/// A read-only array over `bytes`.
pub fn view<'py>(bytes: Bytes, descr: Descr<'py>, shape: &[u64]) -> Result<Array<'py>> {
    let start = bytes.as_ptr().cast_mut();
    let len = bytes.len();
    // SAFETY: `Bytes` points into a mapping or a heap buffer, which moving it does not move.
    unsafe { array_over(Box::new(bytes), start, len, descr, shape, 0) }
}

/// A writable array over `bytes`.
pub fn private_view<'py>(bytes: PrivateBytes, descr: Descr<'py>, shape: &[u64]) -> Result<Array<'py>> {
    let (start, len) = bytes.span();
    // SAFETY: the bytes are writable and this value's alone, and they stay in place while it lives.
    unsafe { array_over(Box::new(bytes), start, len, descr, shape, NPY_ARRAY_WRITEABLE) }
}

/// A writable array that takes over `values`.
pub fn adopt<'py, T: bytemuck::Pod>(
    values: impl AsMut<[T]> + Send + Sync + 'static,
    descr: Descr<'py>,
    shape: &[u64],
) -> Result<Array<'py>> {
    // Boxed first, so that nothing moves once the pointer is taken.
    let mut values = Box::new(values);
    let bytes: &mut [u8] = bytemuck::cast_slice_mut((*values).as_mut());
    let start = bytes.as_mut_ptr();
    let len = bytes.len();
    if !start.addr().is_multiple_of(descr.alignment()) {
        let mut aligned = NewArray::zeroed(descr.clone(), shape)?;
        ensure!(aligned.0.len == len, InvalidArgument, "{len} bytes do not make an array of shape {shape:?}");
        aligned.bytes().copy_from_slice(bytes);
        return Ok(aligned.into_array(descr.py()));
    }
    // SAFETY: the bytes stay in place while `values` lives, nothing else refers to them, and any bytes
    // that are written there are valid for a `Pod`.
    unsafe { array_over(values, start, len, descr, shape, NPY_ARRAY_WRITEABLE) }
}

/// An object array of `bytes`.
pub fn strings<'py, 'a>(
    py: Python<'py>,
    values: impl ExactSizeIterator<Item = &'a [u8]>,
    shape: &[u64],
) -> Result<Array<'py>> {
    objects(py, values.map(|value| Ok(new_bytes(py, value)?.into_any())), shape)
}

/// An object array.
pub fn objects<'py>(
    py: Python<'py>,
    values: impl ExactSizeIterator<Item = Result<Bound<'py, PyAny>>>,
    shape: &[u64],
) -> Result<Array<'py>> {
    // SAFETY: without `data`, NumPy allocates the memory itself.
    let array = unsafe { new_array(PyArrayDescr::object(py), shape, ptr::null_mut(), 0) }?;
    let len = values.len();
    ensure!(len == array.len(), InvalidArgument, "{len} values do not make an array of shape {shape:?}");
    // SAFETY: the pointer is to a live array object, and this thread is attached.
    let slots: *mut *mut ffi::PyObject = unsafe { (*array.as_array_ptr()).fields.data.cast() };
    for (position, value) in (0..len).zip(values) {
        check_signals(py, position)?;
        let object = value?.into_ptr();
        // SAFETY: the array has `len` slots, and nothing else refers to it. A slot is null until it takes over a
        // reference here. NumPy skips null slots, so the array may be dropped before it is full.
        unsafe { slots.add(position).write(object) };
    }
    Ok(array)
}

/// Like `PyBytes::new`, but returns an error instead of panicking when memory runs out.
pub fn new_bytes<'py>(py: Python<'py>, value: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: the call copies `len` readable bytes, and returns a new `bytes` object or null.
    unsafe {
        let object = ffi::PyBytes_FromStringAndSize(value.as_ptr().cast(), value.len() as isize);
        Ok(Bound::from_owned_ptr_or_err(py, object)?.cast_into_unchecked())
    }
}

/// Makes an array over memory that `owner` keeps alive.
///
/// # Safety
///
/// `owner` must keep `len` bytes at `start` alive, and writable if `flags` say so.
unsafe fn array_over<'py>(
    owner: Box<dyn Any + Send + Sync>,
    start: *mut u8,
    len: usize,
    descr: Descr<'py>,
    shape: &[u64],
    flags: i32,
) -> Result<Array<'py>> {
    let py = descr.py();
    let element = descr.itemsize() as u64;
    let needed = shape.iter().try_fold(element, |bytes, &dim| bytes.checked_mul(dim));
    let fits = needed == Some(len as u64) && !descr.has_object();
    ensure!(fits, InvalidArgument, "{len} bytes do not make an array of shape {shape:?}");
    let owner = Bound::new(
        py,
        Owner { _kept: owner, address: start.expose_provenance(), len, is_writable: flags != 0 },
    )?;
    // SAFETY: the array spans exactly the owner's bytes, as just checked, and it holds the owner
    // from here on. `PyArray_SetBaseObject` takes over the reference even when it fails.
    unsafe {
        let array = new_array(descr, shape, start, flags)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py).into()),
        }
    }
}

/// # Safety
/// `data` is null, or holds the whole array for as long as that lives.
unsafe fn new_array<'py>(
    descr: Descr<'py>,
    shape: &[u64],
    data: *mut u8,
    flags: i32,
) -> PyResult<Array<'py>> {
    let py = descr.py();
    // SAFETY: `npy_intp` has the layout of `u64`, NumPy only reads the dimensions, and it refuses
    // too many, negative or overflowing ones. The call takes over the reference to the dtype, and
    // returns a new array or null.
    unsafe {
        let class = npyffi::get_type_object(py, NpyTypes::PyArray_Type);
        let rank = shape.len() as i32;
        let dims = shape.as_ptr().cast::<npy_intp>().cast_mut();
        let descr = descr.into_dtype_ptr();
        let strides = ptr::null_mut();
        let parent = ptr::null_mut();
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            class,
            descr,
            rank,
            dims,
            strides,
            data.cast(),
            flags,
            parent,
        );
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}
