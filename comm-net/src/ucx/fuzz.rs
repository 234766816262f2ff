//! Any bytes as the header of an active message, or as a sealed card or key.

use std::sync::LazyLock;

use comm_fuzz::{Input, Part};

use super::wire::{Label, Wire};

const RANK: u32 = 5;

static WIRE: LazyLock<Wire> = LazyLock::new(|| Wire::new(&[1; 32], RANK));

fn encode(number: u64, label: &Label) -> Vec<u8> {
    let (header, words) = WIRE.header(number, label);
    bytemuck::cast_slice(&header[..words]).into()
}

pub(crate) fn header() -> Part {
    fn body(input: Input<'_>) -> bool {
        let bytes = input.rest();
        let unsealed = WIRE.unseal(RANK as usize, None, bytes);
        assert!(unsealed.is_none_or(|contents| WIRE.seal(None, contents) == bytes));
        let Some((_, number, label)) = WIRE.read(bytes) else { return unsealed.is_some() };
        let again = encode(number.into(), &label);
        assert!(again.len() == bytes.len() && again[..12] == bytes[..12]);
        assert_eq!(WIRE.read(&again), Some((RANK as usize, number, label)));
        true
    }
    let labels = [Label::Hello, Label::Frame([1, 2, 3, 4, 5, 6]), Label::Farewell { wants_answer: true }];
    let headers = labels.iter().map(|label| encode(9, label));
    Part { body, seeds: headers.chain([WIRE.seal(None, b"an address")]).collect() }
}
