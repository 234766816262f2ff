//! DLPack arrays in the memory of a GPU.

use pyo3::intern;
use pyo3::prelude::*;

use super::dlpack::{self, Tensor};
use super::{Access, READ_ONLY, Span};
use crate::element::Dtype;
use crate::error::Refusal;

/// DLPack's types of device.
const CUDA: i32 = 2;
const ROCM: i32 = 10;

/// It is made and dropped with the GIL.
pub(crate) struct OnDevice {
    /// The host must not touch it.
    pub(crate) span: Span,
    pub(crate) dtype: Dtype,
    _export: Tensor,
}

// SAFETY: the memory belongs to Python objects, which any thread that has the GIL may use.
unsafe impl Send for OnDevice {}

impl OnDevice {
    /// The producer makes `stream`, as DLPack numbers it, wait for what it has queued on the array.
    pub(crate) fn of(
        object: &Bound<'_, PyAny>,
        access: Access,
        (is_cuda, number): (bool, usize),
        stream: usize,
    ) -> Result<Self, Refusal> {
        let Some(method) = object.getattr_opt(intern!(object.py(), "__dlpack_device__"))? else {
            return Err(format!("is a {}, not a DLPack array on a GPU", object.get_type().name()?).into());
        };
        let wanted = (if is_cuda { CUDA } else { ROCM }, number);
        let name = |(kind, number): (i32, usize)| match kind {
            CUDA => format!("cuda:{number}"),
            ROCM => format!("rocm:{number}"),
            _ if dlpack::ON_THE_HOST.contains(&kind) => "the CPU".into(),
            _ => format!("device {number} of DLPack's type {kind}"),
        };
        let found: (i32, usize) = method.call0()?.extract()?;
        if found != wanted {
            return Err(
                format!("is on {}, but this Gpu is on {}; move it there", name(found), name(wanted)).into()
            );
        }
        let export = dlpack::by_method(object, Some(stream))?;
        // SAFETY: the export outlives the layout.
        let (layout, _) = unsafe { export.layout(object) }?;
        let len = layout.len()?;
        if access == Access::Write && !layout.is_writable {
            return Err(READ_ONLY.into());
        } else if len > 0 && !layout.is_plain() {
            return Err(
                "is strided or unaligned, and on a GPU no copy is made; pass a contiguous array".into()
            );
        }
        super::storage::refuse_negation(object)?;
        Ok(Self { span: Span::new(layout.start, len), dtype: layout.dtype, _export: export })
    }
}
