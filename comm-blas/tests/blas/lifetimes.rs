//! Each handle is counted, and destroyed exactly once. The stand-in aborts on any other use of one.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use unicomm::blas::{Context, LiveHandle, Place, live_handles, shutdown};
use unicomm::gpu::Gpu;
use unicomm::{Error, Result};

use crate::data::{Buffer, Wide};
use crate::support::{On, alone, assert_nothing_is_left, config, is_real, on_each};

on_each!(shutdown_destroys_those_left, the_cache_has_one_for_each_thread, shutdown_races_with_threads);

fn contexts() -> Vec<LiveHandle> {
    live_handles().into_iter().filter(|handle| handle.kind.contains("BLAS")).collect()
}

fn place(device: &Option<unicomm::gpu::Device>) -> Place<'_> {
    device.as_ref().map_or(Place::Host, Place::Device)
}

fn works(context: &Context) -> Result<()> {
    let stream = context.device().map(|_| context.stream()).transpose()?;
    let [mut buffer] = Buffer::<f64>::several(context)?;
    let ones = buffer.load(&[Wide::ONE; 3])?.view();
    thread::yield_now();
    let sum = context.asum(ones);
    // If the sum was refused, the upload may still be running, and keeps its memory alive.
    stream.map_or(Ok(()), |stream| stream.synchronize())?;
    assert_eq!(sum?, 3.0);
    Ok(())
}

/// Runs `body` in a process that has loaded the libraries and has no context, with the device if there is one.
#[track_caller]
fn with_none(on: On, body: impl FnOnce(&Option<unicomm::gpu::Device>) -> Result<()>) -> Result<()> {
    let Some(config) = config(on) else { return Ok(()) };
    config.processes(1, |team| {
        let gpu = (on == On::Gpu).then(|| Gpu::new(&team)).transpose()?;
        let device = gpu.as_ref().map_or_else(|| Context::new(&team), Context::new)?.device().cloned();
        gpu.map_or(Ok(()), Gpu::finalize)?;
        assert_nothing_is_left();
        body(&device)?;
        assert_nothing_is_left();
        team.finalize()
    })
}

fn shutdown_destroys_those_left(on: On) -> Result<()> {
    with_none(on, |device| {
        let (first, line) = (Context::new(place(device))?, line!());
        let [second, third, fourth] = [(); 3].map(|()| Context::new(place(device)));
        let alive = contexts();
        assert_eq!((alive.len(), alive[0].made_at.file(), alive[0].made_at.line()), (4, file!(), line));
        assert_eq!(alive[0].device, device.as_ref().map(|device| device.number()));
        third?.destroy()?;
        std::mem::forget(fourth?);
        let left = contexts().len();
        assert_eq!(left, 3);

        assert_eq!((shutdown()?, shutdown()?), (left, 0));
        assert_nothing_is_left();
        for outcome in [first.scal(1.0, &mut [1.0]), first.synchronize(), first.math_mode().map(drop)] {
            assert!(
                matches!(&outcome, Err(Error::Unusable { detail, .. }) if detail.contains(file!())),
                "{outcome:?}"
            );
        }
        drop(first);
        second?.destroy()?;
        works(&Context::new(place(device))?)
    })
}

fn the_cache_has_one_for_each_thread(on: On) -> Result<()> {
    with_none(on, |device| {
        let cached = || Context::cached(place(device));
        let mine = cached()?;
        assert!(Rc::ptr_eq(&mine, &cached()?));
        let on_another_thread = || cached().and_then(|context| works(&context)).map(|()| contexts().len());
        assert_eq!(thread::scope(|scope| scope.spawn(on_another_thread).join().unwrap())?, 2);
        assert_eq!(contexts().len(), 1);

        assert_eq!(Rc::ptr_eq(&mine, &Context::cached(Place::Host)?), device.is_none());
        shutdown()?;
        assert!(works(&mine).is_err());
        works(&*cached()?)?;
        assert_eq!(shutdown()?, 1);
        Ok(())
    })
}

fn shutdown_races_with_threads(on: On) -> Result<()> {
    with_none(on, |device| {
        let (refused, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
        let worker = || {
            for turn in (0..).take_while(|_| !is_over.load(Relaxed)) {
                let context = if turn % 3 == 0 {
                    Context::cached(place(device))?
                } else {
                    Context::new(place(device))?.into()
                };
                match works(&context).and_then(|()| works(&context)) {
                    Err(Error::Unusable { .. }) => _ = refused.fetch_add(1, Relaxed),
                    outcome => outcome?,
                }
                Rc::into_inner(context).filter(|_| turn % 2 == 0).map_or(Ok(()), Context::destroy)?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers = [(); 3].map(|()| scope.spawn(worker));
            // It goes on until the race has been lost often enough.
            let (wanted, mut outcome) = (if is_real() { 10 } else { 60 }, Ok(0));
            while refused.load(Relaxed) < wanted
                && outcome.is_ok()
                && !workers.iter().any(|worker| worker.is_finished())
            {
                outcome = shutdown();
                thread::sleep(std::time::Duration::from_micros(200));
            }
            is_over.store(true, Relaxed);
            workers.into_iter().try_for_each(|worker| worker.join().unwrap()).and(outcome.map(drop))
        })
    })
}

#[test]
fn a_context_moves_to_another_thread_and_keeps_its_device_on_gpu() -> Result<()> {
    let Some(config) = config(On::Gpu) else { return Ok(()) };
    config.processes(1, |team| {
        let gpu = Gpu::new(&team)?;
        let context = Context::new(&gpu)?;
        gpu.finalize()?;
        thread::spawn(move || works(&context)).join().unwrap()?;
        assert_nothing_is_left();
        team.finalize()
    })
}

#[test]
fn dropping_does_not_wait_for_other_ranks_on_gpu() -> Result<()> {
    let Some(config) = config(On::Gpu) else { return Ok(()) };
    config.processes(2, |team| {
        let gpu = Gpu::new(&team)?;
        let (context, stream, flags) = (Context::new(&gpu)?, gpu.device().stream()?, gpu.alloc_flags(1)?);
        works(&context)?;
        if team.rank() == 0 {
            gpu.wait_until(flags.at(0, 0), unicomm::Cmp::Ge, 1, &stream)?;
            drop(context);
            assert_eq!(contexts().len(), 1);
            team.barrier()?;
        } else {
            team.barrier()?;
            gpu.signal(flags.at(0, 0), unicomm::Signal::Set(1), &stream)?;
            drop(context);
        }
        stream.synchronize()?;
        gpu.finalize()?;
        assert!(contexts().is_empty());
        team.finalize()
    })
}

#[test]
fn a_download_that_is_given_up_leaves_nothing_on_gpu() -> Result<()> {
    alone(On::Gpu, |context| {
        context.get_vector_async(&context.device().unwrap().alloc::<f32>(1 << 20)?).map(drop)
    })
}

#[test]
fn the_cache_does_not_hide_a_jobs_settings() -> Result<()> {
    unicomm::Config::new().blas(unicomm::BlasChoice::Rust).processes(1, |team| {
        let (plain, of_job) = (Context::cached(Place::Host)?, Context::cached(&team)?);
        assert!(!Rc::ptr_eq(&plain, &of_job) && Rc::ptr_eq(&of_job, &Context::cached(Place::Host)?));
        assert_eq!(of_job.library().backend, unicomm::blas::Backend::Rust);
        team.finalize()
    })
}
