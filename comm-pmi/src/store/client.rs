//! A rank's side of the store, which is the `Bootstrap` of the local launcher and of TCP rendezvous.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use comm_core::internal::{Bootstrap, Settings, warn};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};

use super::frame::{Broken, Failure, Message, Reader, send_some};
use super::{Values, describe_abort, describe_ranks};
use crate::support::{earliest, exit_status, poll_until, spawn};

/// How long a server gets to answer what needs no other rank.
const ANSWER_TIME: Duration = Duration::from_secs(2);

/// Who a client is, and who serves it.
pub(crate) struct Identity {
    pub(crate) name: &'static str,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) job_id: String,
    /// The server, as messages call it.
    pub(crate) server: String,
    /// The rank that is lost when the server is, if that is known.
    pub(crate) server_rank: Option<usize>,
}

enum Inbox {
    Direct(Reader),
    /// Filled by the thread that listens for an abort.
    Relayed(Receiver<Result<Message, Broken>>),
}

pub(crate) struct Client {
    identity: Identity,
    socket: Arc<OwnedFd>,
    inbox: Inbox,
    values: Values,
    timeout: Option<Duration>,
    warn_after: Option<Duration>,
    failure: Option<Error>,
    has_blamed: bool,
    /// Whether the server is a launcher that has been told to keep going.
    keeps_going: bool,
    /// Whatever else must last exactly as long as this rank is in the job.
    pub(crate) attachment: Option<Box<dyn Any + Send>>,
}

impl Client {
    pub(crate) fn new(socket: OwnedFd, identity: Identity, settings: &Settings) -> Self {
        Self {
            socket: Arc::new(socket),
            inbox: Inbox::Direct(Reader::new(identity.size)),
            values: Values::new(identity.rank, identity.size),
            identity,
            timeout: settings.timeout,
            warn_after: settings.warn_after,
            failure: None,
            has_blamed: false,
            keeps_going: false,
            attachment: None,
        }
    }

    /// Tells the local launcher that the program handles lost ranks. Only the rank may have been given that setting.
    pub(crate) fn keep_going(&mut self) {
        self.keeps_going = true;
        self.go_on_without(&[]);
    }

    /// Waits for every rank of a job that has no launcher to end it. From here on, a thread ends this
    /// process when any rank aborts.
    pub(crate) fn meet(&mut self, since: Instant, limit: Duration, more_advice: &str) -> Result<()> {
        let (relay, relayed) = mpsc::channel();
        let (socket, mut reader) = (self.socket.clone(), Reader::new(self.identity.size));
        self.inbox = Inbox::Relayed(relayed);
        spawn("unicomm-abort", move || {
            while let Some(next) = read(&mut reader, &socket, None).transpose() {
                if let Ok(Message::Abort { status, .. }) = next {
                    // SAFETY: this has no preconditions. `exit` would run handlers under the other threads.
                    unsafe { libc::_exit(exit_status(status).into()) }
                }
                let is_last = next.is_err();
                if relay.send(next).is_err() || is_last {
                    return;
                }
            }
        })?;
        let advice = format!(
            "check that they started and can reach it, or raise UNICOMM_STARTUP_TIMEOUT{more_advice}"
        );
        self.exchange(&format!("at {}", self.identity.server), since, Some(limit), &advice)
    }

    /// One fence. `place` and `advice` go into its messages.
    fn exchange(&mut self, place: &str, since: Instant, limit: Option<Duration>, advice: &str) -> Result<()> {
        let mut deadline = limit.map(|limit| since + limit);
        let mut warn_at = self.warn_after.map(|after| Instant::now() + after);
        let mut has_given_up = false;
        let batch = self.values.take_batch();
        self.send(&Message::Fence(batch), deadline);
        let rank = self.identity.rank;
        let waited = || format!("rank {rank} waited {:.1?} {place}", since.elapsed());
        loop {
            let wake_at = earliest(deadline, warn_at);
            match self.receive(wake_at).map_err(|broken| self.explain(broken))? {
                Some(Message::Release(collected)) => {
                    let absorbed = self.values.absorb(&collected);
                    return absorbed
                        .ok_or_else(|| self.explain(Broken::Malformed("malformed values".into())));
                }
                Some(Message::Missing(missing)) => {
                    warn(format!("{} for {}, and is still waiting", waited(), describe_ranks(&missing)));
                }
                Some(Message::Failed(Failure::Lost(lost))) => {
                    self.blame(lost);
                    let detail = format!("rank {lost} exited or left the job while rank {rank} needed it");
                    return Err(Error::peer_lost(lost, format!("{detail} {place}; look at its output")));
                }
                Some(Message::Failed(Failure::TimedOut(missing))) => {
                    let detail = match missing.contains(&rank) {
                        true => {
                            format!("the others gave up waiting {place} for {}", describe_ranks(&missing))
                        }
                        false => format!("{}, but {} did not come", waited(), describe_ranks(&missing)),
                    };
                    return Err(Error::timeout(since.elapsed(), missing, format!("{detail}; {advice}")));
                }
                Some(Message::Failed(Failure::Refused(reason))) => return Err(Error::startup(reason)),
                Some(_) => return Err(self.explain(Broken::Malformed("a message out of turn".into()))),
                None if wake_at != deadline => {
                    warn_at = None;
                    self.send(&Message::AskWhoIsMissing, deadline);
                }
                None if has_given_up => {
                    let detail = format!("{}, and {} does not answer", waited(), self.identity.server);
                    let missing = Vec::from_iter(self.identity.server_rank);
                    return Err(Error::timeout(since.elapsed(), missing, detail));
                }
                None => {
                    (has_given_up, warn_at, deadline) = (true, None, Some(Instant::now() + ANSWER_TIME));
                    self.send(&Message::GiveUp, deadline);
                }
            }
        }
    }

