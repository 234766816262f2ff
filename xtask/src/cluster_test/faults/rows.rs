//! The table itself: each fault, the operations that it strikes, and what the ranks must get.

use std::time::Duration;

use self::Expected::{
    Aborted, CarriesOn, CutOff, Ended, EndedOrLost, Everywhere, Lost, OneSide, Passes, Refused,
};
use crate::cluster_test::launcher::Launcher;
use crate::cluster_test::mpi::{LIBRARIES, Library};
use crate::setup::Source::{self, Conda, Debian};

/// `UNICOMM_LINK_TIMEOUT` where a rank is stopped or the network is cut for good.
pub(super) const SILENCE: Duration = Duration::from_secs(2);

const WAITS: &[&str] = &["init", "recv", "send", "barrier", "all-reduce", "flag", "lock", "finalize"];
const TRANSFERS: &[&str] = &["mid-send", "mid-recv", "mid-broadcast", "mid-put", "mid-get"];
const SOME: &[&str] = &["init", "recv", "all-reduce", "flag", "lock", "finalize", "mid-recv", "mid-put"];
const AFTER_INIT: &[&str] = &["recv", "all-reduce", "flag", "lock", "finalize"];
const RECOVERIES: &[&str] = &["shrink", "grow"];
const SIZES: &[&str] = &["short", "long"];

