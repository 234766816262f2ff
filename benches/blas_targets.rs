//! Measures BLAS against its targets, each as a ratio in one run: a product of 512 cubed through a context
//! against the library's own call, and SUMMA on two ranks against two products that need no communication.
//!
//! Run it as `cargo bench -p benches --bench blas_targets`. It needs a CBLAS, and two cores with nothing else to do.

use std::ffi::c_int;
use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use unicomm::blas::{Context, Grid, Matrix, MatrixMut, Order::ColumnMajor};
use unicomm::{Config, Op, Team};

/// `cblas_dgemm`, whose integers may have either width.
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    c_int, c_int, c_int, i64, i64, i64, f64, *const f64, i64, *const f64, i64, f64, *mut f64, i64,
);

fn main() -> Result<()> {
    let world = Config::new().ranks(2).blas_threads(1).init()?;
    ensure!(world.size() == 2, "this measures 2 ranks, and was started with {}", world.size());
    let context = Context::new(&world)?;
    let path =
        context.library().path.as_ref().context("this compares with a CBLAS, and none is installed")?;
    // SAFETY: the library is loaded already and stays so, and that is the type of its symbol.
    let gemm: Gemm = unsafe { *libloading::Library::new(path)?.get(c"cblas_dgemm")? };
    // C = A * B, where A is m x k and B is k x n.
    let direct = |(m, n, k): (usize, usize, usize), a: &[f64], b: &[f64], c: &mut [f64]| {
        assert!(a.len() >= m * k && b.len() >= k * n && c.len() >= m * n);
        let (m, n, k) = (m as i64, n as i64, k as i64);
        // SAFETY: the matrices fit.
        unsafe { gemm(102, 111, 111, m, n, k, 1.0, a.as_ptr(), m, b.as_ptr(), k, 0.0, c.as_mut_ptr(), m) }
    };

    if world.rank() == 0 {
        println!("{}, one thread for each rank; medians of pairs of runs", context.library());
        for (n, repeats, pairs) in [(4, 10_000, 101), (512, 1, 601)] {
            let (a, b, mut c) = (filled(n * n), filled(n * n), filled(n * n));
            let (seconds, ratio) = paired(pairs, |is_ours| {
                let start = Instant::now();
                for _ in 0..repeats {
                    let (a, b, c) = black_box((&a, &b, &mut c));
                    if is_ours {
                        let (a, b) = (Matrix::new(a, n, n, ColumnMajor)?, Matrix::new(b, n, n, ColumnMajor)?);
                        context.gemm(1.0, a, b, 0.0, MatrixMut::new(c, n, n, ColumnMajor)?)?;
                    } else {
                        direct((n, n, n), a, b, c);
                    }
                }
                Ok(start.elapsed().as_secs_f64() / f64::from(repeats))
            })?;
            let [theirs, ours] = seconds.map(|seconds| seconds * 1e6);
            let target = if n == 512 { " (target: at most 1.02)" } else { "" };
            println!(
                "gemm, {n} cubed: {ours:.3} us, and {theirs:.3} us directly; {ratio:.4} times the time{target}"
            );
        }
    }
    summa(&world, &context, &direct)?;
    Ok(world.finalize()?)
}

type Direct<'a> = &'a dyn Fn((usize, usize, usize), &[f64], &[f64], &mut [f64]);

/// The peer does the same arithmetic on each rank, with the whole of A at hand.
fn summa(world: &Team, context: &Context, direct: Direct<'_>) -> Result<()> {
    const N: usize = 4096;
    let grid = Grid::new(world)?;
    let mine = grid.block_of(N, N).1;
    let (a, b, mut c) = (filled(N * N), filled(N * mine.len()), filled(N * mine.len()));
    let mut first = None;
    let (seconds, ratio) = paired(7, |is_ours| {
        world.barrier()?;
        let start = Instant::now();
        if is_ours {
            let a = Matrix::new(&a[mine.start * N..], N, mine.len(), ColumnMajor)?;
            let b = Matrix::new(&b, N, mine.len(), ColumnMajor)?;
            context.summa(&grid, 1.0, a, b, 0.0, MatrixMut::new(&mut c, N, mine.len(), ColumnMajor)?)?;
        } else {
            direct((N, mine.len(), N), &a, &b, &mut c);
        }
        let mut slowest = [start.elapsed().as_secs_f64()];
        world.all_reduce(&mut slowest, Op::Max)?;
        ensure!(*first.get_or_insert_with(|| c.clone()) == c, "the two products differ");
        c.fill(f64::NAN);
        Ok(slowest[0])
    })?;
    if world.rank() == 0 {
        let [theirs, ours] = seconds.map(|seconds| 2e-9 * (N as f64).powi(3) / seconds);
        println!(
            "SUMMA, n = {N}, 2 ranks: {ours:.1} GFLOP/s, and {theirs:.1} for two independent products; \
             {:.3} of their speed (target: at least 0.85)",
            1.0 / ratio
        );
    }
    Ok(grid.finalize()?)
}

/// Whole numbers, so that products can be compared exactly.
fn filled(len: usize) -> Vec<f64> {
    (0..len).map(|at| (at % 11) as f64 - 5.0).collect()
}

/// The median seconds of the peer and of ours, and the median of ours over the peer's. They take turns to go first.
fn paired(pairs: usize, mut time: impl FnMut(bool) -> Result<f64>) -> Result<([f64; 2], f64)> {
    let mut all = vec![[0.0; 2]; pairs];
    for (at, pair) in all.iter_mut().enumerate() {
        for side in [at % 2, 1 - at % 2] {
            pair[side] = time(side == 1)?;
        }
    }
    let median = |of: fn(&[f64; 2]) -> f64| {
        let mut values: Vec<_> = all.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values[pairs / 2]
    };
    Ok(([median(|pair| pair[0]), median(|pair| pair[1])], median(|pair| pair[1] / pair[0])))
}
