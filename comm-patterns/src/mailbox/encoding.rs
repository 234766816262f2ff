//! How items become the bytes of a batch, and items again.

use bytemuck::Pod;
use comm_core::Result;

/// How a [`Mailbox`](super::Mailbox) carries items of type `T`. The trait is sealed.
pub trait Encoding<T>: Codec<T> {}

/// The methods of [`Encoding`], which other crates cannot name.
pub trait Codec<T> {
    /// The bytes that each item takes at least.
    const SHORTEST: usize;

    /// Appends an item, or leaves the batch as it was.
    fn push(batch: &mut Vec<u8>, item: T) -> Result<()>;

    /// Gives `handle` each item of a batch from the rank `from`.
    fn each(batch: &[u8], from: usize, handle: impl FnMut(T) -> Result<()>) -> Result<()>;
}

/// Items travel as the bytes that they are.
#[derive(Debug)]
pub enum Plain {}

impl<T: Pod> Encoding<T> for Plain {}

impl<T: Pod> Codec<T> for Plain {
    const SHORTEST: usize = size_of::<T>();

    #[inline]
    fn push(batch: &mut Vec<u8>, item: T) -> Result<()> {
        batch.extend_from_slice(bytemuck::bytes_of(&item));
        Ok(())
    }

    #[inline]
    fn each(batch: &[u8], _: usize, handle: impl FnMut(T) -> Result<()>) -> Result<()> {
        batch.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).try_for_each(handle)
    }
}

/// Items travel serialized.
#[cfg(feature = "serde")]
#[derive(Debug)]
pub enum Serialized {}

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Encoding<T> for Serialized {}

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Codec<T> for Serialized {
    const SHORTEST: usize = 1;

    fn push(batch: &mut Vec<u8>, item: T) -> Result<()> {
        crate::values::format::encode(super::SEND, &item, batch)
    }

    fn each(mut batch: &[u8], from: usize, mut handle: impl FnMut(T) -> Result<()>) -> Result<()> {
        while !batch.is_empty() {
            handle(crate::values::format::decode_next(&mut batch, from)?)?;
        }
        Ok(())
    }
}
