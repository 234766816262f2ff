//! Joins descriptors of the launcher to descriptors of an agent, over one connection.
//!
//! Each pair is a channel, with a window of its own. So a reader of the output that stalls holds up the ranks
//! that write, as on one machine, but neither the store nor a signal.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::connection::{Connection, Kind, Message};

/// The most bytes of a channel that are on their way.
const WINDOW: usize = 128 << 10;

/// The most that is taken from a descriptor whose writer has ended. One outside the job might go on for ever.
const LAST_BYTES: usize = 4 << 20;

/// The channel of rank 0's standard input.
pub(super) const INPUT: u32 = u32::MAX;

/// The channel of a rank's connection to the store, for `which` zero, and then those of its streams.
pub(super) fn channel_of(index: usize, which: usize) -> u32 {
    (index * 3 + which) as u32
}

struct Channel {
    descriptor: OwnedFd,
    is_read: bool,
    /// How much more the other end has room for.
    credit: usize,
    unwritten: Vec<u8>,
    /// Whether the other end has closed, so that this one does once all is written.
    is_closing: bool,
}

pub(super) struct Tunnel {
    pub(super) connection: Connection,
    channels: BTreeMap<u32, Channel>,
}

/// The descriptors that a poll found ready, in ascending order.
pub(super) fn ready_among(watched: Vec<PollFd<'_>>) -> Vec<RawFd> {
    let ready = watched.iter().filter(|entry| !entry.revents().is_empty());
    let mut ready = Vec::from_iter(ready.map(|entry| entry.as_fd().as_raw_fd()));
    ready.sort_unstable();
    ready
}

impl Tunnel {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, channels: BTreeMap::new() }
    }

    /// What comes for the channel is written to `descriptor`. If it `is_read`, what it gives is sent.
    pub(super) fn open(&mut self, number: u32, descriptor: OwnedFd, is_read: bool) -> io::Result<()> {
        rustix::fs::fcntl_setfl(&descriptor, OFlags::NONBLOCK)?;
        let channel =
            Channel { descriptor, is_read, credit: WINDOW, unwritten: Vec::new(), is_closing: false };
        self.channels.insert(number, channel);
        Ok(())
    }

    pub(super) fn is_written(&self, number: u32) -> bool {
        self.channels.get(&number).is_none_or(|channel| channel.unwritten.is_empty())
    }

    pub(super) fn has_channels(&self) -> bool {
        !self.channels.is_empty()
    }

    /// Closes every channel once it has written what it holds.
    pub(super) fn wind_up(&mut self) {
        self.channels.values_mut().for_each(|channel| channel.is_closing = true);
        self.channels.retain(|_, channel| !channel.unwritten.is_empty());
    }

    /// Adds what to wait for before the next [`pump`](Self::pump).
    pub(super) fn watch<'a>(&'a self, watched: &mut Vec<PollFd<'a>>) {
        self.connection.watch(watched);
        for channel in self.channels.values() {
            let mut when = PollFlags::empty();
            when.set(PollFlags::IN, channel.is_read && channel.credit > 0 && !channel.is_closing);
            when.set(PollFlags::OUT, !channel.unwritten.is_empty());
            watched.extend((!when.is_empty()).then(|| PollFd::new(&channel.descriptor, when)));
        }
    }

    /// Moves what can be moved, and returns the messages that are not about channels.
    pub(super) fn pump(&mut self, ready: &[RawFd]) -> Vec<Message> {
        self.channels.retain(|&number, channel| {
            ready.binary_search(&channel.descriptor.as_raw_fd()).is_err()
                || channel.pump(number, &mut self.connection)
        });
        self.connection.pump();
        let mut others = Vec::new();
        while let Some(message) = self.connection.next() {
            match (message.kind, self.channels.get_mut(&message.number)) {
                (Kind::Data, Some(channel)) => channel.unwritten.extend(message.body),
                (Kind::Credit, Some(channel)) => channel.credit += message.body_number() as usize,
                (Kind::Close, Some(channel)) if channel.unwritten.is_empty() => {
                    drop(self.channels.remove(&message.number))
                }
                (Kind::Close, Some(channel)) => channel.is_closing = true,
                (Kind::Data | Kind::Credit | Kind::Close, None) => {}
                _ => others.push(message),
            }
        }
        others
    }

    /// Sends what is left in a channel whose writer has ended, whatever the window, and closes it.
    pub(super) fn empty(&mut self, number: u32) {
        let Some(mut channel) = self.channels.remove(&number) else { return };
        channel.credit = LAST_BYTES;
        while let Ok(1..) = channel.read(number, &mut self.connection) {}
        self.connection.send(Kind::Close, number, &[]);
    }

    pub(super) fn empty_all(&mut self) {
        while let Some((&number, _)) = self.channels.first_key_value() {
            self.empty(number);
        }
    }
}

impl Channel {
    /// Says whether the channel is still open.
    fn pump(&mut self, number: u32, connection: &mut Connection) -> bool {
        let is_open = self.write(number, connection).is_ok() && self.read(number, connection).is_ok();
        if !is_open {
            connection.send(Kind::Close, number, &[]);
        }
        is_open && !(self.is_closing && self.unwritten.is_empty())
    }

    fn write(&mut self, number: u32, connection: &mut Connection) -> Result<(), ()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let written = match rustix::io::write(&self.descriptor, &self.unwritten) {
            Ok(written) => written,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            // A socket may still hold something to read, and ends after that.
            Err(_) if self.is_read => self.unwritten.len(),
            Err(_) => return Err(()),
        };
        self.unwritten.drain(..written);
        connection.send(Kind::Credit, number, &(written as u32).to_le_bytes());
        Ok(())
    }

    /// Says how many bytes it has sent. The error is the descriptor's end.
    fn read(&mut self, number: u32, connection: &mut Connection) -> Result<usize, ()> {
        if !self.is_read || self.credit == 0 || self.is_closing {
            return Ok(0);
        }
        let mut buffer = [0; 32 << 10];
        let room = self.credit.min(buffer.len());
        match rustix::io::read(&self.descriptor, &mut buffer[..room]) {
            Ok(len @ 1..) => {
                connection.send(Kind::Data, number, &buffer[..len]);
                self.credit -= len;
                Ok(len)
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            _ => Err(()),
        }
    }
}
