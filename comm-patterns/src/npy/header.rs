//! The header of a `.npy` file.

use std::fs::File;
use std::io::{self, Read};

use npyz::{DType, NpyHeader, Order, TypeChar};

use super::Dtype;
use crate::agreement::bad_data;

const MAGIC: &[u8] = b"\x93NUMPY";
/// The longest header with its padding, and the longest text in it. That of 64 dimensions takes under 400 bytes.
const LONGEST_HEADER: usize = 1 << 20;
const LONGEST_TEXT: usize = 4096;
/// numpy has no arrays with more.
const MOST_DIMENSIONS: usize = 64;

#[derive(Debug)]
pub(super) struct Header {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    pub(super) is_column_major: bool,
    /// Where the elements begin in the file.
    pub(super) len: usize,
}

/// The bytes of an array, if numpy can hold it and no product of its lengths overflows.
pub(super) fn data_len(dtype: &Dtype, shape: &[usize]) -> Result<usize, String> {
    let bound = shape.iter().try_fold(dtype.size().max(1), |bytes, &len| bytes.checked_mul(len.max(1)));
    if shape.len() > MOST_DIMENSIONS {
        Err(format!("the array has {} dimensions, and at most {MOST_DIMENSIONS} are allowed", shape.len()))
    } else if bound.is_none_or(|bytes| bytes > isize::MAX as usize) {
        Err(format!("an array of {shape:?} x {dtype} is too large for a file"))
    } else {
        Ok(dtype.size() * shape.iter().product::<usize>())
    }
}

/// The header of a row-major array for which [`data_len`] succeeds. The elements follow at a multiple of 64 bytes.
pub(super) fn encode(dtype: &Dtype, shape: &[usize]) -> Vec<u8> {
    let lens = Vec::from_iter(shape.iter().map(usize::to_string)).join(", ");
    let comma = if shape.len() == 1 { "," } else { "" };
    let text = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({lens}{comma}), }}");
    let width = (text.len() + 11).next_multiple_of(64) - 11;
    version_1(format!("{text:width$}\n").as_bytes())
}

fn version_1(text: &[u8]) -> Vec<u8> {
    [MAGIC, &[1, 0], &(text.len() as u16).to_le_bytes(), text].concat()
}

impl Header {
    /// Reads the header of a file that has just been opened, and checks that all elements follow it.
    pub(super) fn read(mut file: &File) -> io::Result<Self> {
        let file_len = file.metadata()?.len();
        let mut next = |len: usize| {
            let mut bytes = vec![0; len];
            file.read_exact(&mut bytes).map(|()| bytes).map_err(|cause| match cause.kind() {
                io::ErrorKind::UnexpectedEof => {
                    bad_data(format!("it is too short: it ends after {file_len} bytes, inside its header"))
                }
                _ => cause,
            })
        };
        let magic = next(MAGIC.len().min(file_len as usize))?;
        if magic.starts_with(b"PK") {
            return Err(bad_data("it is a zip archive, such as a .npz file; unzip it to get the .npy files"));
        } else if !MAGIC.starts_with(&magic) {
            return Err(bad_data(format!(
                "it is not a .npy file: it begins with \"{}\"",
                magic.escape_ascii()
            )));
        }
        let version = next(2)?;
        let width = match (version[0], version[1]) {
            (1, 0) => 2,
            (2 | 3, 0) => 4,
            (major, minor) => {
                return Err(bad_data(format!(
                    "it has version {major}.{minor} of the format, not 1.0, 2.0 or 3.0"
                )));
            }
        };
        let text_len = next(width)?.iter().rfold(0, |len, &byte| len << 8 | usize::from(byte));
        if text_len > LONGEST_HEADER {
            return Err(bad_data(format!(
                "its header claims {text_len} bytes, and the limit is {LONGEST_HEADER}"
            )));
        }
        let text = next(text_len)?;
        // The newline that ended the header has then become two bytes, and has moved every element.
        if text.ends_with(b"\r") {
            return Err(bad_data("its line ends have been converted; copy it again as binary, not as text"));
        }
        let header = Self::parse(&text, MAGIC.len() + 2 + width + text_len)?;
        let needed = header.len + data_len(&header.dtype, &header.shape).map_err(bad_data)?;
        if file_len < needed as u64 {
            let Self { dtype, shape, .. } = header;
            return Err(bad_data(format!(
                "it is too short: it has {file_len} bytes, and its array of {shape:?} x {dtype} needs {needed}"
            )));
        }
        Ok(header)
    }

