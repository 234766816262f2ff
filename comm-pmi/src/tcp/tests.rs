//! Rendezvous on loopback, with threads as ranks.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener, UnixStream};
use std::path::Path;
use std::thread::{self, JoinHandle};

use comm_backend::ReadSettings;
use comm_backend::launchers::{self, Variables};
use comm_backend::tcp::{Claim, Credentials, Greeting};
use comm_core::internal::Bootstrap;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::admission::Admission;
use super::guest::{Connector, Place};
use super::*;

/// A port that nothing else can be given while this lives, but on which a host can listen.
struct Port {
    number: u16,
    _holder: OwnedFd,
}

fn port() -> Port {
    let holder =
        rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .unwrap();
    sockopt::set_socket_reuseaddr(&holder, true).unwrap();
    rustix::net::bind(&holder, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let address = SocketAddr::try_from(rustix::net::getsockname(&holder).unwrap()).unwrap();
    Port { number: address.port(), _holder: holder }
}

fn settings() -> Settings {
    let (startup_timeout, rendezvous_host) = (Duration::from_secs(30), Some("127.0.0.1".into()));
    Settings { startup_timeout, timeout: Some(startup_timeout), rendezvous_host, ..Settings::default() }
}

/// Ranks that have a secret come by TCP.
fn with_secret(secret: &str) -> Settings {
    Settings { secret: Some(secret.into()), ..settings() }
}

/// A rank of a job on one node, with no home directory.
fn job(name: &str, rank: usize, size: usize, ports: &[u16]) -> Rendezvous {
    Rendezvous {
        rank,
        size,
        job_id: name.into(),
        fingerprint: name.into(),
        host: "127.0.0.1".into(),
        ports: ports.to_vec(),
        only: Some(Ipv4Addr::LOCALHOST.into()),
        is_with_rank_0: true,
        launcher_secret: None,
        home: None,
        origin: format!("RANK={rank}"),
    }
}

fn spawn(job: Rendezvous, settings: Settings) -> JoinHandle<Result<Client>> {
    thread::spawn(move || job.join(&settings))
}

fn start(
    name: &str,
    rank: usize,
    size: usize,
    ports: &[u16],
    settings: Settings,
) -> JoinHandle<Result<Client>> {
    spawn(job(name, rank, size, ports), settings)
}

/// Joins as a rank on another node would, by TCP, at a host that is open.
fn from_afar(job: Rendezvous) -> JoinHandle<Result<Client>> {
    thread::spawn(move || {
        let (admission, since) = (Admission::of(&job, &settings())?, Instant::now());
        let Rendezvous { rank, size, job_id, ports, .. } = job;
        let place = Place::Tcp { address: (Ipv4Addr::LOCALHOST, ports[0]).into(), is_exact: true };
        let claim = Claim { rank, size, is_host: false };
        let admitted =
            Connector::new(&admission, claim, since, Duration::from_secs(30)).enter_any(&[place])?;
        let identity = Identity { name: "tcp", rank, size, job_id, server: String::new(), server_rank: None };
        meet(admitted.unwrap().socket, identity, None, since, &settings(), "")
    })
}

fn failure(rank: JoinHandle<Result<Client>>) -> Error {
    rank.join().unwrap().err().expect("the rank got in")
}

/// Has every rank of a job read every rank's values.
fn check_exchange<B: Bootstrap>(ranks: impl IntoIterator<Item = JoinHandle<Result<B>>>) {
    let values = |job: &str, rank: usize| {
        [
            ("", Vec::new()),
            ("a=b c\n", format!("{job}\0 ={rank}\n").into()),
            ("large", vec![rank as u8; 1 << 20]),
        ]
    };
    let ranks = Vec::from_iter(ranks.into_iter().map(|rank| rank.join().unwrap().unwrap()));
    thread::scope(|scope| {
        for mut store in ranks {
            scope.spawn(move || {
                for (key, value) in values(store.job_id(), store.rank()) {
                    store.put(key, &value).unwrap();
                }
                store.fence(true).unwrap();
                for rank in 0..store.size() {
                    for (key, value) in values(store.job_id(), rank) {
                        assert!(store.get(rank, key).unwrap() == value);
                    }
                }
            });
        }
    });
}

/// Connects to a host that a thread is about to open.
fn call(port: u16) -> TcpStream {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            Ok(socket) => return socket,
            Err(cause) => assert!(Instant::now() < deadline, "{cause}"),
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn ranks_come_in_any_order_and_the_port_serves_again_at_once() {
    let port = port();
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        check_exchange(order.map(|rank| {
            thread::sleep(Duration::from_millis(20));
            start("job", rank, 3, &[port.number], settings())
        }));
    }
}

#[test]
fn the_deadline_names_the_ranks_that_did_not_come() {
    let (port, short) = (port(), Settings { startup_timeout: Duration::from_secs(1), ..settings() });
    let patient = start("job", 0, 6, &[port.number], settings());
    call(port.number);
    for error in [failure(start("job", 2, 6, &[port.number], short.clone())), failure(patient)] {
        assert!(matches!(&error, Error::Timeout { missing, .. } if missing == &[1, 3, 4, 5]), "{error}");
        assert!(error.to_string().contains("ranks 1, 3-5 did not come"), "{error}");
        assert!(error.to_string().contains("is left over from an outer job"), "{error}");
    }
    let short = Settings { timeout: Some(Duration::from_millis(50)), ..short };
    let error = failure(start("job", 1, 2, &[port.number], short));
    assert!(matches!(&error, Error::Timeout { missing, .. } if missing == &[0]), "{error}");
    assert!(error.to_string().contains("is left over from an outer job"), "{error}");
}

#[test]
fn two_jobs_that_try_the_same_ports_do_not_mix() {
    let ports = [port(), port(), port()];
    let numbers = ports.each_ref().map(|port| port.number);
    let start = |job, rank| start(job, rank, 2, &numbers, settings());
    let (first_0, second_1) = (start("first", 0), start("second", 1));
    call(numbers[0]);
    thread::sleep(Duration::from_millis(50));
    check_exchange([start("second", 0), second_1]);
    check_exchange([first_0, start("first", 1)]);
}

#[test]
fn two_processes_that_claim_one_rank_fail_the_job() {
    for twice in [0, 1] {
        let ports = [port(), port()];
        let numbers = ports.each_ref().map(|port| port.number);
        let first = start("job", 0, 3, &numbers, settings());
        call(numbers[0]);
        let others = Vec::from_iter((0..=twice).map(|_| start("job", twice, 3, &numbers, settings())));
        for error in others.into_iter().chain([first]).map(failure) {
            assert!(error.to_string().contains(&format!("two processes claim rank {twice}")), "{error}");
        }
    }
}

#[test]
fn a_late_second_claim_is_refused_and_the_job_goes_on() {
    let port = port();
    let ranks = [0, 1].map(|rank| start("job", rank, 2, &[port.number], settings()));
    let ranks = ranks.map(|rank| rank.join().unwrap());
    for rank in [0, 1] {
        assert!(
            failure(start("job", rank, 2, &[port.number], settings())).to_string().contains("two processes")
        );
    }
    check_exchange(ranks.map(|rank| thread::spawn(|| rank)));
}

#[test]
fn ranks_that_disagree_on_the_size_fail() {
    let port = port();
    for error in
        [(0, 2), (1, 3)].map(|(rank, size)| start("job", rank, size, &[port.number], settings())).map(failure)
    {
        assert!(error.to_string().contains("the same size"), "{error}");
    }
}

#[test]
fn a_job_on_one_node_listens_on_one_loopback_address() {
    let port = port();
    let host = start("job", 0, 2, &[port.number], settings());
    call(port.number);
    assert!(TcpStream::connect((Ipv4Addr::new(127, 0, 0, 2), port.number)).is_err());
    check_exchange([host, start("job", 1, 2, &[port.number], settings())]);
}

#[test]
fn a_mute_holder_of_the_port_is_named_in_time_and_is_sent_nothing() {
    let holder = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = holder.local_addr().unwrap().port();
    let message = failure(start("job", 0, 2, &[port], settings())).to_string();
    assert!(message.contains(&format!("port {port} ")) && message.contains("in use"), "{message}");
    let short = Settings { startup_timeout: Duration::from_millis(300), ..with_secret("s") };
    let error = failure(start("job", 1, 2, &[port], short));
    assert!(matches!(error, Error::Timeout { .. }) && error.to_string().contains("no answer"), "{error}");
    assert_eq!(holder.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
}

#[test]
fn strangers_and_wrong_secrets_do_not_disturb_the_job() {
    let port = port();
    let with = |secret: Option<&str>| Settings { secret: secret.map(Into::into), ..settings() };
    let host = start("job", 0, 2, &[port.number], with(Some("right")));
    let mut strangers = Vec::from_iter((0..300).map(|_| call(port.number)));
    for (stranger, len) in strangers.iter_mut().rev().zip([1, 56, 57, 58, 5000]) {
        stranger.write_all(&vec![0xff; len]).unwrap();
    }
    drop(call(port.number));
    for secret in [None, Some("wrong")] {
        assert!(
            failure(start("job", 1, 2, &[port.number], with(secret))).to_string().contains("UNICOMM_SECRET")
        );
    }
    check_exchange([host, start("job", 1, 2, &[port.number], with(Some("right")))]);
}

#[test]
fn a_proof_serves_only_the_connection_that_it_was_made_for() {
    let credentials = Credentials::new(b"job", b"key");
    let [greeting, later] = [(); 2].map(|()| credentials.greet((Ipv4Addr::LOCALHOST, 1).into()).unwrap());
    let mut signed = credentials.sign(&greeting, Claim { rank: 1, size: 4, is_host: false }).unwrap();
    assert_eq!(credentials.verify(&greeting, &signed).unwrap().rank, 1);
    assert!(credentials.verify(&later, &signed).is_none());
    let answer =
        Credentials::new(b"job", b"other").answer(&greeting, &signed, comm_backend::tcp::Verdict::Admitted);
    assert!(credentials.read_answer(&greeting, &signed, &answer).is_none());
    signed[0] = 2;
    assert!(credentials.verify(&greeting, &signed).is_none());
}

#[test]
fn a_rank_gives_no_proof_to_a_port_that_forwards_to_the_host() {
    let (forwarder, port) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), port());
    let host = start("job", 0, 2, &[port.number], with_secret("s"));
    let mut greeting = [0; size_of::<Greeting>()];
    let mut onward = call(port.number);
    onward.read_exact(&mut greeting).unwrap();

    let guest = start("job", 1, 2, &[forwarder.local_addr().unwrap().port(), port.number], with_secret("s"));
    let mut caller = forwarder.accept().unwrap().0;
    caller.write_all(&greeting).unwrap();
    assert_eq!(caller.read(&mut [0]).unwrap(), 0);
    check_exchange([host, guest]);
}

