//! What a call among mapped ranks asks of the driver and of the host.

use unicomm::gpu::Gpu;
use unicomm::{Op, Result};

use crate::support::*;

/// The launches, all operations on streams, and the waits for the device, on this thread.
fn counts(gpu: &Gpu) -> Result<[i32; 3]> {
    let names = [c"stand_in_launches", c"stand_in_stream_operations", c"stand_in_host_waits"];
    let [launches, operations, waits] = names.map(|name| ask_stand_in(gpu.device(), name));
    Ok([launches?, operations?, waits?])
}

#[test]
fn a_mapped_call_is_one_launch_and_waits_for_no_other_rank() -> Result<()> {
    if is_real() {
        return leave_out("only the stand-in counts its calls");
    }
    on_ranks(Way::Spinning, 3, |team, gpu, stream| {
        const LONG: usize = 100_000;
        let (me, shared, local) =
            (gpu.rank(), gpu.alloc::<f32>(3 * LONG)?, gpu.device().alloc::<f32>(3 * LONG)?);
        gpu.barrier(stream)?;
        stream.synchronize()?;
        // Each rank queues everything before the next has begun, so none can be waiting for another's host.
        if me > 0 {
            team.recv::<u8>(&mut [], me - 1, 0)?;
        }
        for (len, from, to) in [
            (2, local.slice(..), shared.slice(..)),
            (LONG, local.slice(..), shared.slice(..)),
            (LONG, shared.slice(..), local.slice(..)),
        ] {
            let ([all, one], [whole, part]) =
                ([3 * len, len].map(|len| from.slice(..len)), [3 * len, len].map(|len| to.slice(..len)));
            let calls: [&dyn Fn() -> Result<()>; 12] = [
                &|| gpu.barrier(stream),
                &|| gpu.broadcast(all, 1, stream),
                &|| gpu.all_reduce(all, Op::Sum, stream),
                &|| gpu.all_reduce_into(all, whole, Op::Avg, stream),
                &|| gpu.reduce(all, Op::Max, 2, stream),
                &|| gpu.reduce_scatter(all, part, Op::Sum, stream),
                &|| gpu.all_gather(one, whole, stream),
                &|| gpu.gather(one, whole, 0, stream),
                &|| gpu.scatter(all, part, 1, stream),
                &|| gpu.all_to_all(all, whole, stream),
                &|| gpu.all_to_all_varying(all, &[len; 3], whole, &[len; 3], stream),
                &|| {
                    gpu.group(stream, |group| {
                        group.send(one, (me + 1) % 3).and_then(|()| group.recv(part, (me + 2) % 3))
                    })
                },
            ];
            for (index, call) in calls.iter().enumerate() {
                let [launches, operations, waits] = counts(gpu)?;
                call()?;
                assert_eq!(counts(gpu)?, [launches + 1, operations + 1, waits], "call {index} of {len}");
            }
        }
        if me < 2 {
            team.send::<u8>(&[], me + 1, 0)?;
        }
        stream.synchronize()
    })
}
