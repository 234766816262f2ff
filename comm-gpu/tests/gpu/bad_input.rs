//! Bad arguments give errors, on every rank where the call is collective, and leave the team usable.

use unicomm::gpu::Gpu;
use unicomm::{Cmp, Op, Result, Signal};

use crate::support::*;

#[test]
fn one_sided_calls_check_their_places() -> Result<()> {
    on_ranks(Way::Sharing, 2, |team, gpu, stream| {
        let (me, array, flags) = (gpu.rank(), gpu.alloc::<u32>(10)?, gpu.alloc_flags(1)?);
        let (local, one) = (gpu.device().alloc::<u32>(4)?, Signal::Set(1));
        assert_invalid(gpu.put(array.at(0, 7), &local, stream), "past the end of an array of 10");
        assert_invalid(gpu.get(array.at(0, usize::MAX), &local, stream), "past the end");
        assert_invalid(gpu.put(array.at(2, 0), &local, stream), "ranks are 0 to 1");
        assert_invalid(gpu.put(array.at(0, 0), local.slice(2..5), stream), "2..5 is not within 4");
        assert_invalid(gpu.put(array.at(0, 0), local.slice(2..5).slice(..1), stream), "not within");
        assert_invalid(gpu.put(array.at(0, 0), local.slice(..=usize::MAX), stream), "not within");
        assert_invalid(gpu.put(array.at(me, 1), array.slice(..4), stream), "overlap");
        assert_invalid(gpu.put_signal(array.at(0, 0), &local, flags.at(0, 1), one, stream), "past the end");
        assert_invalid(gpu.put_signal(array.at(0, 0), &local, flags.at(1, 0), one, stream), "must go to one");
        assert_invalid(gpu.wait_until(flags.at(1 - me, 0), Cmp::Ge, 1, stream), "only for its own");
        assert_invalid(stream.upload(&local, &[0; 5]), "must be equal");
        assert_invalid(stream.download(&local, &mut [0; 3]), "must be equal");
        assert_invalid(stream.copy(array.slice(..4), array.slice(3..7)), "overlap");
        gpu.put(array.at(0, 10), local.slice(4..), stream)?;

        let other = Gpu::new(team)?;
        assert_invalid(other.put(array.at(0, 0), &local, stream), "another Gpu");
        other.finalize()?;
        // SAFETY: each is refused.
        unsafe {
            assert_invalid(
                gpu.device().slice_from_raw([0u32; 4].as_mut_ptr(), 4),
                "one allocation of device memory",
            );
            assert_invalid(gpu.device().slice_from_raw(local.as_mut_ptr(), 1 << 30), "one allocation");
            assert_invalid(gpu.device().slice_from_raw(local.as_mut_ptr().byte_add(1), 1), "aligned");
            assert_invalid(gpu.device().stream_from_raw(2 as *mut _), "per-thread");
        }
        assert!(gpu.load_module("this is no PTX", "nor is this C++").is_err());
        Ok(())
    })
}

#[test]
fn a_bad_argument_on_all_ranks_leaves_the_team_usable() -> Result<()> {
    for way in [Way::Spinning, Way::Staged] {
        on_ranks(way, 2, |team, gpu, stream| {
            let (me, array) = (gpu.rank(), gpu.alloc::<f32>(10)?);
            let (part, integers) = (|range| array.slice(range), gpu.device().alloc::<u8>(1)?);
            assert_invalid(gpu.all_reduce(part(0..11), Op::Sum, stream), "0..11 is not within 10");
            assert_invalid(gpu.all_reduce(&array, Op::Xor, stream), "Xor does not apply to f32");
            assert_invalid(gpu.all_reduce(&integers, Op::Avg, stream), "Avg does not apply to u8");
            assert_invalid(gpu.all_reduce_into(part(0..4), part(1..5), Op::Sum, stream), "overlap");
            assert_invalid(gpu.all_reduce_into(part(0..4), part(4..9), Op::Sum, stream), "blocks");
            assert_invalid(gpu.broadcast(&array, 2, stream), "the root is rank 2");
            assert_invalid(gpu.reduce(&array, Op::Sum, usize::MAX, stream), "the root is rank");
            assert_invalid(gpu.all_gather(part(0..2), part(2..7), stream), "blocks of one length");
            assert_invalid(gpu.all_to_all(part(0..4), part(0..4), stream), "overlap");
            assert_invalid(gpu.reduce_scatter(part(0..3), part(4..5), Op::Sum, stream), "blocks");
            let varying = |counts: &[usize], from| {
                gpu.all_to_all_varying(part(0..4), counts, part(from..from + 4), &[2, 2], stream)
            };
            assert_invalid(varying(&[4], 4), "there are 1 send counts");
            assert_invalid(varying(&[usize::MAX, 5], 4), "add up to the view's 4 elements");
            assert_invalid(varying(&[2, 2], 3), "overlap");
            assert_invalid(Gpu::with_device(team, 1000 * me), "device 1000");

            // Nothing of these is queued, so one rank alone may make them.
            if me == 0 {
                assert_invalid(gpu.send(&array, 2, stream), "the target is rank 2");
                assert_invalid(gpu.recv(part(0..11), 1, stream), "not within");
                assert_invalid(gpu.send(&array, 0, stream), "needs a receive");
                let pair = |from, into, peer| {
                    gpu.group(stream, |group| {
                        group.send(part(from), peer).and_then(|()| group.recv(part(into), peer))
                    })
                };
                assert_invalid(pair(0..2, 2..5, 0), "of its type and length");
                assert_invalid(pair(0..4, 3..7, 1), "overlaps");
                let endless = gpu.group(stream, |group| {
                    loop {
                        group.send(&array, 1)?;
                    }
                });
                assert_invalid(endless, "4096 sends and receives");
            }
            stream.upload(array.slice(..1), &[2.0])?;
            gpu.all_reduce(&array, Op::Sum, stream)?;
            assert_eq!(read(stream, array.slice(..1))?, [4.0]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn streams_and_memory_of_another_device_are_refused() -> Result<()> {
    if is_real() && unicomm::gpu::devices()?.len() < 2 {
        return skip("it needs two GPUs");
    }
    on_ranks(Way::Sharing, 2, |team, gpu, stream| {
        let other = Gpu::with_device(team, 1)?;
        let (array, far_array, far_stream) =
            (gpu.alloc::<u8>(4)?, other.device().alloc::<u8>(4)?, other.device().stream()?);
        assert_invalid(gpu.put(array.at(0, 0), &far_array, stream), "the data is on");
        assert_invalid(gpu.put(array.at(0, 0), array.slice(2..), &far_stream), "the stream is on");
        assert_invalid(gpu.barrier(&far_stream), "the stream is on");
        assert_invalid(stream.upload(&far_array, &[0; 4]), "the data is on");
        // SAFETY: both are alive, and are refused.
        unsafe {
            assert_invalid(gpu.device().slice_from_raw(far_array.as_mut_ptr(), 4), "on device 1");
            assert_invalid(gpu.device().stream_from_raw(far_stream.as_raw()), "does not belong");
        }
        other.finalize()
    })
}
