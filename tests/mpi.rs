//! Teams that start through MPI. `cargo xtask cluster-test libmpi` runs `launched` with each real library.
#![cfg(feature = "mpi")]

use std::ffi::{CStr, CString, c_int, c_void};
use std::io::Write;
use std::process::Command;
use std::{env, fs, ptr};

use comm_core::internal::Settings;
use unicomm::mpi::{Abi, Communicator, ThreadLevel};
use unicomm::{BootstrapChoice, Config, Error, LinkChoice, Op, Result, Team};

/// MPI as a C program has it, with no help from unicomm.
struct Program(*mut c_void);

impl Program {
    /// Above `MPI_THREAD_SINGLE` only if `is_threaded`.
    fn initialize(is_threaded: bool) -> Self {
        let path = CString::new(env::var("CLUSTER_TEST_LIBMPI").unwrap()).unwrap();
        // SAFETY: it is an MPI library, in which `MPI_Init_thread` has this type.
        unsafe {
            let program = Self(libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL));
            assert!(!program.0.is_null(), "{path:?} does not load");
            let multiple = if path.to_string_lossy().contains("libmpi_abi") { 4096 } else { 3 };
            type Init = extern "C" fn(*mut c_int, *mut c_void, c_int, &mut c_int) -> c_int;
            let (init, level) =
                (program.symbol::<Init>(c"MPI_Init_thread"), multiple * c_int::from(is_threaded));
            assert_eq!(init(ptr::null_mut(), ptr::null_mut(), level, &mut 0), 0);
            program
        }
    }

    /// # Safety
    ///
    /// `T` is the symbol's type, or `usize` for its address.
    unsafe fn symbol<T>(&self, name: &CStr) -> T {
        // SAFETY: the caller vouches for the type.
        unsafe { std::mem::transmute_copy(&libc::dlsym(self.0, name.as_ptr())) }
    }

    /// `MPI_COMM_WORLD`, `MPI_COMM_SELF` and `MPI_COMM_NULL`.
    fn handles(&self, abi: Abi) -> [usize; 3] {
        let globals = [c"ompi_mpi_comm_world", c"ompi_mpi_comm_self", c"ompi_mpi_comm_null"];
        match abi {
            // SAFETY: only the addresses are taken.
            Abi::OpenMpi => globals.map(|name| unsafe { self.symbol(name) }),
            Abi::Mpich => [0x4400_0000, 0x4400_0001, 0x0400_0000],
            _ => [0x101, 0x102, 0x100],
        }
    }

    fn finalize(&self) {
        let mut is_finalized = 0;
        // SAFETY: the functions have these types.
        unsafe {
            self.symbol::<extern "C" fn(*mut c_int) -> c_int>(c"MPI_Finalized")(&mut is_finalized);
            assert_eq!(is_finalized, 0, "unicomm finalized an MPI that the program initialized");
            assert_eq!(self.symbol::<extern "C" fn() -> c_int>(c"MPI_Finalize")(), 0);
        }
    }
}

fn count(team: &Team) -> Result<usize> {
    let mut count = [1];
    team.all_reduce(&mut count, Op::Sum).map(|()| count[0])
}

#[test]
fn launched() -> Result<()> {
    if env::var_os("CLUSTER_TEST_LIBMPI").is_none() {
        _ = writeln!(std::io::stderr(), "skipped: it needs MPI; run `cargo xtask cluster-test libmpi`");
        return Ok(());
    }
    let program = Program::initialize(false);
    let other = Settings { libmpi: Some("/nowhere/libmpi.so".into()), ..Settings::default() };
    let refused = comm_mpi::internal::connect(&other).err().unwrap();
    assert!(refused.to_string().contains("has already loaded"), "{refused}");
    let refused = Config::new().bootstrap(BootstrapChoice::Pmix).init();
    assert!(matches!(refused, Err(Error::Setting { .. })), "{refused:?}");

    let world = unicomm::init()?;
    let (rank, size) = (world.rank(), world.size());
    assert_eq!(count(&world)?, size);

    let typed = Communicator::world()?;
    assert_eq!((typed.rank(), typed.thread_level()), (rank, ThreadLevel::Single));
    // SAFETY: the handles are predefined, and no other thread calls MPI.
    let [all, alone, null] = program.handles(typed.abi()).map(|raw| unsafe { Communicator::from_raw(raw) });
    assert!(matches!(null, Err(Error::InvalidArgument { .. })));
    let (all, alone) = (all?, alone?);
    let half = all.split(rank % 2, size - rank)?;
    for (communicator, ranks) in [(&all, size), (&alone, 1), (&half, (size + 1 - rank % 2) / 2)] {
        let team = Config::new().init_with_mpi(communicator)?;
        assert_eq!((team.rank(), count(&team)?), (communicator.rank(), ranks));
        team.finalize()?;
    }

    // One rank's bad setting is an error on all, and so is the link that this thread level rules out.
    let config = if rank == 1 { Config::new().ring_size(1) } else { Config::new() };
    match config.init_with_mpi(&all).unwrap_err() {
        Error::Setting { .. } if rank == 1 => {}
        error => assert!(error.to_string().contains("rank 1 passed a bad argument or setting"), "{error}"),
    }
    let refused = Config::new().link(LinkChoice::Mpi).init_with_mpi(&all).unwrap_err();
    assert!(refused.to_string().contains("MPI_THREAD_MULTIPLE"), "{refused}");

    // The program's communicators abort on an error, and the duplicates must not.
    let (long, mut short) = ([0u8; 8], [0u8; 4]);
    let truncated = all.scope(|scope| {
        scope.send(&long, (rank + 1) % size, 0)?;
        scope.recv(&mut short, None, 0)?.wait()
    });
    assert!(matches!(truncated, Err(Error::Truncated { .. })), "{truncated:?}");

    let survivor = Config::new().init_with_mpi(&all)?;
    let line = format!("passed: rank {rank} of {size} with the {} ABI", typed.abi());
    world.finalize()?;
    [typed, alone, half].into_iter().try_for_each(Communicator::finalize)?;
    program.finalize();
    assert!(matches!(all.barrier(), Err(Error::Unusable { .. })));
    assert_eq!(count(&survivor)?, size);
    survivor.finalize()?;
    println!("\n{line}");
    Ok(())
}

