//! Which cases run under which launchers.

use super::case::Case::{self, Body, Bootstrap, Ending, Heat, InTurn, Info, TwoJobs};
use super::launcher::Launcher;
use super::launcher::Placement::{self, Halves, Interleaved, OneNode};
use crate::setup::Source::{Conda, Debian};

const RANK_COUNTS: [usize; 5] = [1, 2, 3, 5, 8];

const ENDINGS: [Case; 6] = [
    Bootstrap("drop"),
    Bootstrap("error"),
    Bootstrap("abort"),
    Ending("drop"),
    Ending("error"),
    Ending("abort"),
];

#[derive(Clone, Debug)]
pub(super) struct Run {
    pub(super) launcher: Launcher,
    pub(super) placement: Placement,
    pub(super) case: Case,
    /// Whether the ranks load PMIx 5 from conda-forge, and not the system's copy.
    pub(super) pmix5: bool,
}

/// The covering subset has every launcher, every case and every pairing of PMIx client and server. The
/// long cases run once for each kind of bootstrap.
pub(super) fn built_in(full: bool) -> Vec<Run> {
    let mut launchers = vec![
        Launcher::Variable,
        Launcher::Run,
        Launcher::OpenMpi(Debian),
        Launcher::OpenMpi(Conda),
        Launcher::Hydra(Debian),
        Launcher::Hydra(Conda),
        Launcher::Slurm("pmix"),
        Launcher::Slurm("pmi2"),
        Launcher::Slurm("none"),
        Launcher::TorchrunVariables,
        Launcher::HydraPort(Debian),
    ];
    launchers.extend(full.then_some(Launcher::HydraPort(Conda)));
    launchers.iter().flat_map(|launcher| under(launcher, full)).collect()
}

fn under(launcher: &Launcher, full: bool) -> Vec<Run> {
    let mut runs = Vec::new();
    let mut add = |placement: Placement, cases: &[Case], pmix5: bool| {
        if launcher.spans_nodes() || matches!(placement, OneNode(_)) {
            runs.extend(cases.iter().map(|&case| Run { launcher: launcher.clone(), placement, case, pmix5 }));
        }
    };
    let values = Bootstrap("values");
    add(OneNode(3), &[values, Heat], false);
    add(Interleaved(3), &[values], false);
    if full || !matches!(launcher, Launcher::HydraPort(_) | Launcher::Variable) {
        add(OneNode(3), &ENDINGS, false);
        // `unicomm info` reports UNICOMM_RANKS, and starts no ranks for it.
        add(OneNode(2), if *launcher == Launcher::Variable { &[TwoJobs] } else { &[TwoJobs, Info] }, false);
        add(Halves(4), &[Info, Bootstrap("error")], false);
    }
    if launcher.serves_pmix() || launcher.serves_pmi() {
        add(OneNode(2), &[Bootstrap("claim")], false);
    }
    if launcher.serves_pmix() {
        add(Interleaved(3), &[values], true);
    }
    if matches!(launcher, Launcher::OpenMpi(Conda) | Launcher::Hydra(_) | Launcher::Slurm("pmi2")) {
        add(OneNode(2), &[InTurn], false);
    }
    if full {
        for ranks in RANK_COUNTS {
            add(OneNode(ranks), if ranks == 3 { &[Body] } else { &[Bootstrap("values"), Body] }, false);
        }
        add(Halves(4), &[values, Bootstrap("large"), Bootstrap("abort"), TwoJobs], false);
        if launcher.serves_pmix() {
            add(OneNode(3), &[values, Bootstrap("large"), Heat], true);
            add(OneNode(3), &ENDINGS, true);
        }
    } else if matches!(
        launcher,
        Launcher::OpenMpi(Debian) | Launcher::Hydra(Debian) | Launcher::Slurm("none")
    ) {
        add(OneNode(2), &[Body], false);
    }
    runs
}

/// The first run finds out how many ranks and nodes the user's command gives.
pub(super) fn custom(words: Vec<String>, full: bool) -> Vec<Run> {
    let cases = [Bootstrap("values"), Info, Heat, Body].into_iter().chain(ENDINGS);
    let run = |case| Run {
        launcher: Launcher::Custom(words.clone()),
        placement: Placement::Unknown,
        case,
        pmix5: false,
    };
    cases.chain(full.then_some(Bootstrap("large"))).map(run).collect()
}
