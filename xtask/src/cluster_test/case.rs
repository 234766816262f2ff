//! What the ranks of a run do, and how its outcome is judged.

use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use super::programs::Programs;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Case {
    /// A case of comm-pmi's tests/launchers/conformance.rs.
    Bootstrap(&'static str),
    /// Two jobs at once, with different values.
    TwoJobs,
    /// Two programs in turn as each rank. The second must be refused.
    InTurn,
    /// A case of tests/endings.rs.
    Ending(&'static str),
    /// The whole body of tests/cluster.
    Body,
    Heat,
    Cg,
    Bfs,
    Farm,
    Info,
}

impl Case {
    pub(super) fn name(self) -> String {
        match self {
            Self::Bootstrap(case) => format!("bootstrap-{case}"),
            Self::TwoJobs => "two-jobs".to_owned(),
            Self::InTurn => "programs-in-turn".to_owned(),
            Self::Ending(case) => format!("team-{case}"),
            Self::Body => "body".to_owned(),
            Self::Heat => "heat".to_owned(),
            Self::Cg => "cg".to_owned(),
            Self::Bfs => "bfs".to_owned(),
            Self::Farm => "farm".to_owned(),
            Self::Info => "info".to_owned(),
        }
    }

    pub(super) fn deadline(self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Body | Self::Bootstrap("large")) { 600 } else { 120 })
    }

    /// The variables and the program of each rank, as arguments of `env`: not every launcher forwards
    /// variables to other nodes. `job` tells apart jobs that run at once.
    pub(super) fn words(self, programs: &Programs, ranks: usize, job: usize) -> Vec<String> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let select = |case| format!("CLUSTER_TEST_CASE={case}");
        match self {
            Self::Bootstrap(case) => test(select(case), &programs.conformance, "conformance::launched"),
            Self::TwoJobs => [
                vec![format!("CLUSTER_TEST_SEED={job}")],
                Self::Bootstrap("values").words(programs, ranks, job),
            ]
            .concat(),
            Self::InTurn => {
                let program = shell_words::join(Self::Bootstrap("join").words(programs, ranks, job));
                vec!["sh".to_owned(), "-c".to_owned(), format!("env {program} && env {program}")]
            }
            Self::Ending(case) => test(select(case), &programs.endings, "launched"),
            Self::Body => test(format!("CLUSTER_TEST_RANKS={ranks}"), &programs.body, "launched::every_case"),
            Self::Heat => {
                vec![text(&programs.heat), "48".to_owned(), "200".to_owned(), text(&programs.picture())]
            }
            // Its checkpoint goes in the current directory.
            Self::Cg => {
                let (directory, program) =
                    (text(&programs.scratch), text(&programs.heat.with_file_name("cg")));
                ["env", "-C", &directory, &program, "16"].map(str::to_owned).into()
            }
            Self::Farm => vec![text(&programs.heat.with_file_name("farm")), "100000".to_owned()],
            Self::Bfs => vec![text(&programs.heat.with_file_name("bfs")), "200000".to_owned()],
            Self::Info => vec![text(&programs.unicomm), "info".to_owned()],
        }
    }

    /// A status alone would also pass N jobs of one rank, or a job that failed for another reason.
    pub(super) fn judge(
        self,
        status: ExitStatus,
        output: &str,
        ranks: usize,
        nodes: usize,
    ) -> Result<(), String> {
        let each_rank = |times| {
            (0..ranks)
                .map(|rank| (format!("passed: rank {rank} of {ranks} on {nodes} nodes"), times))
                .collect()
        };
        let once = |text: &str| (text.to_owned(), 1);
        let (succeeds, expected): (bool, Vec<(String, usize)>) = match self {
            Self::Bootstrap("abort") | Self::Ending("abort") => (false, vec![once("the last rank aborts")]),
            Self::Bootstrap("error") | Self::Ending("error") => (false, vec![once("the last rank fails")]),
            Self::Bootstrap(_) | Self::Ending(_) => (true, each_rank(1)),
            Self::InTurn => (false, vec![once("launch each program separately")]),
            Self::TwoJobs => (true, each_rank(2)),
            Self::Body => (true, vec![once(&format!("every case passed on {ranks} rank"))]),
            Self::Heat | Self::Bfs => {
                (true, vec![once(&format!("on {ranks} rank")), once("matches a serial run")])
            }
            Self::Farm => (true, vec![once(&format!("(ranks: {ranks},")), once("matches a serial run")]),
            Self::Cg => (true, vec![once("matches the known solution")]),
            Self::Info => {
                (true, vec![once(&format!("{} on {}", counted(ranks, "rank"), counted(nodes, "node")))])
            }
        };
        if status.success() != succeeds {
            return Err(format!("it ended with {status}"));
        }
        if !succeeds && output.contains("passed without the last rank") {
            return Err("a rank went on without the last one".to_owned());
        }
        // Launchers repeat the words of a failing rank in their own reports.
        let wrong = |(text, times): &(String, usize)| match output.matches(text.as_str()).count() {
            found if found == *times || !succeeds && found > 0 => None,
            found => Some(format!("{text:?} was printed {found} times, not {times}")),
        };
        expected.iter().find_map(wrong).map_or(Ok(()), Err)
    }
}

/// The arguments of `env` that run one test of `program` with `variable`.
pub(super) fn test(variable: String, program: &Path, name: &str) -> Vec<String> {
    [&variable, &*program.to_string_lossy(), "--exact", name, "--nocapture"].map(str::to_owned).into()
}

/// The numbers of ranks and nodes that a rank of a bootstrap case has reported.
pub(super) fn reported_counts(output: &str) -> Option<(usize, usize)> {
    let (ranks, rest) = output.split_once("passed: rank 0 of ")?.1.split_once(" on ")?;
    Some((ranks.parse().ok()?, rest.split_once(' ')?.0.parse().ok()?))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_run_passes_only_for_the_right_reason() {
        let (good, bad) = (ExitStatus::from_raw(0), ExitStatus::from_raw(1 << 8));
        let (values, error) = (Case::Bootstrap("values"), Case::Ending("error"));
        let one_job = "passed: rank 1 of 2 on 1 nodes\npassed: rank 0 of 2 on 1 nodes\n";
        assert_eq!(reported_counts(one_job), Some((2, 1)));
        assert!(values.judge(good, one_job, 2, 1).is_ok());
        assert!(values.judge(bad, one_job, 2, 1).is_err());
        assert!(values.judge(good, one_job, 2, 2).is_err());
        assert!(values.judge(good, &"passed: rank 0 of 1 on 1 nodes\n".repeat(2), 2, 1).is_err());
        assert!(error.judge(bad, "the last rank fails", 2, 1).is_ok());
        assert!(error.judge(good, "the last rank fails", 2, 1).is_err());
        assert!(error.judge(bad, "no such program", 2, 1).is_err());
    }
}