#[test]
fn only_between_nodes_may_an_address_be_translated() {
    let credentials = Credentials::new(b"job", b"");
    for (called, reached, is_accepted) in [
        ("127.0.0.1:7", "[::ffff:127.0.0.1]:7", true),
        ("[::1]:7", "127.0.0.1:7", false),
        ("127.0.0.1:7", "192.0.2.1:7", false),
        ("192.0.2.9:7", "192.0.2.1:7", true),
        ("192.0.2.1:8", "192.0.2.1:7", false),
    ] {
        let greeting = credentials.greet(reached.parse().unwrap()).unwrap();
        let verdict = credentials.check_greeting(&greeting, called.parse().unwrap());
        assert_eq!(verdict.is_ok(), is_accepted, "{called} and {reached}");
    }
}

#[test]
fn a_rank_that_leaves_is_named_even_if_it_is_the_host() {
    for leaver in [0, 1] {
        let port = port();
        let ranks = [0, 1].map(|rank| start("job", rank, 2, &[port.number], settings()));
        let mut ranks = Vec::from(ranks.map(|rank| rank.join().unwrap().unwrap()));
        drop(ranks.remove(leaver));
        assert!(matches!(ranks[0].fence(true), Err(Error::PeerLost { rank, .. }) if rank == leaver));
    }
}

