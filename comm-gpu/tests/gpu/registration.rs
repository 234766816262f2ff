//! The program's own buffers, which peers read in place.

use comm_gpu::internal::Memory;
use unicomm::gpu::{Gpu, live_handles};
use unicomm::{Error, Op, Result};

use crate::collectives::{moves, sum_in_place_and_apart};
use crate::messages::ring;
use crate::support::*;

in_every_way!(registered_memory_serves_every_call);

const LEN: usize = 100_000;

fn mappings() -> usize {
    live_handles().iter().filter(|handle| handle.kind == "IPC mapping").count()
}

fn registered_memory_serves_every_call(way: Way) -> Result<()> {
    on_ranks(way, 3, |_, gpu, stream| {
        let (me, device) = (gpu.rank(), gpu.device());
        let (bytes, into) = (device.alloc::<u8>(3 * LEN + 5)?, device.alloc::<u8>(3 * LEN)?);
        let (words, sums, before) = (device.alloc::<u32>(3 * LEN)?, gpu.alloc::<u32>(3 * LEN)?, mappings());
        // Each rank has its own range, and one has none.
        let first = gpu.register(bytes.slice(me..if me == 1 { me } else { 3 * LEN + 5 }))?;
        let (second, in_heap) = (gpu.register(&words)?, gpu.register(&sums)?);
        assert_eq!(mappings() > before, (0..3).any(|rank| rank != me && gpu.is_mapped(rank)));
        let work = || {
            moves(gpu, stream, bytes.slice(me + 1..), into.slice(..), LEN)?;
            ring(gpu, stream, bytes.slice(3..3 + LEN), into.slice(..LEN))?;
            sum_in_place_and_apart(gpu, stream, [words.slice(..), sums.slice(..)], LEN)
        };
        work()?;
        // The send must not use what was mapped when it was added.
        let (from, to) = (words.slice(..LEN), sums.slice(..LEN));
        gpu.group(stream, |group| {
            group.send(from, (me + 1) % 3)?;
            gpu.deregister(second)?;
            group.recv(to, (me + 2) % 3)
        })?;
        [first, in_heap].into_iter().try_for_each(|registration| gpu.deregister(registration))?;
        assert_eq!(mappings(), before);
        work()?;

        // The others have it mapped, so it lasts until the end.
        drop(gpu.register(&device.alloc::<u8>(LEN)?)?);
        gpu.barrier(stream)
    })
}

#[test]
fn peers_read_registered_memory_where_it_is() -> Result<()> {
    if is_real() {
        return leave_out("it needs a GPU that runs no kernel before its turn");
    }
    on_ranks(Way::Spinning, 2, |team, gpu, stream| {
        let data = gpu.device().alloc::<u8>(LEN)?;
        let registration = gpu.register(&data)?;
        stream.upload(&data, &pattern(gpu.rank(), LEN))?;
        if gpu.rank() == 0 {
            // A copy to the bounce space would have been made by the time that this changes the buffer.
            gpu.send(&data, 1, stream)?;
            std::thread::sleep(std::time::Duration::from_millis(100));
            // SAFETY: the stand-in's device memory is the host's too.
            unsafe { data.as_mut_ptr().copy_from(pattern(7, LEN).as_ptr(), LEN) };
        }
        team.barrier()?;
        if gpu.rank() == 1 {
            gpu.recv(&data, 0, stream)?;
            assert_same(&read(stream, &data)?, &pattern(7, LEN), "what was there last");
        }
        gpu.deregister(registration)
    })
}

#[test]
fn memory_that_was_freed_while_registered_is_refused() -> Result<()> {
    if is_real() {
        return leave_out("a real driver leaves it undefined");
    }
    let Some(config) = config(Way::Spinning, 2) else { return Ok(()) };
    config.processes(2, |team| {
        set_variable("STAND_IN_EARLY_FREE", "1");
        let gpu = Gpu::new(&team)?;
        let (device, stream) = (gpu.device(), gpu.device().stream()?);
        let allocate = || device.enter()?.allocate(4 * LEN, Memory::Device);
        let start = allocate()?;
        // SAFETY: the memory is there whenever the view is used, but it is another allocation the second time.
        let (data, registration) = unsafe {
            let registration = gpu.register(device.slice_from_raw(start as *mut f32, LEN)?)?;
            if gpu.rank() == 0 {
                device.enter()?.free(start, Memory::Device)?;
                assert_eq!(allocate()?, start);
            }
            (device.slice_from_raw(start as *mut f32, LEN)?, registration)
        };
        let queued = gpu.all_reduce(data, Op::Sum, &stream);
        if gpu.rank() == 0 {
            assert_invalid(queued, "freed while it was registered");
        }
        assert!(matches!(stream.synchronize(), Err(Error::Mismatch { .. })));
        assert!(matches!(gpu.deregister(registration), Err(Error::Mismatch { .. })));
        // SAFETY: no work is left, and the stand-in lets it go while it is mapped.
        unsafe { device.enter()?.free(start, Memory::Device) }
    })
}

#[test]
fn a_bad_registration_on_one_rank_is_an_error_on_all() -> Result<()> {
    on_ranks(Way::Spinning, 2, |team, gpu, _| {
        let (data, other) = (gpu.device().alloc::<u8>(LEN)?, Gpu::new(team)?);
        assert_invalid(gpu.register(data.slice(..LEN + gpu.rank())), "is not within");
        assert_invalid(gpu.deregister(other.register(&data)?), "another Gpu");
        other.finalize()
    })
}
