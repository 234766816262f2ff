//! The order of detection, over the variables that real launchers set.

use comm_backend::launchers::{PYTORCH_JOB, Process, Variables};

use super::*;

const BY_TORCHRUN: Launcher = Launcher::Tcp(&super::TORCHRUN);
const BY_SLURM: Launcher = Launcher::Tcp(&SLURM);

const PMIX: &str = "PMIX_NAMESPACE=77 PMIX_RANK=1 OMPI_COMM_WORLD_SIZE=4";
/// `live` stands for an open descriptor.
const HYDRA: &str = "PMI_FD=live PMI_RANK=1 PMI_SIZE=4";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=4 MASTER_ADDR=localhost";
const MASTER: &str = "MASTER_ADDR=n1 MASTER_PORT=29500";
const BATCH: &str = "SLURM_JOB_ID=9 SLURM_NTASKS=4 SLURM_PROCID=0";
const STEP: &str = "SLURM_JOB_ID=9 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";

fn variables(groups: &[&str]) -> Variables {
    // The first for a name counts.
    Variables::split(&Vec::from_iter(groups.iter().rev().copied()).join(" "), ' ')
}

fn process(groups: &[&str]) -> Process {
    Process { variables: Some(variables(groups)), ..Process::default() }
}

fn slurmstepd(step: &str) -> Process {
    Process { title: format!("slurmstepd: [{step}]"), ..Process::default() }
}

fn judge(own: &[&str], ancestors: &[Process], bootstrap: BootstrapChoice) -> Result<Launcher> {
    let environment = Environment::new(variables(own), ancestors.to_vec());
    let (is_local_rank, has_pmi_descriptor) =
        (own.contains(&"local"), environment.get("PMI_FD") == Some("live"));
    let settings = &Settings { bootstrap, ..Settings::default() };
    Evidence { environment, settings, is_local_rank, has_pmi_descriptor }.judge()
}

fn detect(own: &[&str]) -> Result<Launcher> {
    judge(own, &[], BootstrapChoice::Auto)
}

#[test]
fn launchers_are_taken_in_order() {
    let cases: &[(&[&str], Launcher)] = &[
        (&[], Launcher::None),
        (&[BATCH], Launcher::None),
        (&["SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"], Launcher::None),
        (&["RANK=3"], Launcher::None),
        (&["local", TORCHRUN, HYDRA, PMIX, STEP], Launcher::Local),
        (&[TORCHRUN, HYDRA, PMIX, STEP], BY_TORCHRUN),
        (&[HYDRA, PMIX, STEP], Launcher::Pmi),
        (&["PMI_PORT=localhost:9 PMI_ID=0", STEP], Launcher::Pmi),
        (&[PMIX, "PMI_FD=9", "RANK=1 WORLD_SIZE=4", STEP], Launcher::Pmix),
        (&["RANK=1 WORLD_SIZE=4", "PMI_FD=9", STEP], BY_TORCHRUN),
        (&["PMI_FD=9", STEP], Launcher::Pmi),
        (&[STEP], BY_SLURM),
        (&[STEP, "SLURM_STEP_ID=1 PMIX_NAMESPACE=slurm.pmix.9.1 PMIX_RANK=1"], Launcher::Pmix),
        (&[STEP, "SLURM_STEP_ID=1 PMIX_NAMESPACE=slurm.pmix.9.0 PMIX_RANK=0"], BY_SLURM),
        (&[STEP, "PALS_RANKID=1 ALPS_APP_PE=1 PET_NNODES=4"], BY_SLURM),
        (&["SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PALS_RANKID=0"], Launcher::None),
        (&["FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PALS_RANKID=0 PET_NNODES=1:1"], Launcher::None),
        (&["FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4", HYDRA], Launcher::Pmi),
        (&["PALS_RANKID=1 PMIX_RANK=1"], Launcher::Pmix),
        (&["TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1 PET_NNODES=1:4"], BY_TORCHRUN),
        (&[STEP, "PMI_RANK=1 PMI_SIZE=2"], BY_SLURM),
        (&["TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1"], BY_TORCHRUN),
        (&["TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1", STEP], BY_SLURM),
        (&["TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1", PMIX], Launcher::Pmix),
    ];
    for (own, expected) in cases {
        assert_eq!(detect(own).unwrap(), *expected, "{own:?}");
    }
}