#[test]
fn an_id_serves_one_job_as_text_or_as_bytes() {
    let port = port();
    let id = UniqueId::with_settings(&Settings { rendezvous_port: Some(port.number), ..settings() }).unwrap();
    let copies =
        [format!(" {id}\n").parse().unwrap(), UniqueId::from_bytes(&id.to_bytes()).unwrap(), id.clone()];
    let join =
        |(rank, id): (usize, UniqueId)| thread::spawn(move || from_unique_id(&id, rank, 3, &settings()));
    check_exchange(Vec::from_iter(copies.into_iter().enumerate().rev().map(join)));

    let refusal = |rank| from_unique_id(&id, rank, 3, &settings()).err().unwrap().to_string();
    assert!(refusal(1).contains("another job") && refusal(3).contains("rank < size"));
    let mut damaged = id.to_bytes();
    damaged[9] ^= 1;
    assert!(UniqueId::from_bytes(&damaged).is_err() && UniqueId::from_bytes(&damaged[1..]).is_err());
    assert!(["", "é", &id.to_string()[2..]].iter().all(|text| text.parse::<UniqueId>().is_err()));
}

#[test]
fn another_rank_is_the_host_where_rank_0_is_not() {
    let (port, home) = (port(), tempfile::tempdir().unwrap());
    let job = |rank| Rendezvous { is_with_rank_0: false, ..between_nodes(rank, 4, &port, home.path()) };
    let here = [3, 1, 2].map(|rank| spawn(job(rank), settings()));
    call(port.number);
    check_exchange(here.into_iter().chain([from_afar(job(0))]));
}

