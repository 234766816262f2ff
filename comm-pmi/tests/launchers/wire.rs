//! The wire protocol against a small server, which can be told to misbehave.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use crate::rank::{self, Outcome};

/// Given a request and the proper reply, says what to send. `None` hangs up.
type Tamper = fn(&str, String) -> Option<String>;

const HONEST: Tamper = |_, reply| Some(reply);

struct Server {
    store: Mutex<HashMap<String, String>>,
    barrier: Barrier,
    tamper: Tamper,
}

impl Server {
    /// Serves one rank until it leaves, and gives its requests.
    fn serve(&self, mut stream: &UnixStream) -> Vec<String> {
        let mut requests = Vec::new();
        for request in BufReader::new(stream).lines().map_while(Result::ok) {
            let reply = (self.tamper)(&request, self.answer(&request));
            requests.push(request);
            if reply.is_none_or(|reply| stream.write_all(reply.as_bytes()).is_err()) {
                break;
            }
        }
        requests
    }

    fn answer(&self, request: &str) -> String {
        let fields: HashMap<_, _> = request.split(' ').map(|field| field.split_once('=').unwrap()).collect();
        let reply = match fields["cmd"] {
            "init" => "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes" => "cmd=maxes vallen_max=1024 kvsname_max=256 keylen_max=64",
            "get_my_kvsname" => "kvsname=12.3 cmd=my_kvsname",
            "put" => {
                assert!(fields["key"].len() < 64 && request.len() < 1000, "a real server would lose this");
                self.store.lock().unwrap().insert(fields["key"].to_owned(), fields["value"].to_owned());
                "cmd=put_result rc=0 msg=success"
            }
            "get" => match self.store.lock().unwrap().get(fields["key"]) {
                Some(value) => &format!("cmd=get_result value={value} rc=0 found=TRUE"),
                None => "cmd=get_result rc=-1 msg=key not found value=unknown",
            },
            "barrier_in" => {
                self.barrier.wait();
                "cmd=barrier_out"
            }
            "finalize" => "cmd=finalize_ack",
            "abort" => "cmd=abort",
            other => panic!("there is no request {other}"),
        };
        format!("{reply}\n")
    }
}

/// Runs a process for each of `ranks`, with the server's socket as its standard input.
fn launch(case: &str, ranks: &[usize], variables: &str, tamper: Tamper) -> Vec<(Outcome, Vec<String>)> {
    let server = Arc::new(Server { store: Mutex::default(), barrier: Barrier::new(ranks.len()), tamper });
    let start = |rank| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let variables = format!("PMI_FD=0 PMI_RANK={rank} PMI_SIZE={} {variables}", ranks.len());
        let child = rank::start(rank::command(case, &variables).stdin(OwnedFd::from(theirs)));
        let server = Arc::clone(&server);
        (thread::spawn(move || rank::finish(child)), thread::spawn(move || server.serve(&ours)))
    };
    let (children, servers): (Vec<_>, Vec<_>) = ranks.iter().map(start).unzip();
    // A server may be stuck at its barrier, so the deadline of the ranks comes first.
    let outcomes: Vec<_> = children.into_iter().map(|child| child.join().unwrap()).collect();
    let (sender, receiver) = std::sync::mpsc::channel();
    thread::spawn(move || {
        sender.send(Vec::from_iter(servers.into_iter().map(|server| server.join().unwrap())))
    });
    let requests = receiver.recv_timeout(std::time::Duration::from_secs(10));
    let requests = requests.unwrap_or_else(|_| panic!("the server is stuck: {outcomes:#?}"));
    outcomes.into_iter().zip(requests).collect()
}

fn count(requests: &[String], command: &str) -> usize {
    requests.iter().filter(|request| request.split(' ').next() == Some(&format!("cmd={command}"))).count()
}

#[test]
fn values_come_back_whole() {
    for (outcome, requests) in launch("values", &[0, 1, 2], "", HONEST) {
        outcome.assert_passed();
        assert_eq!(count(&requests, "finalize"), 1);
    }
}

#[test]
fn start_up_makes_no_more_requests_in_a_larger_job() {
    let busiest = |size| {
        let ends = launch("join", &Vec::from_iter(0..size), "", HONEST);
        ends.iter().for_each(|end| end.0.assert_passed());
        ends.iter().map(|end| end.1.len()).max()
    };
    assert_eq!(busiest(2), busiest(12));
}

