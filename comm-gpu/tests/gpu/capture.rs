//! A stream that is being captured into a graph is refused, and its capture is not harmed.

use unicomm::{Cmp, Op, Result, Signal};

use crate::support::*;

#[test]
fn every_call_refuses_a_captured_stream() -> Result<()> {
    for way in [Way::Spinning, Way::Sharing, Way::Staged] {
        on_ranks(way, 2, |_, gpu, stream| {
            let (me, data, flags) = (gpu.rank(), gpu.alloc::<u32>(4)?, gpu.alloc_flags(1)?);
            let (one, local) = (data.slice(..1), gpu.device().alloc::<u32>(1)?);
            stream.upload(one, &[1])?;
            gpu.all_reduce(one, Op::Sum, stream)?;
            stream.synchronize()?;
            let collectives = || -> Result<()> {
                for outcome in [gpu.all_reduce(one, Op::Sum, stream), gpu.barrier(stream)] {
                    assert_invalid(outcome, "captured into a graph");
                }
                Ok(())
            };
            if me == 1 {
                collectives()?;
            } else {
                capture(stream, || {
                    collectives()?;
                    for outcome in [
                        gpu.put(data.at(1, 1), one, stream),
                        gpu.get(data.at(1, 1), one, stream),
                        gpu.signal(flags.at(1, 0), Signal::Add(1), stream),
                        gpu.wait_until(flags.at(0, 0), Cmp::Ge, 1, stream),
                        gpu.quiet(stream),
                        gpu.kernel_team(stream).map(drop),
                        stream.copy(one, data.slice(3..)),
                        stream.upload(one, &[7]),
                        stream.download(one, &mut [0]),
                        stream.synchronize(),
                    ] {
                        assert_invalid(outcome, "captured into a graph");
                    }
                    // This looks at every stream.
                    drop(local);
                    Ok(())
                })?;
            }
            gpu.all_reduce(one, Op::Sum, stream)?;
            assert_eq!((read(stream, &data)?, read(stream, flags.slice(..))?), (vec![4, 0, 0, 0], vec![0]));
            Ok(())
        })?;
    }
    Ok(())
}