fn between_nodes(rank: usize, size: usize, port: &Port, home: &Path) -> Rendezvous {
    Rendezvous { only: None, home: Some(home.into()), ..job("job", rank, size, &[port.number]) }
}

#[test]
fn between_nodes_only_the_key_in_the_home_admits() {
    let (port, [home, other]) = (port(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let host = spawn(between_nodes(0, 2, &port, home.path()), settings());
    call(port.number);
    // Neither a rank that is taken nor a wrong size may fail the job.
    for (rank, size, home) in
        [(1, 2, other.path()), (0, 2, other.path()), (1, 3, other.path()), (1, 2, Path::new(""))]
    {
        let message = failure(from_afar(between_nodes(rank, size, &port, home))).to_string();
        assert!(message.contains("set UNICOMM_SECRET"), "{message}");
    }
    for guess in ["", "off"] {
        let error = failure(start("job", 1, 2, &[port.number], with_secret(guess)));
        assert!(error.to_string().contains("its secret differs"), "{error}");
    }
    check_exchange([host, from_afar(between_nodes(1, 2, &port, home.path()))]);
}

#[test]
fn the_launchers_secret_needs_no_home() {
    let port = port();
    let job = |rank, secret: &str| Rendezvous {
        launcher_secret: Some(secret.into()),
        ..between_nodes(rank, 2, &port, Path::new(""))
    };
    let host = spawn(job(0, "771"), settings());
    call(port.number);
    assert!(failure(from_afar(job(1, "772"))).to_string().contains("its secret differs"));
    check_exchange([host, from_afar(job(1, "771"))]);
}

#[test]
fn a_job_on_one_node_admits_nobody_by_tcp() {
    let port = port();
    let host = start("job", 0, 2, &[port.number], settings());
    call(port.number);
    assert!(
        failure(start("job", 1, 2, &[port.number], with_secret("")))
            .to_string()
            .contains("its secret differs")
    );
    check_exchange([host, start("job", 1, 2, &[port.number], settings())]);
}

/// Runs `body` in a thread of another user.
fn as_stranger<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    let user = rustix::process::Uid::from_raw(4242);
    let stranger = || rustix::thread::set_thread_res_uid(user, user, user).map(|()| body()).unwrap();
    thread::scope(|scope| scope.spawn(stranger).join().unwrap())
}

#[test]
fn on_one_node_another_user_is_neither_a_rank_nor_the_host() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can act as another user");
    }
    let port = port();
    let name = unix::SocketAddr::from_abstract_name(job("job", 0, 2, &[port.number]).socket_name()).unwrap();
    let impostor = as_stranger(|| UnixListener::bind_addr(&name).unwrap());
    let short = Settings { startup_timeout: Duration::from_millis(100), ..settings() };
    let error = failure(start("job", 1, 2, &[port.number], short));
    assert!(error.to_string().contains("another user"), "{error}");
    assert_eq!(impostor.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
    drop(impostor);

    let host = start("job", 0, 2, &[port.number], settings());
    call(port.number);
    assert_eq!(as_stranger(|| UnixStream::connect_addr(&name).unwrap()).read(&mut [0]).unwrap(), 0);
    check_exchange([host, start("job", 1, 2, &[port.number], settings())]);
}

