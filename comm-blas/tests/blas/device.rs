//! What only a context on a GPU has: device scalars, streams and other devices.

use unicomm::blas::Order::ColumnMajor;
use unicomm::blas::{AtomicsMode, Backend, Context, MathMode, Matrix, MatrixMut, PointerMode};
use unicomm::gpu::{Device, Gpu};
use unicomm::{BackendErrorKind, Complex, Error, Op, Result};

use crate::support::{
    On, alone, assert_invalid, capture, config, is_real, leave_out, on_each, on_ranks, skip,
};

on_each!(modes_start_as_defaults_and_are_kept);

fn modes_start_as_defaults_and_are_kept(on: On) -> Result<()> {
    alone(on, |context| {
        let modes =
            || Ok::<_, Error>((context.pointer_mode()?, context.atomics_mode()?, context.math_mode()?));
        assert_eq!(modes()?, (PointerMode::Host, AtomicsMode::NotAllowed, MathMode::Default));
        context.set_atomics_mode(AtomicsMode::Allowed)?;
        for math in [MathMode::Tf32, MathMode::Pedantic, MathMode::Default] {
            let outcome = context.set_math_mode(math);
            // AMD's library has each of these only in some versions.
            if outcome.is_ok() || context.library().backend != Backend::Hipblas {
                assert_eq!(outcome.and_then(|()| modes())?, (PointerMode::Host, AtomicsMode::Allowed, math));
            }
        }
        let library = context.library();
        println!("{context:?}: {library:?}");
        assert_eq!(library.path.is_none(), on == On::Rust);
        assert!(library.version.is_some() || [Backend::Cblas, Backend::Hipblas].contains(&library.backend));
        Ok(())
    })
}

#[test]
fn scalars_and_results_stay_on_gpu() -> Result<()> {
    alone(On::Gpu, |context| {
        let device = context.device().unwrap();
        let (x, y, scalars, index) =
            (device.alloc::<f64>(4)?, device.alloc(4)?, device.alloc(8)?, device.alloc(2)?);
        let at = |at| scalars.slice(at..=at);
        context.set_vector(&[1.0, -4.0, 2.0, 2.0], &x)?;
        context.set_vector(&[2.0, 0.0, 9.0, 9.0, 9.0, 9.0, 9.0, 9.0], &scalars)?;
        assert_invalid(context.scal(at(0), &x), "alpha is on a GPU, but the pointer mode is Host");
        assert_invalid(context.nrm2_into(&x, at(2)), "pointer mode is Host");

        context.set_pointer_mode(PointerMode::Device)?;
        assert_eq!(context.pointer_mode()?, PointerMode::Device);
        let (a, mut c) = (Matrix::new(&x, 2, 2, ColumnMajor)?, MatrixMut::new(&y, 2, 2, ColumnMajor)?);
        assert_invalid(context.scal(2.0, &x), "alpha is on the host, but the pointer mode is Device");
        assert_invalid(context.gemm(at(0), a, a, 0.0, &mut c), "beta is on the host");
        assert_invalid(context.dot(&x, &x), "the result is on the host");
        assert_invalid(context.scal(&scalars, &x), "alpha has 8 elements");
        assert_invalid(context.scal(at(8), &x), "not within 8 elements");
        assert_invalid(context.scal(x.slice(..1), &x), "overlaps alpha");
        assert_invalid(context.asum_into(&x, x.slice(3..)), "overlaps x");

        context.dot_into(&x, &x, at(2))?;
        context.dotc_into(&x, &x, at(3))?;
        context.nrm2_into(&x, at(4))?;
        context.asum_into(&x, at(5))?;
        context.nrm2_into(x.slice(..0), at(6))?;
        context.iamax_one_based_into(&x, index.slice(1..))?;
        context.gemm(at(0), a, a, at(1), &mut c)?;
        context.axpy(at(5), &x, &y)?;
        context.scal(at(0), &y)?;
        let (mut results, mut vector, mut indices) = ([0.0; 8], [0.0; 4], [9; 2]);
        context.get_vector(&scalars, &mut results)?;
        context.get_vector(&y, &mut vector)?;
        context.stream()?.download(&index, &mut indices)?;
        assert_eq!(results.map(|it| (it * 1e6).round() / 1e6), [2.0, 0.0, 25.0, 25.0, 5.0, 9.0, 0.0, 9.0]);
        assert_eq!((vector, indices), ([-10.0, -120.0, 60.0, 20.0], [0, 2]));

        // A conjugate takes a copy, whose own scalars are on the host.
        let numbers = device.alloc::<Complex<f32>>(5)?;
        context.set_vector(
            &[(1.0, 2.0), (3.0, 0.0), (0.0, 1.0), (0.0, 0.0)].map(|(re, im)| Complex::new(re, im)),
            numbers.slice(..4),
        )?;
        let matrix = |at| Matrix::new(numbers.slice(at..), 1, 1, ColumnMajor);
        let c = MatrixMut::new(numbers.slice(4..), 1, 1, ColumnMajor)?;
        context.gemm(
            numbers.slice(2..3),
            matrix(0)?.adjoint().transpose(),
            matrix(1)?,
            numbers.slice(3..4),
            c,
        )?;
        let mut product = [Complex::ZERO];
        context.get_vector(numbers.slice(4..), &mut product)?;
        assert_eq!((product, context.pointer_mode()?), ([Complex::new(6.0, 3.0)], PointerMode::Device));
        Ok(())
    })
}

