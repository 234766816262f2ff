//! A safetensors file as one unread window per tensor.
//!
//! The format is the length of the header in 8 bytes, the header in JSON, and then the tensors' data.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;
use unicomm::bytes::Bytes;

/// The format's own limit, which keeps a corrupt length from loading the whole file.
const LONGEST_HEADER: usize = 100_000_000;

pub(crate) struct Checkpoint {
    /// In the order of the file.
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) data_offset: usize,
    pub(crate) data_len: usize,
}

pub(crate) struct Tensor {
    pub(crate) name: String,
    pub(crate) data: Bytes,
    /// The unit by which ranks share the tensor: one index of its first dimension that is not 1.
    pub(crate) row_len: usize,
}

impl Checkpoint {
    /// Reads the header and nothing else.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::parse(Bytes::open(path)?).with_context(|| format!("{path:?} is not a valid safetensors file"))
    }

    fn parse(file: Bytes) -> Result<Self> {
        let file_len = file.len();
        ensure!(file_len >= 8, "it has {file_len} bytes, and the length of the header alone takes 8");
        let (prefix, rest) = file.split_at(8)?;
        let header_len = u64::from_le_bytes(prefix.read()?.try_into()?) as usize;
        ensure!(
            header_len <= LONGEST_HEADER,
            "it begins with \"{}\", which is no length of a header; is it another format, or a Git LFS pointer?",
            prefix.read()?.escape_ascii()
        );
        ensure!(header_len <= rest.len(), "it ends at {file_len} bytes, inside a header of {header_len}");

        let (header, data) = rest.split_at(header_len)?;
        // This also checks that the tensors lie end to end, each as long as its shape and type say.
        let header: Metadata = serde_json::from_slice(header.read()?).context("its header is damaged")?;
        let (described, data_len) = (header.data_len(), data.len());
        ensure!(
            described == data_len,
            "its header describes {described} bytes of data, and it has {data_len}"
        );

        let mut entries = Vec::from_iter(header.tensors());
        entries.sort_by_key(|(name, info)| (info.data_offsets, name.clone()));
        let mut tensors = Vec::new();
        for (name, info) in entries {
            let data = data.slice(info.data_offsets.0..info.data_offsets.1)?;
            // A scalar is one row. So is a tensor of 4-bit or 6-bit numbers whose rows end inside a byte.
            let rows = info.shape.iter().copied().find(|&rows| rows != 1);
            let rows = rows.filter(|&rows| rows > 0 && data.len().is_multiple_of(rows));
            tensors.push(Tensor { name, row_len: data.len() / rows.unwrap_or(1), data });
        }
        Ok(Self { tensors, data_offset: 8 + header_len, data_len })
    }
}