#[test]
fn a_mute_listener_and_an_impostor_on_earlier_ports_are_passed_over() {
    let (mute, ports) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), [port(), port()]);
    let all = [ports[0].number, mute.local_addr().unwrap().port(), ports[1].number];
    let impostor = start("job", 0, 2, &all[..1], with_secret("guess"));
    call(all[0]);
    let guest = start("job", 1, 2, &all, with_secret("right"));
    // By now the guest has been to the impostor.
    let _held = mute.accept().unwrap();
    check_exchange([start("job", 0, 2, &all, with_secret("right")), guest]);
    check_exchange([impostor, start("job", 1, 2, &all[..1], with_secret("guess"))]);
}

#[test]
fn a_listener_that_greets_and_falls_silent_is_given_up() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let short = Settings { startup_timeout: Duration::from_millis(500), ..with_secret("s") };
    let guest = start("job", 1, 2, &[address.port()], short);
    let mut caller = listener.accept().unwrap().0;
    caller.write_all(&Credentials::new(b"job", b"").greet(address).unwrap()).unwrap();
    assert!(matches!(failure(guest), Error::Timeout { .. }));
}

#[test]
fn a_rank_that_hangs_up_before_the_answer_may_call_again() {
    let port = port();
    let host = start("job", 0, 2, &[port.number], with_secret("s"));
    let (mut socket, mut greeting) = (call(port.number), [0; size_of::<Greeting>()]);
    socket.read_exact(&mut greeting).unwrap();
    let claim = Credentials::new(b"job", b"s").sign(&greeting, Claim { rank: 1, size: 2, is_host: false });
    // The claim and the end of the stream then arrive together.
    sockopt::set_tcp_cork(&socket, true).unwrap();
    socket.write_all(&claim.unwrap()).and_then(|()| socket.shutdown(std::net::Shutdown::Write)).unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
    check_exchange([host, start("job", 1, 2, &[port.number], with_secret("s"))]);
}

#[test]
fn only_a_secret_allows_the_host_another_address_than_the_one_called() {
    // An address for documentation, which no node has. Nothing is sent to it.
    let job = Rendezvous { host: "192.0.2.1".into(), only: None, ..job("job", 1, 2, &[7]) };
    for (settings, expected) in [(settings(), true), (with_secret("s"), false)] {
        let (is_here, places) = job.locate(&Admission::of(&job, &settings).unwrap()).unwrap();
        assert!(!is_here && matches!(places[..], [Place::Tcp { is_exact, .. }] if is_exact == expected));
    }

    // The kernel turns this address into 127.0.0.1, as a translating network would into the host's.
    let (port, admission) = (port(), Admission::by_secret(b"job", b"s"));
    let address = (Ipv4Addr::UNSPECIFIED, port.number).into();
    let _host = Host::start(
        host::listen(Some(Ipv4Addr::LOCALHOST.into()), port.number).unwrap(),
        Admission::by_secret(b"job", b"s").into(),
        None,
    )
    .unwrap();
    let enter = |is_exact| {
        let claim = Claim { rank: 1, size: 2, is_host: false };
        Connector::new(&admission, claim, Instant::now(), Duration::from_secs(30))
            .enter_any(&[Place::Tcp { address, is_exact }])
    };
    assert!(enter(true).err().unwrap().to_string().contains("is forwarded"));
    assert!(enter(false).unwrap().is_some());
}

