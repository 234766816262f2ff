//! Any bytes as the header of an active message, or as a sealed endpoint address or key.

use comm_fuzz::{Input, Part};

use super::codec::{Codec, Label};

/// The one peer whose stamp the seeds have.
const RANK: u32 = 5;

fn codec_of(rank: u32) -> Codec {
    Codec::new(&[1; 32], rank, 6)
}

fn encode(number: u64, label: &Label) -> Vec<u8> {
    let (header, words) = codec_of(RANK).header(0, number, label);
    bytemuck::cast_slice(&header[..words]).into()
}

pub(crate) fn header() -> Part {
    fn body(input: Input<'_>) -> bool {
        let bytes = input.rest();
        let unsealed = codec_of(0).unseal(RANK as usize, None, bytes);
        assert!(unsealed.is_none_or(|contents| codec_of(RANK).seal(None, contents) == bytes));
        let read = codec_of(0).read(bytes).filter(|&(from, ..)| from == RANK as usize);
        let Some((_, number, label)) = read else { return unsealed.is_some() };
        let again = encode(number.into(), &label);
        assert!(again.len() == bytes.len() && again[..12] == bytes[..12]);
        assert_eq!(codec_of(0).read(&again), Some((RANK as usize, number, label)));
        true
    }
    let labels = [Label::Hello, Label::Frame([1, 2, 3, 4, 5, 6]), Label::Farewell { wants_answer: true }];
    let headers = labels.iter().map(|label| encode(9, label));
    Part { body, seeds: headers.chain([codec_of(RANK).seal(None, b"an address")]).collect() }
}
