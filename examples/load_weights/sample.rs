//! A small model to load when none is given.

use anyhow::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::{NamedTempFile, TempPath};

/// The shapes that make sharding awkward: rows that do not divide evenly, a leading 1, a
/// scalar, and a tensor with nothing in it.
const TENSORS: [(&str, Dtype, &[usize]); 6] = [
    ("embedding.weight", Dtype::F32, &[1001, 64]),
    ("attention.weight", Dtype::BF16, &[64, 192]),
    ("attention.bias", Dtype::F32, &[192]),
    ("attention.mask", Dtype::U8, &[1, 31, 31]),
    ("temperature", Dtype::F64, &[]),
    ("unused", Dtype::F16, &[0, 64]),
];

/// Writes the model to a temporary file, which is deleted when the path is dropped.
pub(crate) fn write() -> Result<TempPath> {
    let noise: Vec<u8> =
        (0..1 << 18).map(|index: u32| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
    let mut tensors = Vec::new();
    for (index, (name, dtype, shape)) in TENSORS.into_iter().enumerate() {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        tensors.push((name, TensorView::new(dtype, shape.to_vec(), &noise[index..][..len])?));
    }
    let path =
        NamedTempFile::with_suffix(".safetensors").context("could not make a sample")?.into_temp_path();
    safetensors::serialize_to_file(tensors, None, &path)
        .with_context(|| format!("could not write {path:?}"))?;
    Ok(path)
}
