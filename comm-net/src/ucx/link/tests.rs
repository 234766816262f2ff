//! What matters only on RDMA, tried with the transports that any machine has.

use std::io::Write;
use std::path::Path;

use comm_backend::ReadSettings;
use comm_core::internal::{Loss, Origin, Settings};

use super::*;
use crate::ucx::safe::DEFAULTS;
use crate::ucx::{ASKED, load, open_if, require_ucx};

/// With the library under the prefix in `CLUSTER_TEST_UCX`, or else the system's.
fn settings() -> Option<Settings> {
    let library = std::env::var("CLUSTER_TEST_UCX").map(|prefix| format!("{prefix}/lib/libucp.so.0"));
    let library = library.ok().filter(|path| Path::new(path).is_file()).unwrap_or_default();
    let mut settings = Settings::default();
    for (name, value) in [("UNICOMM_LIBUCP", &*library), ("UNICOMM_INTERFACE", "lo")] {
        settings.set(name, value, Origin::Code).unwrap();
    }
    if require_ucx(&settings).is_err() {
        assert!(std::env::var_os("UNICOMM_TEST_NO_SKIP").is_none(), "UCX is not installed");
        _ = writeln!(std::io::stderr(), "skipped: UCX is not installed");
        return None;
    }
    Some(settings)
}

fn wire_up(settings: &Settings, rank: usize) -> WireUp<'_> {
    WireUp { rank, size: 2, secret: &[3; 32], settings }
}

#[derive(Default)]
struct Record {
    frames: usize,
    loss: Option<Loss>,
}

impl Sink for Record {
    fn place(&mut self, _: usize, _: &Head, _: usize) -> Option<NonNull<u8>> {
        Some(NonNull::dangling())
    }

    fn landed(&mut self, _: usize) {
        self.frames += 1;
    }

    fn done(&mut self, _: u64) {}

    fn lost(&mut self, _: usize, loss: Loss) {
        self.loss = Some(loss);
    }
}

/// Newer versions refuse a name that they do not know, and all refuse a bad value.
#[test]
fn ucx_takes_every_default() {
    let Some(settings) = settings() else { return };
    Context::new(load(&settings, ASKED).unwrap(), 2, DEFAULTS).unwrap();
}

/// Shared memory stands in for the fast device.
#[test]
fn auto_leaves_out_tcp_however_it_was_asked_for() {
    let Some(settings) = settings() else { return };
    for transports in ["all", "tcp,posix", "posix,\\tcp", "^sysv"] {
        let options = [("TLS", transports), ("NET_DEVICES", "lo"), ("SHM_DEVICES", "memory")];
        let (link, found) = open_if(&wire_up(&settings, 0), &options, |found| Ok(found.join(" "))).unwrap();
        let offered = String::from_utf8_lossy(&link.address()).into_owned();
        assert!(found.contains("tcp/lo") && offered.contains("posix/memory"), "{found}");
        assert!(!offered.contains("tcp/"), "{offered}");
    }
}

/// To UD a dead peer is like one that is not polled. Only its kernel shows the difference.
#[test]
fn the_heartbeat_loses_a_peer_only_if_ucx_does_not_reach_it_either() {
    let Some(settings) = settings() else { return };
    for is_dead in [false, true] {
        let mut ranks = [0, 1].map(|rank| {
            let context = Context::new(load(&settings, ASKED).unwrap(), 2, &[("NET_DEVICES", "lo")]).unwrap();
            (UcxLink::open(context, &wire_up(&settings, rank), true).unwrap(), Record::default())
        });
        let addresses = Vec::from_iter(ranks.iter().map(|(link, _)| link.address()));
        ranks.iter_mut().for_each(|(link, _)| link.start(addresses.clone().into()).unwrap());
        let drive = |ranks: &mut [(UcxLink, Record)], is_over: &dyn Fn(&Record, Duration) -> bool| {
            let began = Instant::now();
            while !is_over(&ranks[0].1, began.elapsed()) {
                assert!(began.elapsed() < Duration::from_secs(30));
                for (link, record) in &mut *ranks {
                    link.poll(record).unwrap();
                    link.engine().unwrap().heartbeat.iter_mut().for_each(|heartbeat| _ = heartbeat.rest());
                }
                std::thread::sleep(Duration::from_micros(200));
            }
        };
        for (rank, (link, _)) in ranks.iter_mut().enumerate() {
            // SAFETY: there is no body.
            unsafe { link.send(1 - rank, &Head::default(), NonNull::from(&[][..]), 0) };
        }
        let a_while = |_: &Record, waited| waited > Duration::from_millis(600);
        drive(&mut ranks, &|record, waited| record.frames == 1 && a_while(record, waited));
        ranks[1].0.engine().unwrap().heartbeat = None;
        if is_dead {
            drive(&mut ranks[..1], &|record, _| record.loss.is_some());
        } else {
            drive(&mut ranks, &a_while);
        }
        assert_eq!(ranks[0].1.loss, is_dead.then_some(Loss::Closed));
    }
}
