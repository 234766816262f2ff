//! Launches in which ranks could miss each other, run as jobs of one, or let a stranger in.

use anyhow::Result;

use super::Tester;
use super::case::Case;
use super::launcher::{Launcher, Placement};
use super::table::{Label, Verdict};
use crate::setup::Source::{Conda, Debian};
use crate::workspace;

/// What every script begins with. `on NODE NAME=value... COMMAND` runs a rank of a job of two there.
const PRELUDE: &str = r#"set -e
on() {
  node=$1; shift
  /run/cluster/rsh $node env WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=n1 MASTER_PORT=29500 "${*@Q}"
}
fails() { if "$@"; then return 1; fi; }
"#;

/// A script for the private cluster, in which `$RANK_PROGRAM` joins the job and prints its place.
pub(super) struct Run {
    name: &'static str,
    /// What has to be installed.
    launcher: Launcher,
    script: &'static str,
    /// Each text, and how often it must be printed.
    expected: &'static [(&'static str, usize)],
}

const TWO_NODES: &[(&str, usize)] = &[(" of 2 on 2 nodes", 2)];

pub(super) fn plan(full: bool) -> Vec<Run> {
    let run = |name, launcher, expected, script| Run { name, launcher, script, expected };
    let by_hand = |name, expected, script| run(name, Launcher::TorchrunVariables, expected, script);
    let slurm = |name, expected, script| run(name, Launcher::Slurm("none"), expected, script);
    let mut runs = vec![
        by_hand(
            "stranger",
            &[(" of 2 on 2 nodes", 2), ("its secret differs", 3), ("its mode is 0640", 1)],
            "on n1 RANK=0 $RANK_PROGRAM & mkdir /run/other
             fails on n2 RANK=1 HOME=/run/other $RANK_PROGRAM
             fails on n2 RANK=0 WORLD_SIZE=3 HOME=/run/other $RANK_PROGRAM
             fails on n2 RANK=1 UNICOMM_SECRET=off $RANK_PROGRAM
             chmod g+r ~/.unicomm-key; fails on n2 RANK=1 $RANK_PROGRAM; chmod g-r ~/.unicomm-key
             on n2 RANK=1 $RANK_PROGRAM; wait $!",
        ),
        by_hand(
            "no-home",
            &[(" of 2 on 2 nodes", 6), ("set UNICOMM_SECRET", 1)],
            "export HOME=/nowhere
             for secret in UNICOMM_SECRET=words UNICOMM_SECRET=off PMI_SHARED_SECRET=771; do
               on n1 RANK=0 $secret $RANK_PROGRAM &
               [ $secret != UNICOMM_SECRET=off ] || fails on n2 RANK=1 $RANK_PROGRAM
               on n2 RANK=1 $secret $RANK_PROGRAM; wait $!
             done",
        ),
        by_hand(
            "master-is-localhost",
            TWO_NODES,
            "on n1 RANK=0 MASTER_ADDR=localhost $RANK_PROGRAM & on n2 RANK=1 $RANK_PROGRAM; wait $!",
        ),
        by_hand(
            "rank-0-elsewhere",
            &[(" of 2 on 2 nodes", 4)],
            "for more in UNICOMM_SECRET=words TORCHELASTIC_USE_AGENT_STORE=True; do
               on n2 RANK=0 $more $RANK_PROGRAM & on n1 RANK=1 $more $RANK_PROGRAM; wait $!
             done",
        ),
        by_hand(
            "excluded-interfaces",
            &[("matches a serial run", 1)],
            "export UNICOMM_INTERFACE=^lo,docker0 UNICOMM_LINK=tcp
             on n1 RANK=0 $HEAT & on n2 RANK=1 $HEAT; wait $!",
        ),
        slurm(
            "arbitrary",
            &[(" of 3 on 2 nodes", 3)],
            "printf 'n2\\nn1\\nn2\\n' >/run/hosts; SLURM_HOSTFILE=/run/hosts srun -m arbitrary -n3 $RANK_PROGRAM",
        ),
        slurm(
            "one-task-steps",
            TWO_NODES,
            "export WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=29500
             RANK=0 srun --mpi=pmix -n1 -w n1 $RANK_PROGRAM & RANK=1 srun --mpi=pmi2 -n1 -w n2 $RANK_PROGRAM; wait $!",
        ),
        run(
            "one-rank-prteruns",
            Launcher::OpenMpi(Conda),
            &[(" of 2 on 1 nodes", 2)],
            "export WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500; mkdir /run/second
             RANK=0 $PRTERUN -n 1 $RANK_PROGRAM & RANK=1 TMPDIR=/run/second $PRTERUN -n 1 $RANK_PROGRAM; wait $!",
        ),
        run(
            "libmpi-under-prterun",
            Launcher::OpenMpi(Conda),
            &[("on 2 ranks", 1), ("on 1 rank", 1), ("refused", 1)],
            "export UNICOMM_LINK=mpi; $PRTERUN -n 2 $HEAT; $PRTERUN -n 1 $HEAT
             UNICOMM_LIBMPI=libmpich.so.12 fails $PRTERUN -n 2 $HEAT >/run/log 2>&1
             grep -q 'does not belong to the launcher' /run/log && echo refused",
        ),
    ];
    // These wait for Slurm's scheduler.
    let queued = [
        slurm(
            "heterogeneous",
            &[(" of 3 on 2 nodes", 9)],
            // Slurm 22.05's PMIx plugin mixes up nodes that are out of order, for any program.
            "srun --mpi=pmix -w n1 -n1 $RANK_PROGRAM : -w n2 -n2 $RANK_PROGRAM
             for plugin in none pmi2; do
               srun --mpi=$plugin -w n2 -n1 $RANK_PROGRAM : -w n1 -n2 $RANK_PROGRAM
             done",
        ),
        slurm(
            "inherited-through-sbatch",
            &[(" of 2 on 2 nodes", 4), (" of 1 on 1 nodes", 2)],
            r#"printf '#!/bin/sh\n%s\n' "$RANK_PROGRAM && srun --mpi=none $RANK_PROGRAM" >/run/script
             for plugin in pmix pmi2; do
               srun --mpi=$plugin -N1 -n3 sh -c '[ $SLURM_PROCID != 0 ] || sbatch -W -o /run/log -N2 -n2 /run/script'
               cat /run/log
             done"#,
        ),
    ];
    runs.extend(queued.into_iter().filter(|_| full));
    runs
}

