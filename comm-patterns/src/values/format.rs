//! The bytes of a serialized value.
//!
//! A value is MessagePack with the names of its fields, as serde's untagged enums and flattened or skipped fields need.
//! MessagePack cannot tell `Some(None)` or `Some(())` from `None`, so a value that holds one of those is postcard instead.

use std::any::type_name;

use comm_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer, ser};

use crate::agreement::bad_data;

/// The first bytes of a value. No UTF-8 or MessagePack begins like this.
const MESSAGE_PACK: &[u8] = b"\xc1M";
const POSTCARD: &[u8] = b"\xc1P";

const CONFLICT: &str = "it holds Some(None) or Some(()), which cannot travel in one value with untagged or internally \
                        tagged enums, or with flattened or skipped fields; use an enum in place of that option";

/// Appends `value` to `bytes`, or leaves them as they were.
pub(crate) fn encode<T: Serialize + ?Sized>(
    operation: &'static str,
    value: &T,
    bytes: &mut Vec<u8>,
) -> Result<()> {
    let (mut survey, len) = (Survey::default(), bytes.len());
    let encoded = value.serialize(&mut survey).and_then(|()| match survey {
        Survey { has_empty_some: false, .. } => {
            bytes.extend_from_slice(MESSAGE_PACK);
            // What serde has buffered always claims to be readable by humans, so the rest must too.
            value.serialize(
                &mut rmp_serde::Serializer::new(&mut *bytes).with_struct_map().with_human_readable(),
            )
        }
        Survey { skips_fields: false, .. } => {
            bytes.extend_from_slice(POSTCARD);
            postcard::to_io(value, &mut *bytes).map(drop).map_err(|_| ser::Error::custom(CONFLICT))
        }
        _ => Err(ser::Error::custom(CONFLICT)),
    });
    encoded.map_err(|cause| {
        bytes.truncate(len);
        Error::invalid(operation, format!("the {} cannot be serialized: {cause}", type_name::<T>()))
    })
}

/// Takes the first value off `bytes`, which came from the rank `from`.
pub(crate) fn decode_next<T: DeserializeOwned>(bytes: &mut &[u8], from: usize) -> Result<T> {
    let decoded = match bytes.split_off(..2) {
        Some(MESSAGE_PACK) => T::deserialize(&mut rmp_serde::Deserializer::new(bytes).with_human_readable())
            .map_err(|cause| cause.to_string()),
        Some(POSTCARD) => match postcard::take_from_bytes(bytes) {
            Ok((value, rest)) => {
                *bytes = rest;
                Ok(value)
            }
            Err(postcard::Error::WontImplement) => Err(CONFLICT.into()),
            Err(cause) => Err(cause.to_string()),
        },
        _ => Err("it was not sent as a serialized value".into()),
    };
    decoded.map_err(|cause| undecodable::<T>(from, &cause))
}

/// Decodes a value that takes all of `bytes`.
pub(super) fn decode<T: DeserializeOwned>(mut bytes: &[u8], from: usize) -> Result<T> {
    let value = decode_next(&mut bytes, from)?;
    if bytes.is_empty() { Ok(value) } else { Err(undecodable::<T>(from, "it is longer than that type")) }
}

fn undecodable<T>(from: usize, cause: &str) -> Error {
    Error::system(format!("decode what rank {from} sent as {}", type_name::<T>()), bad_data(cause))
}

/// A serializer that only finds out which format a value needs.
#[derive(Default)]
struct Survey {
    /// Whether the next thing is the content of a `Some`.
    is_in_some: bool,
    has_empty_some: bool,
    skips_fields: bool,
}

type Failure = rmp_serde::encode::Error;
type Outcome<T = ()> = std::result::Result<T, Failure>;

/// Methods for things that MessagePack does not write as nil.
macro_rules! visible {
    ($($name:ident($($type:ty),*)),* => $output:ty, $result:expr) => {$(
        fn $name(self, $(_: $type),*) -> Outcome<$output> {
            self.is_in_some = false;
            Ok($result(self))
        }
    )*};
}

type Name = &'static str;

impl Serializer for &mut Survey {
    type Ok = ();
    type Error = Failure;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    visible! {
        serialize_bool(bool), serialize_char(char), serialize_f32(f32), serialize_f64(f64),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_str(&str), serialize_bytes(&[u8]), serialize_unit_struct(Name), serialize_unit_variant(Name, u32, Name)
        => (), |_| ()
    }

    visible! {
        serialize_seq(Option<usize>), serialize_map(Option<usize>), serialize_tuple(usize),
        serialize_tuple_struct(Name, usize), serialize_tuple_variant(Name, u32, Name, usize),
        serialize_struct(Name, usize), serialize_struct_variant(Name, u32, Name, usize)
        => Self, std::convert::identity
    }

    fn serialize_unit(self) -> Outcome {
        self.has_empty_some |= std::mem::take(&mut self.is_in_some);
        Ok(())
    }

    fn serialize_none(self) -> Outcome {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Outcome {
        self.is_in_some = true;
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Outcome {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        value: &T,
    ) -> Outcome {
        self.is_in_some = false;
        value.serialize(self)
    }
}

macro_rules! compounds {
    ($($trait:ident: $($method:ident($($key:ty)?)),* $(+ $skip:ident)?;)*) => {$(
        impl ser::$trait for &mut Survey {
            type Ok = ();
            type Error = Failure;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Outcome {
                value.serialize(&mut **self)
            })*

            $(fn $skip(&mut self, _: Name) -> Outcome {
                self.skips_fields = true;
                Ok(())
            })?

            fn end(self) -> Outcome {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(Name) + skip_field;
    SerializeStructVariant: serialize_field(Name) + skip_field;
}
