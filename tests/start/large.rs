//! One real rank of a job of 1,000 nodes of 256 ranks, whose launcher and other ranks are made up.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use comm_backend::{Census, ReadSettings, join};
use comm_core::internal::{Bootstrap, Origin, Settings, WireUp};
use unicomm::{Error, Result};

const NODES: usize = 1000;
const RANKS_ON_NODE: usize = 256;
/// The real rank is rank 0, and has one more node to itself.
const SIZE: usize = 1 + NODES * RANKS_ON_NODE;

const KEY: &str = "unicomm-address";

#[derive(Default)]
struct Store {
    values: HashMap<(usize, String), Vec<u8>>,
    /// What each rank that has put nothing has under [`KEY`].
    usual: Vec<u8>,
    /// Who has fetched, and how many bytes.
    gets: Vec<(usize, usize)>,
    /// Whether it has forgotten the made-up ranks, as a launcher may those that have ended.
    is_forgetful: bool,
}

/// Its fences wait for nobody, so the test runs the ranks in an order in which each finds what it needs.
struct MadeUp(usize, Arc<Mutex<Store>>);

impl Bootstrap for MadeUp {
    fn name(&self) -> &'static str {
        "made up"
    }
    fn rank(&self) -> usize {
        self.0
    }
    fn size(&self) -> usize {
        SIZE
    }
    fn job_id(&self) -> &str {
        "made up"
    }
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.1.lock().unwrap().values.insert((self.0, key.into()), value.into());
        Ok(())
    }
    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        let store = &mut *self.1.lock().unwrap();
        let usual = (key == KEY).then_some(&store.usual);
        let value = store
            .values
            .get(&(rank, key.into()))
            .or(usual)
            .filter(|_| key != KEY || rank == 0 || !store.is_forgetful);
        store.gets.push((self.0, value.map_or(0, Vec::len)));
        value.cloned().ok_or_else(|| Error::key_not_found(rank, key))
    }
    fn fence(&mut self, _: bool) -> Result<()> {
        Ok(())
    }
    fn abort(&mut self, _: i32, _: &str) {}
    fn finalize(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

fn settings() -> Settings {
    let mut settings = Settings { timeout: Some(Duration::from_secs(60)), ..Settings::default() };
    for (name, value) in [("UNICOMM_INTERFACE", "lo"), ("UNICOMM_RING_SIZE", "64k")] {
        settings.set(name, value, Origin::Code).unwrap();
    }
    settings
}

/// The store once each made-up node's lowest rank has had its turn. `place` gives the rank in a place on a node.
fn store_of(place: fn(usize, usize) -> usize, odd: Option<(usize, &[u8])>) -> Arc<Mutex<Store>> {
    // Every made-up rank has the address of a link on loopback that has ended.
    let wire_up = WireUp { rank: 1, size: SIZE, secret: &[0; 32], settings: &settings() };
    let address = comm_net::internal::open_tcp(&wire_up).unwrap().address();
    let values = odd.map(|(rank, value)| ((rank, KEY.into()), value.into())).into_iter().collect();
    let store =
        Arc::new(Mutex::new(Store { usual: [b"tcp \0", &address[..]].concat(), values, ..Store::default() }));
    for node in 0..NODES {
        let ranks = Vec::from_iter((0..RANKS_ON_NODE).map(|local_rank| 1 + place(node, local_rank)));
        let ended = Census::new(&mut MadeUp(ranks[0], store.clone()), &ranks).take(KEY, "tcp ", &address);
        assert!(matches!(ended, Err(Error::KeyNotFound { rank: 0, .. })), "rank 0 has not had its turn");
        assert_eq!(std::mem::take(&mut store.lock().unwrap().gets).len(), RANKS_ON_NODE + 1);
    }
    store
}

fn fail_to_join(store: &Arc<Mutex<Store>>) -> Error {
    let open = |wire_up: &WireUp<'_>, _: &mut Census<'_>| comm_net::internal::open_tcp(wire_up);
    join(Box::new(MadeUp(0, store.clone())), 0, settings(), open).unwrap_err()
}

fn in_blocks(node: usize, local_rank: usize) -> usize {
    node * RANKS_ON_NODE + local_rank
}

#[test]
fn a_rank_of_a_large_job_fetches_little() {
    for place in [in_blocks, |node, local_rank| local_rank * NODES + node] {
        let store = store_of(place, None);
        // It gets as far as the first collective, in which its neighbour is not there.
        let error = fail_to_join(&store);
        assert!(
            matches!(error, Error::PeerLost { .. }) && error.to_string().contains("no TCP address led"),
            "{error:?}"
        );
        let gets = std::mem::take(&mut store.lock().unwrap().gets);
        assert!((NODES..NODES + 200).contains(&gets.len()), "rank 0 made {} gets", gets.len());

        let ranks = Vec::from_iter((0..RANKS_ON_NODE).map(|local_rank| 1 + place(7, local_rank)));
        let (nodes, _) =
            Census::new(&mut MadeUp(ranks[5], store.clone()), &ranks).take(KEY, "tcp ", &[]).unwrap();
        assert_eq!(nodes.len(), 1 + NODES);
        assert_eq!(nodes[8], [[ranks[0], ranks[1] - ranks[0], RANKS_ON_NODE].map(|number| number as u32)]);
        let gets = &store.lock().unwrap().gets;
        assert!(matches!(gets[..], [(_, bytes)] if bytes < 10 * NODES), "{gets:?}");
    }
}

#[test]
fn the_failure_of_any_rank_of_a_large_job_is_named() {
    let error = fail_to_join(&store_of(in_blocks, Some((200_003, b"!failure\0no luck"))));
    assert_eq!(format!("{error:?}"), "Startup: rank 200003 cannot start: no luck");
}

#[test]
fn a_peer_whose_address_has_gone_is_lost() {
    let store = store_of(in_blocks, None);
    store.lock().unwrap().is_forgetful = true;
    let error = fail_to_join(&store);
    assert!(
        matches!(error, Error::PeerLost { .. }) && error.to_string().contains("not to be had"),
        "{error:?}"
    );
}
