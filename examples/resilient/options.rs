//! The command line.

use std::env;

const USAGE: &str = "usage: resilient [CELLS [STEPS [RANK@STEP...]]], by default resilient 10000 1000";

pub(crate) struct Options {
    pub(crate) cells: usize,
    pub(crate) steps: usize,
    /// Each a rank and a step.
    kills: Vec<(usize, usize)>,
}

impl Options {
    pub(crate) fn from_arguments() -> Result<Self, String> {
        let mut words = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        let mut count = |name, default| {
            let Some(word) = words.next() else { return Ok(default) };
            let count = word.parse().ok().filter(|count| (1..=100_000_000).contains(count));
            count.ok_or(format!("{name} must be a whole number from 1 to 100000000, not {word:?}\n{USAGE}"))
        };
        let (cells, steps) = (count("CELLS", 10_000)?, count("STEPS", 1000)?);
        let kill = |word: String| {
            let kill = word.split_once('@').and_then(|(rank, step)| rank.parse().ok().zip(step.parse().ok()));
            kill.ok_or(format!("a kill must be RANK@STEP, such as 0@250, not {word:?}\n{USAGE}"))
        };
        Ok(Self { cells, steps, kills: words.map(kill).collect::<Result<_, _>>()? })
    }

    /// The step at which `rank` is to kill itself.
    pub(crate) fn fatal_step(&self, rank: usize, ranks: usize) -> Result<Option<usize>, String> {
        if let Some((absent, _)) = self.kills.iter().find(|kill| kill.0 >= ranks) {
            return Err(format!("rank {absent} cannot be killed in a job of {ranks}"));
        }
        // One rank at least is spared.
        let usual = [(0, self.steps * 2 / 3), (ranks - 1, self.steps / 3)];
        let kills = if self.kills.is_empty() { &usual[..(ranks - 1).min(2)] } else { &self.kills };
        Ok(kills.iter().filter(|kill| kill.0 == rank).map(|kill| kill.1).min())
    }
}
