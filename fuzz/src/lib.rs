//! Runs the workspace's fuzz targets.
//!
//! A target is a unit test that calls [`run`], so it reaches private parsers and adds nothing to any
//! crate's interface. `cargo test` gives it the same random changes to its seeds every time. In the
//! build of `cargo xtask fuzz` the same test hands its body to libFuzzer.

#[cfg_attr(fuzzing, path = "guided.rs")]
#[cfg_attr(not(fuzzing), path = "seeded.rs")]
mod engine;
mod input;

pub use input::{Input, Seed};

/// One parser of a target.
#[derive(Debug)]
pub struct Part {
    /// Feeds any bytes to the parser, and panics if it misbehaves. Returns whether they were accepted.
    pub body: fn(Input<'_>) -> bool,
    /// Inputs that are accepted.
    pub seeds: Vec<Vec<u8>>,
}

/// Fuzzes `parts` as one target, in which the first byte of an input chooses the part.
pub fn run(parts: &[Part]) {
    let mut seeds = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        for seed in &part.seeds {
            // A seed that a change of format has left behind would reach nothing.
            assert!((part.body)(Input::new(seed)), "part {index} refuses its seed {}", seed.escape_ascii());
            seeds.push([&[index as u8], &seed[..]].concat());
        }
    }
    engine::run(&seeds, &|bytes| {
        let mut input = Input::new(bytes);
        (parts[input.below(parts.len())].body)(input);
    });
}