/// A program on two nodes that owns MPI. `CLUSTER_TEST_CASE` says how it uses that.
#[test]
fn across() -> Result<()> {
    let Ok(case) = env::var("CLUSTER_TEST_CASE") else {
        _ = writeln!(std::io::stderr(), "skipped: it needs MPI; run `cargo xtask cluster-test across`");
        return Ok(());
    };
    let program = Program::initialize(case != "single");
    let (world, typed) = (unicomm::init()?, Communicator::world()?);
    let line = format!(
        "passed: rank {} of {} on {} nodes",
        world.rank(),
        world.size(),
        world.topology().node_count()
    );
    assert_eq!((count(&world)?, world.topology().link() == Some("mpi")), (world.size(), case != "single"));
    match case.as_str() {
        "single" => {
            let refused = Config::new().link(LinkChoice::Mpi).init_with_mpi(&typed).unwrap_err();
            assert!(refused.to_string().contains("MPI_THREAD_MULTIPLE"), "{refused}");
            world.finalize()?;
        }
        "threads" => {
            let (size, second) = (world.size(), Config::new().init_with_mpi(&typed)?);
            let own_calls = std::thread::spawn(move || (0..50).try_for_each(|_| typed.barrier()));
            for _ in 0..25 {
                assert_eq!((count(&world)?, count(&second)?), (size, size));
            }
            own_calls.join().unwrap()?;
            second.finalize()?;
            world.finalize()?;
        }
        "finalize-first" => {
            typed.barrier()?;
            // The end of this burst is still in its batch when MPI is finalized.
            let (last, mut got) = (world.size() - 1, [0]);
            for index in 0..50 {
                if world.rank() == last {
                    world.send(&[index], 0, 0)?;
                } else if world.rank() == 0 {
                    world.recv(&mut got, last, 0)?;
                    assert_eq!(got, [index]);
                }
            }
            program.finalize();
            let outcome = count(&world);
            assert!(matches!(outcome, Err(Error::Unusable { .. } | Error::PeerLost { .. })), "{outcome:?}");
            println!("\n{line}");
            return Ok(());
        }
        "exit-first" => {
            println!("\n{line}");
            typed.barrier()?;
            std::process::exit(0)
        }
        // Rank 1 exits without finalizing MPI, while rank 0 is stopped.
        "last-words" if world.rank() == 1 => {
            std::thread::sleep(std::time::Duration::from_millis(500));
            (0..300_usize).try_for_each(|index| world.send(&[index; 128], 0, 0))?;
            std::process::exit(0)
        }
        "last-words" => {
            let stop = format!("kill -STOP {0}; sleep 2; kill -CONT {0}", std::process::id());
            assert!(Command::new("sh").args(["-c", &stop]).status().unwrap().success());
            // A socket that has been closed answers this with a reset.
            _ = world.send(&[0_u8], 1, 1);
            for index in 0..300 {
                let mut got = [usize::MAX; 128];
                world.recv(&mut got, 1, 0)?;
                assert_eq!(got, [index; 128]);
            }
            println!("\n{line}");
            std::process::exit(0)
        }
        _ => panic!("there is no case {case:?}"),
    }
    program.finalize();
    println!("\n{line}");
    Ok(())
}

/// Runs in a process of its own, with the variables that the tests below give it.
#[test]
fn alone() {
    if env::var_os("CLUSTER_TEST_ALONE").is_some() {
        let outcome = unicomm::init().map(|world| world.size());
        println!(
            "{outcome:?}, loaded: {}",
            fs::read_to_string("/proc/self/maps").unwrap().contains("/libmpi")
        );
    } else if !cfg!(feature = "rsmpi") {
        assert!(run_alone(&[]).contains("Ok(1), loaded: false"));
        // SAFETY: zero is refused whatever the library.
        let error = unsafe { Communicator::from_raw(0) }.unwrap_err();
        assert!(error.to_string().contains("MPI_Init"), "{error}");
    }
}

fn run_alone(variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "alone", "--nocapture"]).env_clear().env("CLUSTER_TEST_ALONE", "1");
    String::from_utf8(command.envs(variables.iter().copied()).output().unwrap().stdout).unwrap()
}

#[test]
fn the_mpi_link_needs_a_start_through_mpi() {
    let output = run_alone(&[("UNICOMM_LINK", "mpi"), ("UNICOMM_BOOTSTRAP", "local")]);
    assert!(output.contains("Err(Setting") && output.contains("UNICOMM_LINK asks for MPI"), "{output}");
}

#[test]
#[cfg(not(feature = "rsmpi"))]
fn a_library_that_was_asked_for_has_no_fallback() {
    for (choice, reason) in [("/nowhere/libmpi.so", "cannot open"), ("libc.so.6", "it lacks MPI_Init_thread")]
    {
        let output = run_alone(&[("UNICOMM_BOOTSTRAP", "mpi"), ("UNICOMM_LIBMPI", choice)]);
        let expected = ["Err(Library", choice, reason, "UNICOMM_LIBMPI", "loaded: false"];
        assert!(expected.iter().all(|part| output.contains(part)), "{output}");
    }
}