/// Reads `NAME=value` words, of which the last for a name counts.
fn read(launcher: &'static Known, words: &str) -> Result<Rendezvous> {
    let settings = Settings::from_variables(words.split(' ').filter_map(|word| word.split_once('=')));
    super::read(launcher, &Environment::new(Variables::split(words, ' '), []), &settings.unwrap())
}

const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
const SLURM: &str =
    "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[08-11]";

#[test]
fn variables_say_where_to_meet() {
    let torchrun = |more| read(&launchers::TORCHRUN, &format!("{TORCHRUN} {more}")).unwrap();
    assert_eq!((&*torchrun("").host, torchrun("").ports), ("head", vec![29500]));
    assert_eq!(torchrun("LOCAL_WORLD_SIZE=4").host, "127.0.0.1");
    assert_eq!(torchrun("UNICOMM_RENDEZVOUS_PORT=5 TORCHELASTIC_USE_AGENT_STORE=True").ports, [5]);
    assert!(
        torchrun("TORCHELASTIC_USE_AGENT_STORE=True").ports.iter().all(|port| (20000..29000).contains(port))
    );
    assert_ne!(torchrun("TORCHELASTIC_RUN_ID=a").fingerprint, torchrun("TORCHELASTIC_RUN_ID=b").fingerprint);
    for (more, is_loopback_only, is_with_rank_0) in [
        ("LOCAL_WORLD_SIZE=4", true, true),
        ("MASTER_ADDR=localhost LOCAL_WORLD_SIZE=2", false, false),
        ("MASTER_ADDR=localhost", false, true),
        ("UNICOMM_RENDEZVOUS_HOST=localhost", true, true),
        ("LOCAL_WORLD_SIZE=2 GROUP_RANK=0 LOCAL_RANK=1", false, true),
    ] {
        let job = torchrun(more);
        assert_eq!((job.only.is_some(), job.is_with_rank_0), (is_loopback_only, is_with_rank_0), "{more}");
    }
    assert_eq!(torchrun("PMI_SHARED_SECRET=771").launcher_secret.unwrap(), "771");

    let slurm = |more| read(&launchers::SLURM, &format!("{SLURM} {more}")).unwrap();
    assert_eq!((&*slurm("").host, &*slurm("").job_id), ("n08", "7.0"));
    assert_eq!(slurm("UNICOMM_RENDEZVOUS_HOST=n08-ib").host, "n08-ib");
    assert_ne!(slurm("").ports, slurm("SLURM_STEP_ID=1").ports);
}

#[test]
fn a_bad_variable_is_named() {
    for (launcher, good, changes) in [
        (
            &launchers::TORCHRUN,
            TORCHRUN,
            "RANK=4 RANK=x WORLD_SIZE=0 WORLD_SIZE=9999999999 MASTER_ADDR= MASTER_ADDR=[] MASTER_PORT=0",
        ),
        (&launchers::SLURM, SLURM, "SLURM_PROCID=-1 SLURM_JOB_ID= SLURM_STEP_NODELIST=n[1"),
    ] {
        for change in changes.split(' ') {
            let message = read(launcher, &format!("{good} {change}")).err().unwrap().to_string();
            assert!(message.contains(change.split('=').next().unwrap()), "{message}");
        }
    }
}
