//! The fuzz target `frames`: any frames from two peers, to a rank that sends, receives and gives up
//! meanwhile. No frame may make it panic, or touch memory that is not lent at that moment.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use comm_fuzz::{Input, Part, Seed};

use crate::api::team::Team;
use crate::base::copy::Copier;
use crate::base::exit_state::{Exit, ExitState};
use crate::base::label::{Lane, TransferId};
use crate::base::settings::{Choice, Settings};
use crate::base::system::lock;
use crate::group::job::Job;
use crate::net::scripted::{Event, Scripted, State};
use crate::net::{Frame, LONGEST_WHOLE, Network, Owner, Token};
use crate::p2p::Filter;
use crate::seam::link::Links;
use crate::shm::Node;

const WINDOW: u64 = 1;
const WINDOW_LEN: usize = 200;

/// The steps of a script, each followed by a peer and what else it needs.
const FRAME: u64 = 0;
const SETTLE: u64 = 1;
const LOSE: u64 = 2;
const RECEIVE: u64 = 3;
const SEND: u64 = 4;
const GET: u64 = 5;
const GIVE_UP: u64 = 6;
const STEPS: usize = 7;

/// Memory of the rank's. AddressSanitizer sees any stray access; without it, the margins show a near miss.
struct Buffer(Vec<u64>, usize);

const MARGIN: usize = if cfg!(unicomm_sanitize) { 0 } else { 64 };

impl Buffer {
    fn new(len: usize) -> Self {
        Self(vec![0; (len + 2 * MARGIN).div_ceil(8)], len)
    }

    fn memory(&mut self) -> NonNull<[u8]> {
        let start = self.0.as_mut_ptr().cast::<u8>().wrapping_add(MARGIN);
        NonNull::slice_from_raw_parts(NonNull::new(start).unwrap(), self.1)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let bytes: &[u8] = bytemuck::cast_slice(&self.0);
        let is_intact = bytes[..MARGIN].iter().chain(&bytes[MARGIN + self.1..]).all(|&byte| byte == 0);
        assert!(is_intact, "a write went past a buffer of {} bytes", self.1);
    }
}

#[derive(Clone, Copy)]
enum Pending {
    Transfer(TransferId),
    Get(Token),
}

/// Rank 0 of three, each on a node of its own.
struct Rank {
    /// It ends first, and takes back what it has lent of the following.
    team: Team,
    pending: Vec<(Pending, Buffer)>,
    _window: Buffer,
    link: Arc<Mutex<State>>,
}

impl Rank {
    fn new() -> Self {
        let (node, link) = (Arc::new(Node::create(3).unwrap()), Arc::<Mutex<State>>::default());
        let settings =
            Settings { ring_size: Some(64 << 10), non_temporal: Choice::Off, ..Settings::default() };
        node.register(0, &settings).unwrap();
        let nodes = (0..3).map(|rank| vec![[rank, 1, 1]]).collect();
        let links = Links { link: Box::new(Scripted(link.clone())), lifelines: None, nodes };
        let network = Network::new(links, node.clone(), 0, 3).unwrap();
        let job = Job::new((node, Some(network)), 0, settings, Arc::default()).unwrap();
        let team = super::start::world(&job, 3).unwrap();
        let mut window = Buffer::new(WINDOW_LEN);
        network_of(&team).lock().open_window(0, WINDOW, Arc::new(()), window.memory(), Copier::cached());
        network_of(&team).lock().start_detector();
        Self { team, pending: Vec::new(), _window: window, link }
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let (step, peer, group) = (input.below(STEPS) as u64, 1 + input.below(2), self.team.group());
        let (mut endpoint, network) = (self.team.state.endpoint(), network_of(&self.team));
        match step {
            FRAME => {
                let (kind, len) = (input.number(), input.number() as usize);
                let mut head = [(); 6].map(|()| input.number());
                head[0] = head[0] << 8 | kind & 0xff;
                lock(&self.link).next = Some(Event::Begin(peer, head, len));
            }
            SETTLE => lock(&self.link).next = Some(Event::Settle),
            LOSE => lock(&self.link).next = Some(Event::Lose(peer)),
            GIVE_UP if self.pending.is_empty() => {}
            GIVE_UP => match self.pending.remove(input.below(self.pending.len())) {
                (Pending::Transfer(id), _buffer) => endpoint.cancel(group, id),
                (Pending::Get(request), _buffer) => network.lock().withdraw(request),
            },
            _ => {
                let mut buffer = Buffer::new(input.below(3 * LONGEST_WHOLE).max(usize::from(step == GET)));
                let (memory, from) = (buffer.memory(), (input.below(2) == 0).then_some(peer));
                let filter = Filter { from, tag: None, lane: Lane::User };
                // SAFETY: the buffer is kept until the call is finished or given up.
                let pending = unsafe {
                    match step {
                        RECEIVE => {
                            Pending::Transfer(endpoint.start_recv(group, memory.as_ptr(), 1, filter, None))
                        }
                        SEND => {
                            let id = endpoint.start_send(group, memory.as_ref(), peer, (0, Lane::User), None);
                            let Ok(Some(id)) = id else { return };
                            Pending::Transfer(id)
                        }
                        _ => Pending::Get(network.lock().get(peer, (WINDOW, 0), memory, Owner::Caller)),
                    }
                };
                self.pending.push((pending, buffer));
            }
        }
        endpoint.progress(group, true);
        self.pending.retain(|&(pending, _)| match pending {
            Pending::Transfer(id) => endpoint.is_done(id).then(|| endpoint.finish(id)).is_none(),
            Pending::Get(request) => !network.lock().collect(request),
        });
    }
}

