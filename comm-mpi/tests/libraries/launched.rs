//! What each rank does under a real launcher.

use std::time::Duration;
use std::{env, thread};

use comm_mpi::{Communicator, Error, Op, Result, ThreadLevel};

use crate::{cases, link};

/// `CLUSTER_TEST_CASE` picks the case. cluster-test sets the deadline.
#[test]
fn rank() -> Result<()> {
    let Ok(case) = env::var("CLUSTER_TEST_CASE") else {
        crate::skip("the typed API needs a launcher and its library; run `cargo xtask cluster-test libmpi`");
        return Ok(());
    };
    let handlers = fault_handlers();
    let level = if case == "funneled" { ThreadLevel::Funneled } else { ThreadLevel::Multiple };
    let world = Communicator::world_with_level(level)?;
    assert_eq!((world.thread_level(), fault_handlers()), (level, handlers));
    let mut busy = None;
    match case.as_str() {
        "api" => cases::ALL.iter().try_for_each(|case| case(&world))?,
        "large" => cases::counts_above_31_bits(&world)?,
        "funneled" => other_threads_are_refused(&world)?,
        "stuck" => a_send_that_cannot_be_taken_back_aborts(&world),
        "link" => {
            link::keeps_its_contract(&world)?;
            busy = Some(link::keep_busy(&world)?);
        }
        _ => panic!("there is no case {case:?}"),
    }
    let line = format!("passed: rank {} of {} with the {} ABI", world.rank(), world.size(), world.abi());

    // MPI lasts until its last user has finalized, and cannot come back.
    let last = Communicator::world()?;
    world.finalize()?;
    last.barrier()?;
    last.finalize()?;
    assert!(matches!(Communicator::world(), Err(Error::Unusable { .. })));
    // Finalizing has ended the link under its thread.
    busy.into_iter().for_each(|thread| assert!(matches!(thread.join().unwrap(), Error::Unusable { .. })));
    println!("\n{line}");
    Ok(())
}

fn fault_handlers() -> [usize; 3] {
    [libc::SIGSEGV, libc::SIGFPE, libc::SIGHUP].map(|signal| {
        // SAFETY: zeros are a valid action, and the call only fills it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    })
}

fn other_threads_are_refused(world: &Communicator) -> Result<()> {
    let copy = world.duplicate()?;
    let elsewhere = thread::spawn(move || {
        for error in [copy.barrier().unwrap_err(), Communicator::world().unwrap_err()] {
            assert!(error.to_string().contains("MPI_THREAD_MULTIPLE"), "{error}");
        }
        copy
    });
    let (copy, mut count) = (elsewhere.join().unwrap(), [1]);
    copy.all_reduce(&mut count, Op::Sum)?;
    assert_eq!(count, [world.size()]);
    copy.finalize()
}

fn a_send_that_cannot_be_taken_back_aborts(world: &Communicator) {
    if world.rank() == 0 {
        let long = vec![0u8; 8 << 20];
        _ = world
            .scope(|scope| scope.send(&long, 1, 0).and_then(|_| scope.send(&long, usize::MAX, 0)).map(drop));
        panic!("the scope ended while its send was pending");
    }
    thread::sleep(Duration::from_secs(600));
}
