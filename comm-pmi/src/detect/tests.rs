//! The order of detection, over the variables that real launchers set.

use super::*;

const PMIX: &str = "PMIX_NAMESPACE=77 PMIX_RANK=1 OMPI_COMM_WORLD_SIZE=4";
/// `live` stands for an open descriptor.
const HYDRA: &str = "PMI_FD=live PMI_RANK=1 PMI_SIZE=4";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=4 MASTER_ADDR=localhost";
const BATCH: &str = "SLURM_JOB_ID=9 SLURM_NTASKS=4 SLURM_PROCID=0";
const STEP: &str = "SLURM_JOB_ID=9 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";

fn variables<'a>(groups: &'a [&str]) -> Variables<'a> {
    Box::new(move |name| {
        let mut pairs =
            groups.iter().flat_map(|group| group.split(' ')).filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    })
}

fn evidence<'a>(own: &'a [&str], ancestors: &'a [&[&str]]) -> Evidence<'a> {
    Evidence {
        is_local_rank: own.contains(&"local"),
        has_pmi_descriptor: variables(own)("PMI_FD").is_some_and(|descriptor| descriptor == "live"),
        variables: variables(own),
        ancestors: Box::new(ancestors.iter().map(|groups| variables(groups))),
    }
}

#[test]
fn launchers_are_taken_in_order() {
    let cases: &[(&[&str], Launcher)] = &[
        (&[], Launcher::None),
        (&[BATCH], Launcher::None),
        (&["SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"], Launcher::None),
        (&["RANK=3"], Launcher::None),
        (&["local", TORCHRUN, HYDRA, PMIX, STEP], Launcher::Local),
        (&[TORCHRUN, HYDRA, PMIX, STEP], Launcher::Torchrun),
        (&[HYDRA, PMIX, STEP], Launcher::Pmi),
        (&["PMI_PORT=localhost:9 PMI_ID=0", STEP], Launcher::Pmi),
        (&[PMIX, "PMI_FD=9", "RANK=1 WORLD_SIZE=4", STEP], Launcher::Pmix),
        (&["RANK=1 WORLD_SIZE=4", "PMI_FD=9", STEP], Launcher::Torchrun),
        (&["PMI_FD=9", STEP], Launcher::Pmi),
        (&[STEP], Launcher::Slurm),
        (&[STEP, "SLURM_STEP_ID=1 PMIX_NAMESPACE=slurm.pmix.9.1 PMIX_RANK=1"], Launcher::Pmix),
        (&[STEP, "SLURM_STEP_ID=1 PMIX_NAMESPACE=slurm.pmix.9.0 PMIX_RANK=0"], Launcher::Slurm),
        (&[STEP, "SLURM_STEP_ID=1 PMIX_NAMESPACE=slurm.pmix.8.1 PMIX_RANK=5"], Launcher::Pmix),
        (&[STEP, "PMI_RANK=1 PMI_SIZE=2"], Launcher::Slurm),
        (&["TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1"], Launcher::Torchrun),
        (&["TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1", STEP], Launcher::Slurm),
        (&["TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1", PMIX], Launcher::Pmix),
    ];
    for (own, expected) in cases {
        assert_eq!(evidence(own, &[]).judge(BootstrapChoice::Auto).unwrap(), *expected, "{own:?}");
    }
}

#[test]
fn the_nearest_of_nested_launchers_wins() {
    for (outer, inner, expected) in
        [(TORCHRUN, PMIX, Launcher::Pmix), (HYDRA, PMIX, Launcher::Pmix), (PMIX, HYDRA, Launcher::Pmi)]
    {
        let (wrapper, launcher) = ([outer, inner], [outer]);
        let found = evidence(&wrapper, &[&wrapper, &launcher, &[]]).judge(BootstrapChoice::Auto);
        assert_eq!(found.unwrap(), expected);
    }
}

#[test]
fn a_rank_that_cannot_reach_its_peers_never_runs_alone() {
    let cases: &[(&[&str], &str)] = &[
        (&["OMPI_COMM_WORLD_SIZE=4"], "OMPI_COMM_WORLD_SIZE=4"),
        (&["PMI_SIZE=4 PMI_RANK=0", STEP], "PMI_SIZE=4"),
        (&["PMI_RANK=0"], "PMI_RANK=0"),
        (&["SLURM_PROCID=2 SLURM_NTASKS=4"], "SLURM_PROCID=2"),
        (&["WORLD_SIZE=2 MASTER_ADDR=localhost"], "WORLD_SIZE=2"),
    ];
    for (own, cause) in cases {
        let message = evidence(own, &[]).judge(BootstrapChoice::Auto).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_setting_overrides_the_order() {
    let all = [TORCHRUN, HYDRA, PMIX, STEP];
    assert_eq!(evidence(&all, &[]).judge(BootstrapChoice::Local).unwrap(), Launcher::None);
    assert_eq!(evidence(&all, &[]).judge(BootstrapChoice::Pmix).unwrap(), Launcher::Pmix);
    assert_eq!(evidence(&all, &[]).judge(BootstrapChoice::Pmi).unwrap(), Launcher::Pmi);
    assert_eq!(evidence(&all, &[]).judge(BootstrapChoice::Tcp).unwrap(), Launcher::Torchrun);
    assert_eq!(evidence(&all[1..], &[]).judge(BootstrapChoice::Tcp).unwrap(), Launcher::Slurm);
    assert!(evidence(&[PMIX], &[]).judge(BootstrapChoice::Tcp).is_err());
    assert!(evidence(&["local", PMIX], &[]).judge(BootstrapChoice::Pmix).is_err());
}