fn network_of(team: &Team) -> &Network {
    team.group().job.network.as_ref().unwrap()
}

/// Says whether no peer was cut off and every call has finished.
fn script(mut input: Input<'_>) -> bool {
    let mut rank = Rank::new();
    while !input.is_empty() && rank.team.group().check().is_ok() {
        rank.step(&mut input);
    }
    assert!(rank.team.group().departures().all(|(_, departure)| departure.rank < 3));
    let is_accepted = rank.pending.is_empty() && lock(&rank.link).lost.is_empty();

    // A team that has ended follows no pointer of its transfers, whatever still arrives.
    rank.team.group().end(ExitState::Left);
    rank.pending.retain(|(pending, _)| matches!(pending, Pending::Get(_)));
    lock(&rank.link).next = Some(Event::Settle);
    network_of(&rank.team).lock().poll(None);
    is_accepted
}

fn seeds() -> Vec<Vec<u8>> {
    let frame = |frame: Frame, len: usize| {
        let [first, rest @ ..] = frame.encode();
        [&[FRAME, 0, first & 0xff, len as u64, first >> 8], &rest[..]].concat()
    };
    let call = |step, len: usize| vec![step, 0, len as u64, 0];
    let (team, from, tag, window, request, add) = (0, 1, 0, WINDOW, 1, 8 << 8 | 3);
    let (whole, long) = (Frame::Whole { team, from, tag, matched: 9 }, LONGEST_WHOLE + 1);
    let offer = frame(Frame::Offer { team, from, tag, len: 50, transfer: 0 }, 0);
    let signal =
        Frame::PutSignal { update: add, window, offset: 0, flag_window: window, flag_offset: 192, value: 1 };
    let exit = Exit::new(1, ExitState::Left).pack();
    let scripts = [
        vec![call(RECEIVE, 40), frame(whole, 40), frame(whole, 30), call(RECEIVE, 20)],
        vec![call(RECEIVE, 40), frame(whole, 40), vec![SETTLE, 0], call(RECEIVE, 9), vec![GIVE_UP, 0, 0]],
        vec![
            call(RECEIVE, 50),
            offer.clone(),
            frame(Frame::Data { request }, 20),
            frame(Frame::Data { request }, 30),
        ],
        vec![call(RECEIVE, 50), offer, frame(Frame::Cut { request }, 0)],
        vec![call(SEND, 9), frame(Frame::Credit { team, from, matched: 89 }, 0)],
        vec![call(SEND, long), frame(Frame::Accept { team, from, transfer: 0, request }, 0)],
        vec![call(SEND, long), frame(Frame::Release { team, from, transfer: 0 }, 0)],
        vec![call(GET, 16), frame(Frame::Data { request }, 16), frame(Frame::Flushed { writes: 1 }, 0)],
        vec![
            call(GET, 16),
            frame(Frame::Data { request }, 8),
            vec![GIVE_UP, 0, 0],
            frame(Frame::Data { request }, 8),
        ],
        vec![
            frame(Frame::Put { window, offset: 190 }, 10),
            frame(signal, 8),
            frame(Frame::Flush { writes: 2 }, 0),
        ],
        vec![frame(Frame::PutStrided { window, offset: 0, element: 8, stride: 96 }, 24)],
        vec![frame(Frame::Get { request, window, offset: 100, len: 100 }, 0)],
        vec![frame(Frame::GetStrided { request, window, offset: 0, element: 8, stride: 96, count: 3 }, 0)],
        vec![frame(Frame::Atomic { request, window, offset: 192, update: add, value: 1, expected: 0 }, 0)],
        vec![frame(Frame::Watch { team: 5 }, 0), frame(Frame::Depart { team, cause: 2, exit_state: 2 }, 0)],
        vec![frame(Frame::Exits {}, 16), frame(Frame::Farewell { exit }, 0)],
        vec![frame(Frame::Alarm { team, kind: 0, exit }, 0), frame(Frame::Vote { team, number: 0 }, 80)],
        vec![
            frame(Frame::Inquire { to: 0, from, inquiry: 1, team, purpose: 1 }, 0),
            frame(Frame::Deadlock { to: 2 }, 0),
        ],
        vec![frame(Frame::AskKey { window }, 0), frame(Frame::Key { window }, 12)],
    ];
    scripts.map(|steps| Seed::default().numbers(&steps.concat()).numbers(&[SETTLE, 0]).rest([])).into()
}

#[test]
fn frames() {
    comm_fuzz::run(&[Part { body: script, seeds: seeds() }]);
}