impl Run {
    pub(super) fn label(&self) -> Label {
        [self.launcher.name(), String::new(), format!("start-{}", self.name)]
    }
}

impl Tester<'_> {
    pub(super) fn start(&self, run: &Run, label: &Label) -> Result<Verdict> {
        let placement = Placement::Halves(2);
        let mpich = (run.name == "libmpi-under-prterun").then_some(Launcher::Hydra(Debian));
        for launcher in [&run.launcher].into_iter().chain(&mpich) {
            if let Some(skip) = launcher.obstacle(placement)? {
                return Ok(Verdict::Skipped(skip));
            }
        }
        // The scripts split these at spaces, so each is a script in the cluster's own directory.
        let prterun = workspace::environment("ompi5")?.join("bin/prterun");
        let mut script = PRELUDE.to_owned();
        for (name, words) in [
            ("RANK_PROGRAM", Case::Bootstrap("join").words(&self.programs, 2, 0)),
            ("HEAT", Case::Heat.words(&self.programs, 2, 0)),
            (
                "PRTERUN",
                [&prterun.to_string_lossy(), "--allow-run-as-root", "--map-by", ":oversubscribe"]
                    .map(String::from)
                    .into(),
            ),
        ] {
            let wrapper = format!("#!/bin/sh\nexec env {} \"$@\"", shell_words::join(words));
            let wrapper = shell_words::quote(&wrapper);
            script += &format!("{name}=/run/{name}; printf '%s\\n' {wrapper} >${name}; chmod +x ${name}\n");
        }
        let mut words = run.launcher.surroundings(placement);
        words.extend(["bash".to_owned(), "-c".to_owned(), script + run.script]);
        self.observe(&words, Case::Heat.deadline(), label, |status, output| {
            let wrong = run.expected.iter().find(|&&(text, times)| output.matches(text).count() != times);
            match wrong {
                _ if !status.success() => Err(format!("it ended with {status}")),
                Some((text, times)) => Err(format!("{text:?} was not printed {times} times")),
                None => Ok(()),
            }
        })
    }
}