    /// A failure is left for the next receive to find, since the server may have said why first.
    fn send(&self, message: &Message, deadline: Option<Instant>) {
        let encoded = message.encode();
        let mut rest = &encoded[..];
        while let Ok(sent) = send_some(&self.socket, rest) {
            rest = &rest[sent..];
            if rest.is_empty() {
                return;
            }
            if !poll_until(&mut [PollFd::new(&self.socket, PollFlags::OUT)], deadline).unwrap_or(false) {
                // Whatever followed half a message would be taken for the rest of it.
                let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
                return;
            }
        }
    }

    /// `None` when the deadline passes.
    fn receive(&mut self, deadline: Option<Instant>) -> Result<Option<Message>, Broken> {
        match &mut self.inbox {
            Inbox::Direct(reader) => read(reader, &self.socket, deadline),
            Inbox::Relayed(relayed) => {
                let left = deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
                match relayed.recv_timeout(left) {
                    Ok(next) => next.map(Some),
                    Err(RecvTimeoutError::Timeout) => Ok(None),
                    Err(RecvTimeoutError::Disconnected) => Err(Broken::Closed),
                }
            }
        }
    }

    fn explain(&self, broken: Broken) -> Error {
        let Identity { rank, server, server_rank, .. } = &self.identity;
        match (broken, server_rank) {
            (Broken::Closed, Some(lost)) => Error::peer_lost(
                *lost,
                format!("rank {rank} lost {server}: rank {lost} has exited or failed"),
            ),
            (Broken::Closed, None) => Error::startup(format!("rank {rank} lost {server}, which has ended")),
            (Broken::Malformed(what), _) => Error::startup(format!(
                "rank {rank} got {what} from {server}; check that both are the same version of unicomm"
            )),
        }
    }
}

fn read(reader: &mut Reader, socket: &OwnedFd, deadline: Option<Instant>) -> Result<Option<Message>, Broken> {
    loop {
        if let Some(message) = reader.next(socket)? {
            return Ok(Some(message));
        }
        if !poll_until(&mut [PollFd::new(socket, PollFlags::IN)], deadline).map_err(|_| Broken::Closed)? {
            return Ok(None);
        }
    }
}

impl Bootstrap for Client {
    fn name(&self) -> &'static str {
        self.identity.name
    }

    fn rank(&self) -> usize {
        self.identity.rank
    }

    fn size(&self) -> usize {
        self.identity.size
    }

    fn job_id(&self) -> &str {
        &self.identity.job_id
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.values.put(key, value)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        self.values.get(rank, key)
    }

    /// Always collects: the values travel in the messages that a fence needs anyway.
    fn fence(&mut self, _collect: bool) -> Result<()> {
        if self.failure.is_none() {
            let advice = "check that every rank joins the job and gets there, or raise UNICOMM_TIMEOUT";
            self.failure =
                self.exchange("at a fence of the bootstrap", Instant::now(), self.timeout, advice).err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn blame(&mut self, rank: usize) {
        if rank < self.identity.size && !std::mem::replace(&mut self.has_blamed, true) {
            self.send(&Message::Blame(rank), Some(Instant::now() + ANSWER_TIME));
        }
    }

    fn go_on_without(&mut self, ranks: &[usize]) {
        if self.keeps_going {
            self.send(&Message::GoOnWithout(ranks.into()), Some(Instant::now() + ANSWER_TIME));
        }
    }

    fn has_launcher(&self) -> bool {
        matches!(self.inbox, Inbox::Direct(_))
    }

    fn abort(&mut self, status: i32, reason: &str) {
        if let Inbox::Relayed(_) = self.inbox {
            warn(describe_abort(self.identity.rank, status, reason));
        }
        let deadline = Some(Instant::now() + ANSWER_TIME);
        self.send(&Message::Abort { status, reason: reason.into() }, deadline);
        // Stay until the job is ended, so that no peer first fails for the loss of this rank.
        while let Ok(Some(_)) = self.receive(deadline) {}
    }

    fn finalize(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Inbox::Relayed(_) = self.inbox {
            // Wakes the thread, which shares the socket.
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        }
    }
}