/// What tests/faults does for each name is said in docs/development.md.
#[rustfmt::skip]
const FAULTS: &[(&str, &[&str], Expected)] = &[
    ("killed",            WAITS,                            Lost("")),
    ("killed",            TRANSFERS,                        Lost("")),
    ("panics",            WAITS,                            Lost("panicked")),
    ("returns",           WAITS,                            Lost("left")),
    ("exits",             AFTER_INIT,                       Lost("")),
    ("returns",           &["last-words"],                  Lost("")),
    ("exits",             &["last-words"],                  Lost("")),
    ("aborts",            &["barrier"],                     Ended),
    ("stopped",           SOME,                             Passes),
    ("signals",           &["init", "lock", "mid-recv"],    Passes),
    ("other-kind",        SIZES,                            Everywhere("Mismatch", "broadcast")),
    ("other-kind",        &["flag", "lock"],                Everywhere("Mismatch", "alloc_")),
    ("other-kind",        &["last-call"],                   Everywhere("Mismatch", "finalize")),
    ("other-length",      SIZES,                            Everywhere("Mismatch", "all_reduce")),
    ("other-length",      &["recv"],                        Passes),
    ("other-length-zero", SIZES,                            Everywhere("Mismatch", " 0 ")),
    ("other-type",        SIZES,                            Everywhere("Mismatch", "f64")),
    ("other-operator",    SIZES,                            Everywhere("Mismatch", "Max")),
    ("other-root",        SIZES,                            Everywhere("Mismatch", "root 1")),
    ("other-root-itself", SIZES,                            Everywhere("Mismatch", "root 2")),
    ("other-array",       SIZES,                            Everywhere("Mismatch", "array")),
    ("other-setting",     &["init"],                        Everywhere("Setting", "UNICOMM_RING_SIZE")),
    ("bad-setting",       &["init", "init-with-mpi"],       Refused("UNICOMM_SPIN")),
    ("outage",            SOME,                             Passes),
    ("partition",         SOME,                             CutOff),
    ("launcher-killed",   &["init", "barrier", "mid-recv"], Ended),
    ("descriptors-0",     &["init"],                        Refused("open files")),
    ("descriptors-1",     &["init"],                        Refused("open files")),
    ("descriptors-0",     &["recv", "flag"],                Passes),
    ("no-memory",         &["init"],                        Refused("ulimit -v")),
    ("no-memory",         &["alloc"],                       Everywhere("OutOfMemory", "")),
    ("tiny-dev-shm",      &["mid-put"],                     Passes),
    ("no-dev-shm",        &["mid-put"],                     Passes),
    ("no-process-vm",     &["send", "mid-broadcast"],       Passes),
    ("forks",             AFTER_INIT,                       Passes),
    ("forks-and-dies",    &["recv", "flag", "mid-recv"],    Lost("")),
    ("spawns-and-dies",   &["recv", "mid-recv"],            Lost("")),
    ("returns",           &["no-finalize"],                 Passes),
    ("exits",             &["no-finalize"],                 Passes),
    ("absent",            &["init-with-mpi"],               Aborted),
    ("killed",            RECOVERIES,                       CarriesOn(&[0, 1, 3])),
    ("panics",            &["shrink"],                      CarriesOn(&[0, 1, 3])),
    ("first-killed",      RECOVERIES,                       CarriesOn(&[1, 2, 3])),
    ("node-killed",       RECOVERIES,                       CarriesOn(&[2, 3])),
    ("partition",         &["shrink"],                      OneSide),
    ("rejected",          &["shrink"],                      CarriesOn(&[0, 1])),
    ("cut-off",           &["shrink"],                      CarriesOn(&[0, 1, 2])),
    ("comes-back",        &["shrink"],                      CarriesOn(&[0, 1, 2])),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Expected {
    /// Every rank gets the right results, and the job succeeds.
    Passes,
    /// Within a second every other rank gets `PeerLost` with the victim's rank, and some with these words.
    Lost(&'static str),
    /// Within a second every rank gets this error with these words. Its text names the victim.
    Everywhere(&'static str, &'static str),
    /// The victim's error has these words, and within a second every other rank gets one that names the victim.
    Refused(&'static str),
    /// Within a second of [`SILENCE`], every rank gets `PeerLost` with a rank of the other node.
    CutOff,
    /// The same, unless MPI holds a buffer just then. That rank then names one that is cut off, and aborts the job.
    CutOffOrAborted,
    /// Every rank but the victim gets `Timeout`, where nothing but `UNICOMM_STARTUP_TIMEOUT` notices.
    TimedOut,
    /// A step of start-up through MPI outlasts `UNICOMM_STARTUP_TIMEOUT`, which ends the job.
    Aborted,
    /// These ranks shrink to one team and finalize it, and the job succeeds. Any other that lives gets an error from `shrink`.
    CarriesOn(&'static [usize]),
    /// The same for the ranks of one node, or else every rank gets that error.
    OneSide,
    /// The job is ended from outside, with a failing status.
    Ended,
    /// The launcher ends the job, and a rank that reports before that names the victim or one that it has killed.
    EndedOrLost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transport {
    SharedMemory,
    Tcp,
    Ucx(Source),
    Mpi(Library),
}

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) launcher: Launcher,
    pub(super) transport: Transport,
    pub(super) fault: &'static str,
    pub(super) operation: &'static str,
    pub(super) expected: Expected,
}

/// In full, every cell on four transports, and the deaths under the other libraries and launchers. The subset
/// has a cell or three of each line, with the operations and transports taking turns.
pub(super) fn plan(full: bool) -> Vec<Row> {
    let [open_mpi4, others @ ..] = LIBRARIES;
    let transports =
        [Transport::SharedMemory, Transport::Tcp, Transport::Ucx(Debian), Transport::Mpi(open_mpi4)];
    let mut rows = Vec::new();
    for (line, &(fault, operations, expected)) in FAULTS.iter().enumerate() {
        for (column, transport) in transports.into_iter().enumerate() {
            let cells = operations
                .iter()
                .filter_map(|operation| Row::new(transport, None, fault, operation, expected));
            let cells = Vec::from_iter(cells);
            let is_in_subset = matches!(expected, Lost(_) | CutOff | CarriesOn(_) | OneSide) && column < 3
                || line % 4 == column
                || matches!(operations, ["no-finalize" | "init-with-mpi"]) && column > 0;
            let chosen = |index| full || is_in_subset && index == (line + column) % cells.len();
            rows.extend((0..cells.len()).filter(|&index| chosen(index)).map(|index| cells[index].clone()));
        }
    }
    // Plain `srun` lets the survivors run on, so only the link can tell them.
    let under_srun = |library, plugin, operation| {
        Row::new(Transport::Mpi(library), Some(&Launcher::Slurm(plugin)), "killed", operation, Lost(""))
    };
    rows.extend(under_srun(open_mpi4, "pmix", "recv"));
    rows.extend(Row::new(
        Transport::Mpi(Library::Mpich(Debian)),
        Some(&Launcher::Slurm("pmi2")),
        "killed",
        "shrink",
        CarriesOn(&[]),
    ));
    // Rank 0 holds the store of a TCP rendezvous.
    let mut launchers = vec![Launcher::TorchrunVariables, Launcher::Slurm("pmix")];
    if full {
        launchers.extend([Launcher::Slurm("pmi2"), Launcher::Slurm("none")]);
        launchers
            .extend([Debian, Conda].into_iter().flat_map(|it| [Launcher::OpenMpi(it), Launcher::Hydra(it)]));
    }
    for launcher in &launchers {
        let under = |transport, fault, operation, left| {
            Row::new(transport, Some(launcher), fault, operation, CarriesOn(left))
        };
        rows.extend(under(Transport::Tcp, "node-killed", "shrink", &[2, 3]));
        rows.extend(Row::new(Transport::Tcp, Some(launcher), "first-killed-then-aborts", "shrink", Ended));
        rows.extend(under(Transport::Tcp, "killed", "grow", &[0, 1, 3]).filter(|_| full));
        rows.extend(under(Transport::Ucx(Conda), "node-killed", "shrink", &[2, 3]).filter(|_| full));
    }
    if !full {
        return rows;
    }
    for operation in ["send", "barrier", "all-reduce", "flag", "lock", "finalize"] {
        rows.extend(under_srun(open_mpi4, "pmix", operation));
        rows.extend(under_srun(Library::Mpich(Debian), "pmi2", operation));
    }
    let mut add = |transport,
                   launcher: Option<&Launcher>,
                   cells: &[(&'static str, &'static str, Expected)]| {
        let row = |&(fault, operation, expected)| Row::new(transport, launcher, fault, operation, expected);
        rows.extend(cells.iter().filter_map(row));
    };
    // A rank whose buffer MPI holds just then aborts the job.
    let halfway = ["mid-send", "mid-recv"].map(|operation| ("killed", operation, EndedOrLost));
    add(Transport::Mpi(open_mpi4), Some(&Launcher::Slurm("pmix")), &halfway);
    add(Transport::Ucx(Conda), None, &Vec::from_iter(TRANSFERS.iter().map(|&it| ("killed", it, Lost("")))));
    add(Transport::Ucx(Conda), None, &[("rejected", "shrink", CarriesOn(&[0, 1]))]);
    let silent =
        [("partition", "mid-get", CutOff), ("partition", "flag", CutOff), ("stopped", "mid-put", Passes)];
    add(Transport::Ucx(Conda), None, &[("returns", "no-finalize", Passes), ("exits", "no-finalize", Passes)]);
    add(Transport::Ucx(Conda), None, &silent);
    let deaths = [
        ("bad-setting", "init", Refused("UNICOMM_SPIN")),
        ("panics", "init", Lost("")),
        ("killed", "init", Lost("")),
        ("killed", "barrier", Lost("")),
        ("panics", "barrier", Lost("")),
    ];
    for library in &others[..3] {
        add(Transport::Mpi(*library), None, &deaths);
        add(
            Transport::Mpi(*library),
            None,
            &[
                ("returns", "flag", Lost("")),
                ("exits", "no-finalize", Passes),
                ("launcher-killed", "barrier", Ended),
                ("partition", "flag", CutOff),
            ],
        );
    }
    for launcher in [Launcher::OpenMpi(Debian), Launcher::Hydra(Debian), Launcher::Slurm("pmix")] {
        add(Transport::Tcp, Some(&launcher), &deaths);
    }
    add(
        Transport::Tcp,
        Some(&Launcher::Slurm("none")),
        &[("killed", "barrier", Lost("")), ("forks", "recv", Passes)],
    );
    rows
}

impl Row {
    /// Fits the expectation to the transport and the launcher. `None` where the cell makes no sense.
    fn new(
        transport: Transport,
        launcher: Option<&Launcher>,
        fault: &'static str,
        operation: &'static str,
        expected: Expected,
    ) -> Option<Self> {
        let own = if let Transport::Mpi(library) = transport { library.launcher() } else { Launcher::Run };
        let (launcher, is_mpi) = (launcher.cloned().unwrap_or(own), matches!(transport, Transport::Mpi(_)));
        let ends_failed_jobs = launcher.serves_pmi() || launcher.serves_pmix();
        let expected = match (fault, operation, expected) {
            ("outage" | "partition" | "rejected" | "cut-off" | "comes-back" | "node-killed", ..)
                if transport == Transport::SharedMemory =>
            {
                return None;
            }
            (_, "shrink" | "grow", _) if is_mpi && expected != CarriesOn(&[]) => return None,
            (_, "shrink" | "grow", _) => expected,
            (_, "init-with-mpi", _) if !is_mpi => return None,
            // Open MPI waits for ever for a descriptor, and whatever it does in `MPI_Init` is not unicomm's.
            ("descriptors-0" | "descriptors-1" | "no-memory", "init" | "recv" | "flag", _) if is_mpi => {
                return None;
            }
            ("partition" | "signals", "init", _) if is_mpi => return None,
            ("partition", "mid-recv" | "mid-put", _) if is_mpi => Expected::CutOffOrAborted,
            // Its library aborts the survivors, after which its `mpirun` sometimes never exits.
            ("killed", "barrier", _) if transport == Transport::Mpi(Library::OpenMpi(Conda)) => return None,
            ("descriptors-0", _, Passes) if transport != Transport::SharedMemory => Refused("open files"),
            // UCX 1.13 aborts a process in which it cannot start a thread.
            ("no-memory", "init", _) if transport == Transport::Ucx(Debian) => Lost(""),

            // These launchers tell nobody of a rank that ended before it came to them.
            (_, "init", Lost(_) | Refused(_)) if launcher == Launcher::Slurm("pmix") => Expected::TimedOut,
            ("panics" | "bad-setting", "init", _) if matches!(launcher, Launcher::Hydra(_)) => {
                if is_mpi {
                    Aborted
                } else {
                    Expected::TimedOut
                }
            }
            (_, "init", Lost(_) | Refused(_)) if ends_failed_jobs => EndedOrLost,
            (_, "init", Lost(_)) => Lost(""),
            ("returns" | "exits", ..) => expected,
            ("killed", ..) if is_mpi && matches!(launcher, Launcher::Slurm(_)) => expected,
            (_, _, Lost(_)) if ends_failed_jobs => EndedOrLost,
            _ => expected,
        };
        Some(Self { launcher, transport, fault, operation, expected })
    }

    pub(super) fn recovers(&self) -> bool {
        matches!(self.operation, "shrink" | "grow")
    }

    /// Whether it spends most of its time asleep.
    pub(super) fn is_drowsy(&self) -> bool {
        matches!(self.fault, "stopped" | "outage" | "partition" | "rejected" | "cut-off" | "comes-back")
            || self.operation == "no-finalize"
            || matches!(self.expected, EndedOrLost | Expected::TimedOut | Aborted)
    }
}

impl Transport {
    /// As a rank reports it, and as `UNICOMM_LINK` spells the links.
    pub(super) fn kind(self) -> &'static str {
        match self {
            Self::SharedMemory => "shm",
            Self::Tcp => "tcp",
            Self::Ucx(_) => "ucx",
            Self::Mpi(_) => "mpi",
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ucx(Conda) => "ucx-conda",
            Self::Mpi(library) => library.name(),
            _ => self.kind(),
        }
    }
}
