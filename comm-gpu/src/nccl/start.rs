//! How a team's ranks decide whether to use NCCL, and start it together.

use std::sync::Once;
use std::time::{Duration, Instant};

use comm_core::internal::agreement::Call;
use comm_core::internal::{Settings, Watch, warn};
use comm_core::{BackendErrorKind, Choice, Error, Op, Result, Team};

use super::raw::ncclUniqueId;
use super::{Communicator, Nccl, Version};
use crate::Device;
use crate::team::agreement::{agree, gather, on_all};

const NEW: Call = Call::NewGpu;

/// The longest time between two rounds in which the ranks ask each other how far NCCL has come.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

impl Communicator {
    /// Starts NCCL on a team that the back end has made for itself, with the same rank numbers. Collective.
    ///
    /// `obstacle` is this rank's reason why NCCL cannot be used. All ranks get `None` if any has one, or lacks the
    /// library, or cannot start it. They get an error instead if any rank's settings ask for NCCL. Naming a library
    /// asks for it wherever there is no obstacle.
    pub fn connect(
        team: &Team,
        device: &Device,
        settings: &Settings,
        obstacle: Option<&str>,
    ) -> Result<Option<Self>> {
        let name = Nccl::name_for(device.vendor());
        let obstacle = obstacle.or((settings.gpu_nccl == Choice::Off).then_some("it is off on this rank"));
        let mine = [obstacle.is_some(), settings.gpu_nccl == Choice::On, Nccl::is_asked_for(settings)];
        let mut on_any = mine.map(u8::from);
        team.all_reduce(&mut on_any, Op::Or)?;
        let [has_obstacle, is_on, is_asked_for] = on_any.map(|flag| flag != 0);
        if has_obstacle {
            let refuse = |why| Err(unusable(name, format!("UNICOMM_GPU_NCCL=on asks for {name}, but {why}")));
            return if is_on { agree(team, NEW, obstacle.map_or(Ok(None), refuse)) } else { Ok(None) };
        }

        let found = Nccl::find(device.driver(), settings);
        if !is_asked_for && on_all(team, found.is_err())? {
            return Ok(None);
        }
        let watch = Watch::new(team);
        match agree(team, NEW, found).and_then(|nccl| start(team, &watch, device, nccl)) {
            Err(error) if !is_asked_for && watch.check().is_ok() => {
                static WARNED: Once = Once::new();
                let advice = "UNICOMM_GPU_NCCL=off does that with no warning";
                if team.rank() == 0 {
                    WARNED.call_once(|| {
                        warn(format!(
                            "GPU data goes between nodes through the hosts ({advice}), because {error}"
                        ))
                    });
                }
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

fn unusable(name: &'static str, detail: String) -> Error {
    Error::backend(name, BackendErrorKind::Unsupported, 0, detail)
}

/// Succeeds on all ranks or on none.
fn start(team: &Team, watch: &Watch, device: &Device, nccl: Nccl) -> Result<Communicator> {
    let (mut id, mut first) = (ncclUniqueId([0; 128]), [device.vendor() as i32, nccl.version.0]);
    team.broadcast(&mut first, 0)?;
    let prepared = if first != [device.vendor() as i32, nccl.version.0] {
        let detail = format!(
            "rank {} has {nccl}, and rank 0 another library, of version {}",
            team.rank(),
            Version(first[1])
        );
        Err(unusable(nccl.name, detail))
    } else if std::env::var_os("NCCL_COMM_BLOCKING").is_some_and(|value| value == "1") {
        Err(unusable(
            nccl.name,
            "NCCL_COMM_BLOCKING=1 would make a lost rank hang the others; unset it".into(),
        ))
    } else if team.rank() == 0 {
        // SAFETY: it writes one id.
        let make =
            |_current| nccl.is_done("ncclGetUniqueId", unsafe { (nccl.calls.ncclGetUniqueId)(&mut id) });
        device.enter().and_then(make).map(drop)
    } else {
        Ok(())
    };
    agree(team, NEW, prepared)?;
    team.broadcast(&mut id.0, 0)?;
    let communicator = agree(team, NEW, Communicator::begin(nccl, device, id, team.rank(), team.size()))?;

    // NCCL waits for ever for a rank that has died or failed. These rounds find both.
    let (began, mut long_wait) = (Instant::now(), watch.long_wait("the start of NCCL"));
    loop {
        let is_ready = agree(team, NEW, communicator.is_ready("the start"))?;
        let all = gather(team, u8::from(is_ready))?;
        if !all.contains(&0) {
            return Ok(communicator);
        }
        let missing = (0..team.size()).filter(|&rank| all[rank] == 0 && rank != team.rank());
        long_wait.watch(began.elapsed(), missing.collect()).inspect_err(|error| watch.fail(error.clone()))?;
        std::thread::sleep(LONGEST_SLEEP.min(began.elapsed() / 8));
    }
}
