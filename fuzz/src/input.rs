//! Cutting a fuzzer's bytes into values, and putting seeds together from the same.

/// From this byte up, a number is longer than one byte.
const TWO_BYTES: u8 = 0xf0;
const FROM_THE_TOP: u8 = 0xf8;
const EIGHT_BYTES: u8 = 0xfc;

/// What is left of an input. Past its end it reads as zeros.
#[derive(Debug)]
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Whether all has been read.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next `N` bytes.
    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.0.split_off_first().copied().unwrap_or(0))
    }

    /// Any number, but most likely a small one or one that is about to overflow.
    pub fn number(&mut self) -> u64 {
        match self.array() {
            [small @ ..TWO_BYTES] => small.into(),
            [TWO_BYTES..FROM_THE_TOP] => u16::from_le_bytes(self.array()).into(),
            [FROM_THE_TOP..EIGHT_BYTES] => u64::MAX - u64::from(self.array::<1>()[0]),
            [EIGHT_BYTES..=u8::MAX] => u64::from_le_bytes(self.array()),
        }
    }

    /// A [`number`](Self::number), brought below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.number() as usize % limit
    }

    /// All that is left.
    pub fn rest(self) -> &'a [u8] {
        self.0
    }

    /// All that is left, as text.
    pub fn text(self) -> String {
        String::from_utf8_lossy(self.0).into_owned()
    }
}

/// An input that is being put together.
#[derive(Debug, Default)]
pub struct Seed(Vec<u8>);

impl Seed {
    /// Adds what [`Input::number`] reads as each of `numbers`.
    pub fn numbers(mut self, numbers: &[u64]) -> Self {
        for &number in numbers {
            if number < TWO_BYTES.into() {
                self.0.push(number as u8);
            } else if let Ok(short) = u16::try_from(number) {
                self.0.extend([TWO_BYTES].into_iter().chain(short.to_le_bytes()));
            } else {
                self.0.extend([EIGHT_BYTES].into_iter().chain(number.to_le_bytes()));
            }
        }
        self
    }

    /// Ends the input with `rest`.
    pub fn rest(mut self, rest: impl AsRef<[u8]>) -> Vec<u8> {
        self.0.extend(rest.as_ref());
        self.0
    }
}