#[test]
fn the_nearest_of_nested_launchers_wins() {
    for (outer, inner, expected) in
        [(TORCHRUN, PMIX, Launcher::Pmix), (HYDRA, PMIX, Launcher::Pmix), (PMIX, HYDRA, Launcher::Pmi)]
    {
        let (wrapper, launcher) = ([outer, inner], [outer]);
        let found = judge(&wrapper, &[&wrapper[..], &launcher, &[]].map(process), BootstrapChoice::Auto);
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
        (&["PALS_RANKID=3 PALS_APID=7"], "PALS_RANKID=3"),
        (&["PALS_RANKID=0 PALS_APID=7", MASTER], "PALS_RANKID=0"),
        (&["PALS_RANKID=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"], "PALS_RANKID=2"),
        (&["FLUX_TASK_RANK=0 FLUX_JOB_SIZE=4"], "FLUX_JOB_SIZE=4"),
        (&["FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4", STEP], "FLUX_TASK_RANK=3"),
        (&["ALPS_APP_PE=0"], "ALPS_APP_PE=0"),
        (&["JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=many"], "JSM_NAMESPACE_SIZE=many"),
        (&["PET_NNODES=2"], "PET_NNODES=2"),
        (&["PET_NNODES=1:4 PET_NODE_RANK=0 RANK=0 WORLD_SIZE=1", MASTER], "PET_NNODES=1:4"),
        (&["PMI_FD=live PMI_RANK=0 PMI_SIZE=1 WORLD_SIZE=2", MASTER], "WORLD_SIZE=2"),
    ];
    for (own, cause) in cases {
        let message = detect(own).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("=local"), "{message}");
    }
}

#[test]
fn the_setting_overrides_the_order() {
    let all = [TORCHRUN, HYDRA, PMIX, STEP];
    assert_eq!(judge(&all, &[], BootstrapChoice::Local).unwrap(), Launcher::None);
    assert_eq!(judge(&all, &[], BootstrapChoice::Pmix).unwrap(), Launcher::Pmix);
    assert_eq!(judge(&all, &[], BootstrapChoice::Pmi).unwrap(), Launcher::Pmi);
    assert_eq!(judge(&all, &[], BootstrapChoice::Tcp).unwrap(), BY_TORCHRUN);
    assert_eq!(judge(&all[1..], &[], BootstrapChoice::Tcp).unwrap(), BY_SLURM);
    assert!(judge(&[PMIX], &[], BootstrapChoice::Tcp).is_err());
    assert!(judge(&["local", PMIX], &[], BootstrapChoice::Pmix).is_err());
}

#[test]
fn a_launcher_without_a_store_is_joined_where_its_variables_allow() {
    let cases: &[(&[&str], &Known)] = &[
        (&["FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f2"], &FLUX),
        (&["FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4 PALS_RANKID=1", MASTER], &FLUX),
        (&["PALS_RANKID=1 PALS_APID=7 WORLD_SIZE=2 MASTER_ADDR=n1"], &PALS),
        (&["ALPS_APP_PE=1 WORLD_SIZE=2", MASTER], &APRUN),
        (&["JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2", MASTER], &JSRUN),
        (&["PET_NODE_RANK=1 PET_NNODES=2 PET_MASTER_ADDR=n1 PET_MASTER_PORT=29500"], &PYTORCH_JOB),
    ];
    for (own, expected) in cases {
        for choice in [BootstrapChoice::Auto, BootstrapChoice::Tcp] {
            assert_eq!(judge(own, &[], choice).unwrap(), Launcher::Tcp(expected), "{own:?}");
        }
    }
}

#[test]
fn a_job_of_one_yields_to_torchs_variables() {
    let step =
        "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_NAMESPACE=slurm.pmix.9.0 PMIX_RANK=0";
    for alone in [step, "PMI_FD=live PMI_RANK=0 PMI_SIZE=1"] {
        assert_eq!(detect(&[alone, "RANK=1 WORLD_SIZE=2", MASTER]).unwrap(), BY_TORCHRUN);
        assert_ne!(detect(&[alone, "RANK=0 WORLD_SIZE=1", MASTER]).unwrap(), BY_TORCHRUN);
    }
}

#[test]
fn what_slurm_passes_on_from_another_job_is_ignored() {
    let (pmix, pmi) =
        ("PMIX_NAMESPACE=slurm.pmix.8.1 PMIX_RANK=0", "PMI_FD=11 PMI_JOBID=8.1 PMI_RANK=0 PMI_SIZE=3");
    for inherited in [pmix, pmi, PMIX] {
        let own = [STEP, "SLURM_STEP_ID=1", inherited];
        let below = |step| judge(&own, &[process(&own), slurmstepd(step)], BootstrapChoice::Auto).unwrap();
        assert_eq!(below("9.1"), BY_SLURM, "{inherited}");
        let own = [BATCH, "SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=3", inherited];
        let found = judge(&own, &[slurmstepd("9.batch")], BootstrapChoice::Auto);
        assert_eq!(found.unwrap(), Launcher::None, "{inherited}");
    }
    let inner = judge(&[STEP, PMIX], &[process(&[STEP]), slurmstepd("9.1")], BootstrapChoice::Auto);
    assert_eq!(inner.unwrap(), Launcher::Pmix);
    let parts = |second| format!("SLURM_JOB_ID_HET_GROUP_0=8 SLURM_JOB_ID_HET_GROUP_1={second}");
    assert_eq!(detect(&[STEP, pmix, &parts(9)]).unwrap(), Launcher::Pmix);
    assert_eq!(detect(&[STEP, pmix, &parts(7)]).unwrap(), BY_SLURM);
}