#[test]
fn products_and_collectives_share_a_stream_on_gpu() -> Result<()> {
    let Some(config) = config(On::Gpu) else { return Ok(()) };
    config.processes(2, |team| {
        let gpu = Gpu::new(&team)?;
        let (context, stream, data) = (Context::new(&gpu)?, gpu.device().stream()?, gpu.alloc::<f32>(1000)?);
        assert_ne!(context.stream()?.as_raw(), stream.as_raw());
        context.set_stream(&stream)?;
        assert_eq!(context.stream()?.as_raw(), stream.as_raw());
        context.set_vector_async(&[1.0; 1000], &data)?;
        for _ in 0..4 {
            context.scal(team.rank() as f32 + 1.0, &data)?;
            gpu.all_reduce(&data, Op::Sum, &stream)?;
        }
        // The context keeps the stream.
        drop(stream);
        assert_eq!(context.asum(&data)?, 81_000.0);
        gpu.finalize().and_then(|()| team.finalize())
    })
}

#[test]
fn memory_must_be_where_the_context_is_on_gpu() -> Result<()> {
    on_ranks(On::Gpu, 1, |team, context| {
        let (device, on_host) = (context.device().unwrap(), Context::new(team)?);
        let array = device.alloc::<Complex<f64>>(4)?;
        assert_invalid(context.nrm2(&[1.0f32]), "x is on the host, but must be on");
        assert_invalid(context.set_vector(&array, &array), "but must be on the host");
        assert_invalid(context.nrm2(array.slice(2..5)), "not within 4 elements");
        assert_invalid(on_host.nrm2(&array), "but must be on the host");
        assert_invalid(on_host.scal(array.slice(..1), &mut [Complex::ONE]), "the context is on the host");
        // SAFETY: it lies within the array.
        let shifted = unsafe { device.slice_from_raw(array.as_mut_ptr().byte_add(8), 2) }?;
        assert_invalid(context.nrm2(shifted), "not aligned");
        Ok(())
    })
}

#[test]
fn each_context_keeps_to_its_device_on_gpu() -> Result<()> {
    if is_real() && unicomm::gpu::devices()?.len() < 2 {
        return skip("it needs two GPUs");
    }
    alone(On::Gpu, |context| {
        let device = context.device().unwrap();
        let (array, other) =
            (device.alloc::<Complex<f64>>(4)?, Device::open(usize::from(device.number() == 0))?);
        let (there, second) = (other.alloc::<f32>(1)?, Context::new(&other)?);
        assert_invalid(context.nrm2(&there), &format!("x is on {other}, but must be on {device}"));
        assert_invalid(context.set_stream(&other.stream()?), "the stream is on");
        // Each makes its own device current.
        second.set_vector(&[-2.0], &there)?;
        assert_eq!((second.asum(&there)?, context.asum(&array)?, second.nrm2(&there)?), (2.0, 0.0, 2.0));
        Ok(())
    })
}

#[test]
fn a_vendors_status_keeps_its_code() -> Result<()> {
    if is_real() {
        return leave_out("only the stand-in fails on demand");
    }
    alone(On::Gpu, |context| {
        let array = context.device().unwrap().alloc::<f32>(comm_test::gpu::blas_stand_in::FAILING_LENGTH)?;
        let unsupported = if context.library().backend == Backend::Cublas { 15 } else { 7 };
        match context.scal(2.0, &array) {
            Err(Error::Backend { kind: BackendErrorKind::Unsupported, code, detail, .. })
                if code == unsupported =>
            {
                assert!(detail.contains("Sscal") && detail.contains("STATUS_NOT_SUPPORTED"), "{detail}")
            }
            other => panic!("{other:?}"),
        }
        context.scal(2.0, array.slice(1..))
    })
}

#[test]
fn a_captured_stream_is_refused_on_gpu() -> Result<()> {
    alone(On::Gpu, |context| {
        let array = context.device().unwrap().alloc::<f32>(1)?;
        context.set_vector(&[3.0], &array)?;
        capture(&context.stream()?, || {
            assert_invalid(context.scal(2.0, &array), "captured into a graph");
            assert_invalid(context.set_vector_async(&[1.0], &array), "captured into a graph");
            context.pointer_mode().map(drop)
        })?;
        assert_eq!(context.asum(&array)?, 3.0);
        Ok(())
    })
}
