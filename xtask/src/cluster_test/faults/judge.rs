//! Holds the journal of a run against what its row expects.

use super::rows::{Expected, Row, SILENCE, Transport};
use crate::cluster_test::launcher::Launcher;

const RANKS: usize = 4;
const VICTIM: usize = 2;

/// The seconds from a fault to each rank's error.
const PROMPTLY: f64 = 1.0;
/// The seconds for which a wait that has timed out asks silent nodes what their ranks are doing.
const INQUIRY: f64 = 1.0;
/// The seconds from a fault to the end of a job that is only delayed, or that its launcher ends.
const EVENTUALLY: f64 = 10.0;

/// How the files begin that launchers and MPI libraries leave when their processes are killed.
const FOREIGN_FILES: &[&str] = &["ompi.", "vader_segment.", "sm_segment.", "prte", "pmix", "mpich_shm_"];

/// Each event's time, and its words.
struct Journal<'a>(Vec<(f64, &'a str)>);

#[derive(Debug)]
struct Outcome<'a> {
    rank: usize,
    /// The seconds since the fault.
    after: f64,
    step: &'a str,
    kind: &'a str,
    named: Option<usize>,
    message: &'a str,
}

impl<'a> Journal<'a> {
    fn read(output: &'a str) -> Self {
        let entry = |line: &'a str| {
            let (time, event) = line.strip_prefix("journal ")?.split_once(' ')?;
            Some((time.parse().ok()?, event))
        };
        Self(output.lines().filter_map(entry).collect())
    }

    /// The time and the details of each such event.
    fn all(&self, event: &'a str) -> impl Iterator<Item = (f64, &'a str)> {
        self.0.iter().filter_map(move |&(time, words)| Some((time, words.strip_prefix(event)?.trim_start())))
    }

    fn one(&self, event: &'a str) -> Result<(f64, &'a str), String> {
        self.all(event).next().ok_or(format!("the journal has no {event:?}"))
    }

    fn outcomes(&self, struck: f64) -> Vec<Outcome<'a>> {
        let outcome = |(time, details): (f64, &'a str)| {
            let mut words = details.splitn(5, ' ');
            let (rank, step, kind) = (words.next()?.parse().ok()?, words.next()?, words.next()?);
            let (named, message) = (words.next()?.parse().ok(), words.next().unwrap_or_default());
            Some(Outcome { rank, after: time - struck, step, kind, named, message })
        };
        self.all("outcome").filter_map(outcome).collect()
    }
}

fn require(is_so: bool, complaint: impl FnOnce() -> String) -> Result<(), String> {
    if is_so { Ok(()) } else { Err(complaint()) }
}

/// Gives what happened, or what is wrong with it.
pub(super) fn judge(row: &Row, output: &str) -> Result<String, String> {
    let journal = Journal::read(output);
    let complaint = output.lines().rev().find_map(|line| line.strip_prefix("Error: "));
    let (counted, _) = journal.one("counted").map_err(|lack| complaint.map_or(lack, str::to_owned))?;
    let (struck, status) = (journal.one("fault")?.0, journal.one("status")?.1);
    let layout =
        format!(" {} {}", if row.transport == Transport::SharedMemory { 1 } else { 2 }, row.transport.kind());
    require(journal.all("joined").all(|(_, joined)| joined.ends_with(&layout)), || {
        "it ran on another transport".into()
    })?;
    let panics = output.matches(" panicked at ").count();
    require(panics <= usize::from(row.fault == "panics"), || "a check in a rank failed".into())?;

    let outcomes = journal.outcomes(struck);
    // Once UCX has closed its listener, it may abort the victim before that can report.
    let is_aborted =
        row.transport.kind() == "ucx" && row.fault == "descriptors-0" && output.contains("Fatal: ");
    let expecting = |expected| errors(&Row { expected, ..row.clone() }, &outcomes);
    let mut note = match row.expected {
        _ if is_aborted => expecting(Expected::Lost(""))? + "; UCX aborted the victim",
        Expected::CutOffOrAborted if output.lines().any(blames_far_side) => expecting(Expected::Ended)
            .map(|_| "MPI held a buffer, so a rank gave the cause and aborted".into())?,
        Expected::CarriesOn(_) | Expected::OneSide => recovery(row, &journal, &outcomes, output)?,
        expected => expecting(expected)?,
    };
    let succeeds = row.expected == Expected::Passes || row.recovers() && journal.one("shrunk").is_ok();
    // hydra gives a process the status 1 if it sees its PMI connection close only after it has reaped it.
    let is_hydras =
        matches!(row.launcher, Launcher::Hydra(_)) && status == "1" && output.contains("(signal 1)");
    require((status == "0") == succeeds || is_hydras && row.recovers(), || {
        format!("its status was {status}")
    })?;
    require(counted - struck < EVENTUALLY, || format!("the job took {:.1} s to end", counted - struck))?;
    if matches!(row.expected, Expected::Ended | Expected::EndedOrLost) {
        let lost = outcomes.iter().filter(|outcome| outcome.kind == "PeerLost").count();
        let ending = match row.expected {
            Expected::Ended => "the job was ended".to_owned(),
            _ if lost == RANKS - 1 => format!("{note}, and {} ended the job", row.launcher.name()),
            _ => format!("{lost} of 3 had PeerLost before {} ended the job", row.launcher.name()),
        };
        note = format!("{ending} in {:.1} s", counted - struck);
    }
    if row.expected == Expected::Aborted {
        let step = if row.operation == "init" { "MPI_Init" } else { "start-up through MPI" };
        require(output.contains(&format!("{step} has waited")), || "it did not say why it ended".into())?;
        note = format!("{} ignored the rank, and UNICOMM_STARTUP_TIMEOUT ended the job", row.launcher.name());
    }
    // What MPI leaves open is its own.
    if row.fault == "spawns-and-dies" && row.transport.kind() != "mpi" {
        let (_, inherited) = journal.one("inherited")?;
        require(inherited.starts_with("0 "), || format!("a child program inherited {inherited}"))?;
    }
    let is_foreign = |thing: &&str| {
        let is_its = |start: &&str| thing.starts_with(&format!("file {start}"));
        row.launcher != Launcher::Run && FOREIGN_FILES.iter().any(is_its)
    };
    let (foreign, own): (Vec<_>, Vec<_>) = journal.all("left").map(|(_, thing)| thing).partition(is_foreign);
    require(own.is_empty(), || format!("it left {}", own.join(", ")))?;
    Ok(if foreign.is_empty() {
        note
    } else {
        format!("{note}; MPI left files of its own ({})", foreign.len())
    })
}