#[test]
fn a_bad_server_is_named() {
    let cases: [(Tamper, &str); 10] = [
        (|_, _| None, "has gone"),
        (|request, reply| (request != "cmd=barrier_in").then_some(reply), "has gone"),
        (|_, _| Some("\u{1b}[2J no fields\n".to_owned()), "malformed reply: expected cmd=response_to_init"),
        (|_, _| Some("x".repeat(1 << 20)), "oversized reply"),
        (|_, reply| Some(reply.replace("rc=0", "rc=-1")), "refused cmd=init"),
        (|_, reply| Some(reply.replace("rc=0 msg=success", "rc=-1 msg=full")), "refused cmd=put"),
        (|_, reply| Some(reply.replace("=1024", "=many")), "a number in vallen_max"),
        (|_, reply| Some(reply.replace("=1024", "=0")), "room for keys"),
        (|_, reply| Some(reply.replace("value=", "value=%")), "malformed reply: expected the value"),
        (
            |request, reply| {
                Some(if request.ends_with("-1") { reply.replace("rc=0", "rc=1") } else { reply })
            },
            "damaged",
        ),
    ];
    thread::scope(|scope| {
        for (tamper, cause) in cases {
            scope.spawn(move || launch("values", &[0], "", tamper)[0].0.assert_failed_with(cause));
        }
    });
}

#[test]
fn a_silent_server_is_reported_and_then_given_up() {
    let limits = "UNICOMM_STARTUP_TIMEOUT=1s UNICOMM_WARN_AFTER=10ms";
    let (outcome, _) = &launch("join", &[0], limits, |_, _| Some(String::new()))[0];
    outcome.assert_failed_with("Timeout: gave up");
    outcome.assert_failed_with("of waiting for an answer from the PMI server");
    outcome.assert_failed_with("still waiting");
}

#[test]
fn a_rank_that_never_joins_ends_the_wait() {
    let no_barrier: Tamper = |_, reply| Some(reply.replace("cmd=barrier_out\n", ""));
    let (outcome, _) = &launch("join", &[0], "PMI_SIZE=2 UNICOMM_STARTUP_TIMEOUT=2s", no_barrier)[0];
    outcome.assert_failed_with("all 2 ranks to join the job");
}

#[test]
fn two_processes_cannot_be_one_rank() {
    // The one that passes the check goes on to a barrier that the other never reaches.
    let stop_after_check: Tamper =
        |request, reply| (!request.starts_with("cmd=get ") || request.ends_with("-mark")).then_some(reply);
    let ends = launch("join", &[1, 1], "", stop_after_check);
    assert_eq!(ends.iter().filter(|end| end.0.output.contains("two processes claim rank 1")).count(), 1);
    assert!(ends.iter().all(|end| end.0.status == Some(1)));
}

#[test]
fn the_launcher_learns_how_a_rank_left() {
    for (case, status, last_request) in [
        ("drop", 0, "cmd=finalize"),
        ("abort", 7, "cmd=abort exitcode=7"),
        ("error", 3, "cmd=abort exitcode=3"),
    ] {
        let (outcome, requests) = &launch(case, &[0], "", HONEST)[0];
        assert_eq!(outcome.status, Some(status), "{outcome:?}");
        assert!(requests.last().unwrap().starts_with(last_request), "{case}: {requests:?}");
    }
}

#[test]
fn wrong_variables_are_named() {
    launch("join", &[1], "", HONEST)[0].0.assert_failed_with("rank 1 in a job of size 1");
    launch("join", &[0], "PMI_SIZE=-4", HONEST)[0].0.assert_failed_with("PMI_SIZE is \"-4\"");
    for (variables, cause) in [
        ("PMI_FD=900 PMI_RANK=0 PMI_SIZE=2", "is not open: the variable is left over"),
        ("PMI_FD=1 PMI_RANK=0 PMI_SIZE=2", "is not a socket"),
        ("PMI_PORT=127.0.0.1 PMI_ID=0", "cannot be reached"),
        ("UNICOMM_BOOTSTRAP=pmi", "needs PMI_FD"),
    ] {
        rank::run("join", variables).assert_failed_with(cause);
    }
    rank::run("join", "PMI_FD=900 PMI_RANK=1 PMI_SIZE=2 UNICOMM_BOOTSTRAP=local").assert_passed();
}