    fn parse(text: &[u8], len: usize) -> io::Result<Self> {
        let (text, mut time) = (screen(text.trim_ascii())?, None);
        // The parser gets a unit that it knows in the place of any time's.
        let mut plain = Vec::new();
        for piece in text.split_inclusive(is_quote) {
            let (inside, quote) = piece.split_at(piece.len() - 1);
            let found = str::from_utf8(inside).ok().and_then(Dtype::of_time);
            plain.extend([if found.is_some() { b"<M8[s]" } else { inside }, quote].concat());
            time = found.or(time);
        }
        let parsed = NpyHeader::from_reader(&version_1(&plain)[..]).map_err(|cause| {
            // A syntax error goes on to draw the text over several lines.
            let cause = cause.to_string();
            bad_data(format!("its header is damaged: {}", cause.lines().next().unwrap_or_default()))
        })?;
        let dtype = match parsed.dtype() {
            DType::Plain(plain) if time.is_some() && plain.type_char() == TypeChar::DateTime => time,
            DType::Plain(plain) => Dtype::from_type_str(&plain),
            _ => None,
        };
        Ok(Self {
            dtype: dtype.ok_or_else(not_plain)?,
            shape: parsed.shape().iter().map(|&len| len as usize).collect(),
            is_column_major: parsed.order() == Order::Fortran,
            len,
        })
    }
}

fn not_plain() -> io::Error {
    bad_data("its elements have a type that cannot be read: they are records or Python objects")
}

fn is_quote(byte: &u8) -> bool {
    b"'\"".contains(byte)
}

/// Makes a header's text safe to parse. The parser takes a time that is exponential in the depth of brackets, and
/// multiplies the lengths of the shape unchecked.
fn screen(text: &[u8]) -> io::Result<Vec<u8>> {
    let damaged = |detail: &str| Err(bad_data(format!("its header is damaged: {detail}")));
    if text.is_empty() {
        return damaged("it is blank");
    } else if text.windows(2).any(|pair| pair == b"[(") {
        return Err(not_plain());
    } else if text.len() > LONGEST_TEXT {
        return damaged(&format!("its text has {} bytes, and the limit is {LONGEST_TEXT}", text.len()));
    } else if text.iter().filter(|byte| b"{[(".contains(byte)).count() > 4 {
        return damaged("it has too many brackets");
    } else if text.iter().any(|byte| b"+-".contains(byte)) {
        return damaged("it has a number with a sign");
    }
    let (mut text, mut product) = (text.to_vec(), 1_u64);
    text.iter_mut().filter(|byte| byte.is_ascii_whitespace()).for_each(|byte| *byte = b' ');
    // A length follows a colon or a comma with no quote in between, however the parser pairs the quotes.
    let unquoted = text.split_mut(is_quote).filter(|piece| piece.iter().any(|byte| b":,".contains(byte)));
    for word in unquoted.flat_map(|it| it.split_mut(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_')) {
        if let [b'0'..=b'9', ..] = word {
            // Under Python 2, numpy wrote long integers.
            if let [.., suffix @ b'L'] = word {
                *suffix = b' ';
            }
            let digits = String::from_utf8_lossy(word.trim_ascii());
            match digits.parse::<u64>().ok().and_then(|len| product.checked_mul(len.max(1))) {
                Some(larger) => product = larger,
                None => return damaged(&format!("the length {digits} is too large, or no decimal number")),
            }
        }
    }
    Ok(text)
}