/// For the rows in which survivors carry on.
fn recovery(
    row: &Row,
    journal: &Journal<'_>,
    outcomes: &[Outcome<'_>],
    output: &str,
) -> Result<String, String> {
    let mut left = Vec::from_iter(outcomes.iter().filter(|it| it.kind == "Ok").map(|outcome| outcome.rank));
    left.sort_unstable();
    let is_expected = match row.expected {
        Expected::CarriesOn(ranks) => left == ranks,
        _ => matches!(left[..], [] | [0, 1] | [2, 3]),
    };
    let failures = Vec::from_iter(outcomes.iter().filter(|outcome| outcome.kind != "Ok"));
    require(is_expected, || format!("ranks {left:?} carried on; {failures:?}"))?;
    let mut teams = Vec::from_iter(journal.all("shrunk").map(|(_, team)| team));
    teams.sort_unstable();
    require(teams == Vec::from_iter(left.iter().map(|rank| format!("{rank} {left:?}"))), || {
        format!("the ranks shrank to {teams:?}")
    })?;

    let is_cut = !row.fault.ends_with("killed") && row.fault != "panics";
    let is_refused = |outcome: &&Outcome<'_>| (outcome.step, outcome.kind) == ("shrink", "PeerLost");
    let is_mpi = row.transport.kind() == "mpi";
    let refused = if is_cut || is_mpi { RANKS - left.len() - usize::from(is_mpi) } else { 0 };
    require(!is_mpi || failures.iter().all(|it| it.message.contains("over MPI")), || {
        "MPI is not blamed".into()
    })?;
    require(failures.len() == refused && failures.iter().all(is_refused), || {
        format!("the others got {failures:?}")
    })?;
    let lines = if row.fault == "node-killed" { 1 } else { RANKS - left.len() };
    let said = output.matches("any other ranks keep going").count();
    require(row.launcher != Launcher::Run || left.is_empty() || said == lines, || {
        format!("the launcher reported {said} losses")
    })?;
    let (struck, last) = (journal.one("fault")?.0, journal.all("shrunk").last());
    Ok(last.map_or("no rank carried on".into(), |(time, _)| {
        format!("ranks {left:?} had shrunk in {:.0} ms", (time - struck) * 1e3)
    }))
}

/// Whether a rank says here that it aborts because one of the other node is cut off.
fn blames_far_side(line: &str) -> bool {
    let says = |rank, far| {
        line.contains(&format!("rank {rank} aborts")) && line.contains(&format!("rank {far} is cut off"))
    };
    (0..RANKS).any(|rank| (0..RANKS).any(|far| far / 2 != rank / 2 && says(rank, far)))
}

fn errors(row: &Row, outcomes: &[Outcome<'_>]) -> Result<String, String> {
    use Expected::*;

    let victim = format!("rank {VICTIM}");
    let is_right = |outcome: &Outcome<'_>| {
        let &Outcome { rank, step, kind, named, message, .. } = outcome;
        let loses_victim = kind == "PeerLost" && named == Some(VICTIM);
        // The victim's messages come before its end, and a rank that is last to call has nothing to call but finalize.
        let is_late = row.operation == "last-words" || row.operation == "last-call" && rank == VICTIM;
        let is_in_place = step == if is_late { "finalize" } else { "operation" };
        match row.expected {
            Passes => kind == "Ok",
            Lost(_) => loses_victim && (is_in_place || row.fault == "descriptors-0"),
            Everywhere(error, words) => {
                let names_victim = message.contains(&victim) || error == "OutOfMemory" && rank == VICTIM;
                kind == error && message.contains(words) && names_victim && is_in_place
            }
            Refused(words) if rank == VICTIM => message.contains(words),
            Refused(_) => loses_victim || kind != "Ok" && message.contains(&victim) && is_in_place,
            // Every rank has called it, so one that has heard of that may finish.
            CutOff if row.operation == "finalize" && kind == "Ok" => true,
            TimedOut | Aborted if rank == VICTIM => kind == "Setting",
            Aborted | CarriesOn(_) | OneSide => false,
            CutOff | CutOffOrAborted => {
                kind == "PeerLost" && named.is_some_and(|named| named / 2 != rank / 2)
            }
            TimedOut => kind == "Timeout",
            Ended => kind != "Ok",
            // The launcher kills one rank after another, and the victim's death may not have come through by then.
            EndedOrLost if kind == "PeerLost" && outcomes.iter().all(|other| Some(other.rank) != named) => {
                true
            }
            EndedOrLost => loses_victim || kind != "Ok" && (rank == VICTIM || row.operation == "init"),
        }
    };
    let (reporters, limit) = match row.expected {
        Passes => (RANKS, EVENTUALLY),
        Lost(_) => (RANKS - 1, PROMPTLY),
        Everywhere(..) | Refused(_) => (RANKS, PROMPTLY),
        CutOff | CutOffOrAborted => (RANKS, SILENCE.as_secs_f64() + PROMPTLY),
        TimedOut => (RANKS - 1, SILENCE.as_secs_f64() + INQUIRY + PROMPTLY),
        Ended | EndedOrLost | Aborted | CarriesOn(_) | OneSide => (0, EVENTUALLY),
    };
    // A job that starts only after its fault has to load MPI first.
    let limit = if row.operation == "init" && row.transport.kind() == "mpi" { EVENTUALLY } else { limit };
    for outcome @ Outcome { rank, after, step, kind, message, .. } in outcomes {
        require(is_right(outcome), || format!("rank {rank} got {kind} in its {step}: {message}"))?;
        require(*after >= 0.0 || row.expected == Passes, || {
            format!("rank {rank} got {kind} before the fault")
        })?;
        require(*after < limit, || format!("rank {rank} got {kind} only after {after:.2} s"))?;
    }
    require(outcomes.len() >= reporters, || format!("only {} ranks reported", outcomes.len()))?;
    if let Lost(words) = row.expected {
        require(outcomes.iter().any(|outcome| outcome.message.contains(words)), || {
            format!("no error says {words:?}")
        })?;
    }
    let last = outcomes.iter().max_by(|one, other| one.after.total_cmp(&other.after));
    Ok(last.map_or(String::new(), |last| match last.kind {
        "Ok" => "no error".into(),
        kind => format!("{kind} in {:.0} ms", last.after * 1e3),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_passes_only_with_the_right_errors_in_time_and_nothing_left() {
        let (launcher, transport, expected) = (Launcher::Run, Transport::Tcp, Expected::Lost(""));
        let row = Row { launcher, transport, fault: "killed", operation: "recv", expected };
        let good = "1.0 joined 0 2 tcp\n5.0 fault\n5.1 outcome 0 operation PeerLost 2 a\n\
                    5.2 outcome 1 operation PeerLost 2 b\n5.3 outcome 3 operation PeerLost 2 c\n\
                    5.4 status 137\n5.5 counted";
        let verdict = |text: &str| {
            judge(&row, &String::from_iter(text.lines().map(|line| format!("journal {line}\n"))))
        };
        assert_eq!(verdict(good).as_deref(), Ok("PeerLost in 300 ms"));
        let flaws = [
            ("2 tcp", "2 ucx"),
            ("PeerLost 2 b", "PeerLost 0 b"),
            ("PeerLost 2 b", "Ok -"),
            ("1 operation", "1 finalize"),
            ("5.3 outcome", "6.1 outcome"),
            ("5.3 outcome", "5.3 nothing"),
            ("status 137", "status 0"),
            ("5.5 counted", "5.5 left file ompi.1 on n1\n5.5 counted"),
            ("5.5 counted", ""),
        ];
        for (old, new) in flaws {
            assert!(verdict(&good.replace(old, new)).is_err(), "{new}");
        }
    }
}
