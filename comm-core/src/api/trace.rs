//! Beginning and ending the timeline, which all ranks do together.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::api::team::Team;
use crate::base::reduce::Op;
use crate::base::report::warn;
use crate::base::sync::now;
use crate::base::system::lock;
use crate::base::trace_file::TraceFile;
use crate::collective::{Call, Signature};
use crate::group::trace::{CLOSING, OPENING, Output, TraceWriter, Track, Way};
use crate::{Error, Result};

const NAME: &str = "UNICOMM_TRACE";

/// How long rank 0 goes on taking in events after a failure. The others stay as long, or a launcher might end the
/// job before the rank that failed first has said why.
const LAST_CALL: Duration = Duration::from_millis(100);

/// Round trips to rank 0, of which the shortest gives a node's clock.
const PINGS: usize = 16;

impl Team {
    /// The world's first barrier, in which its ranks also agree on whether they are traced, and begin that.
    pub(crate) fn meet_for_init(&self) -> Result<()> {
        let job = &self.group().job;
        match self.collectives().meet(Signature::new(Call::Init).len(job.trace.is_some().into())) {
            Err(Error::Mismatch { .. }) => {
                return Err(Error::setting(NAME, "only some ranks have it; give all ranks the same value"));
            }
            outcome => outcome?,
        }
        job.network.iter().for_each(|network| network.lock().start_detector());
        let (Some(trace), Some(path)) = (&job.trace, &job.settings.trace) else { return Ok(()) };
        let way = match (self.open_trace(path)?, &job.network) {
            (Some(file), _) => Way::File(file),
            (None, network) => Way::ToFirstRank(network.as_ref().map(Arc::downgrade).unwrap_or_default()),
        };
        let [origin, error] = self.compare_clocks()?;
        let track = Track { rank: self.rank(), size: self.size(), origin };
        trace.output.get_or_init(|| Output::new(way, track, error as u64));
        *lock(&job.trace_writer) = Some(TraceWriter::start(trace)?);
        self.reset_statistics();
        Ok(())
    }

    /// Opens the file at rank 0's `path` on the ranks of its node, or fails on all.
    fn open_trace(&self, path: &Path) -> Result<Option<Arc<TraceFile>>> {
        let (job, me) = (&self.group().job, self.rank());
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let first = (me == 0).then(|| TraceFile::open(&path, Some(OPENING)));
        let path = self.collectives().pass_on(Signature::new(Call::Init), path.as_os_str().as_bytes(), 0)?;
        let path = PathBuf::from(OsStr::from_bytes(&path));
        let opened = first.or_else(|| job.is_on_node(0).then(|| TraceFile::open(&path, None))).transpose();
        let opened = opened
            .map_err(|cause| Error::setting(NAME, format!("rank {me} cannot write to {path:?}: {cause}")));
        let file = self.collectives().agree(Signature::new(Call::Init), opened)?.map(Arc::new);
        if let (0, Some(network)) = (me, &job.network) {
            network.lock().receive_traces(file.clone());
        }
        Ok(file)
    }

    /// What this node's clock showed when rank 0 began the timeline, and by how much that can be wrong.
    fn compare_clocks(&self) -> Result<[i64; 2]> {
        let (topology, clock) = (self.topology(), || now() as i64);
        let (mut best, mut theirs) = ([clock(), 0], [0]);
        if self.rank() == 0 {
            let firsts = (0..topology.node_count()).map(|node| topology.ranks_on(node)[0]);
            for rank in firsts.filter(|&rank| rank != 0).flat_map(|rank| [rank; PINGS]) {
                self.recv::<u8>(&mut [], rank, 0)?;
                self.send(&[clock() - best[0]], rank, 0)?;
            }
        } else if self.rank() == topology.neighbours()[0] {
            best[1] = i64::MAX;
            for _ in 0..PINGS {
                let sent = clock();
                self.send::<u8>(&[], 0, 0)?;
                self.recv(&mut theirs, 0, 0)?;
                let half = (clock() - sent) / 2;
                if half < best[1] {
                    best = [(sent + half).saturating_sub(theirs[0]), half];
                }
            }
        }
        Ok(self.collectives().tell_all(Signature::new(Call::Init), best)?[topology.neighbours()[0]])
    }

    /// Once the world has ended without being finalized: gives ranks on other nodes a moment to learn of that, and
    /// to send the calls that led up to it.
    pub(crate) fn take_in_last_events(&self) {
        let job = &self.group().job;
        if job.network.is_some() && lock(&job.trace_writer).is_some() {
            std::thread::sleep(LAST_CALL);
        }
    }

    /// Once the world has been finalized: gets every rank's last events into the file, and closes it.
    pub(crate) fn finish_trace(&self) -> Result<()> {
        let (group, job) = (self.group(), &self.group().job);
        let Some((trace, output)) = job.trace.as_ref().and_then(|trace| Some((trace, trace.output.get()?)))
        else {
            return Ok(());
        };
        drop(lock(&job.trace_writer).take());
        trace.end();
        self.access().flush_ranks("finalize", group.is_remote(0).then_some((group, 0)).into_iter())?;
        let mut dropped = [lock(&trace.buffer).dropped];
        self.collectives().all_reduce(Signature::new(Call::Finalize).closing(), &mut dropped, Op::Sum)?;
        if let (0, Way::File(file)) = (self.rank(), &output.way) {
            file.append(CLOSING.as_bytes());
            if let dropped @ 1.. = dropped[0] {
                warn(format_args!("the trace lacks {dropped} calls; it says where and why"));
            }
        }
        Ok(())
    }
}
