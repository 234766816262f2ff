//! dot, nrm2 and SUMMA across a team, against serial loops.

use unicomm::blas::Order::RowMajor;
use unicomm::blas::{Context, Grid, Matrix, MatrixMut, Number};
use unicomm::{Complex, Error, Result, Team, f16};

use crate::data::{Buffer, FORMS, Table, Value, Wide, held};
use crate::support::{On, assert_invalid, config, for_each_number, is_real, on_each, on_ranks};

on_each!(dots_and_norms_are_those_of_the_whole, summa_agrees_on_any_grid);

fn dots_and_norms_are_those_of_the_whole(on: On) -> Result<()> {
    fn check<T: Value + Number<Real: Value>>(team: &Team, context: &Context) -> Result<()> {
        let [mut left, mut right] = Buffer::<T>::several(context)?;
        let (mine, [xs, ys]) = (
            [0..7, 7..7, 7..20][team.rank()].clone(),
            [1, 2].map(|seed| Table::random::<T>(seed, 1, 20).values),
        );
        let (x, y) = (left.load(&xs[mine.clone()])?.view(), right.load(&ys[mine.clone()])?.view());
        assert_eq!(context.team_dot(team, x, y)?.widen(), xs.iter().zip(&ys).map(|(x, y)| x * y).sum());
        assert_eq!(
            context.team_dotc(team, x, y)?.widen(),
            xs.iter().zip(&ys).map(|(x, y)| x.conj() * y).sum()
        );
        let norm = xs.iter().map(Wide::norm_sqr).sum::<f64>().sqrt();
        let huge = if size_of::<T::Real>() == 4 { 1e30 } else { 1e200 };
        for scale in [1.0, huge, 1.0 / huge, 0.0] {
            let scaled: Vec<_> = xs[mine.clone()].iter().map(|x| x * scale).collect();
            let found = context.team_nrm2(team, left.load(&scaled)?.view())?.widen().re;
            assert!((found - norm * scale).abs() <= 1e-6 * norm * scale, "{found} for {norm} times {scale}");
        }
        // One rank's mistake is an error on all, and leaves the team usable.
        let x = left.load(&xs[..mine.len() + usize::from(team.rank() == 1)])?.view();
        assert_invalid(
            context.team_dot(team, x, y),
            if team.rank() == 1 { "must be equal" } else { "failed on rank 1" },
        );
        Ok(())
    }
    on_ranks(on, 3, |team, context| for_each_number!(check(team, context)))
}

/// Multiplies with each rank's blocks in forms of its own.
fn summa<T: Value<Factor: Value>>(
    team: &Team,
    context: &Context,
    grid: &Grid,
    sizes: &[[usize; 3]],
) -> Result<()> {
    let [mut left, mut right, mut output] = Buffer::<T>::several(context)?;
    for (turn, &[m, n, k]) in sizes.iter().enumerate() {
        let (alpha, beta) = (held::<T>(2.0, -1.0), held::<T>((turn % 3) as f64, 0.0));
        let (a, b, c) = (
            Table::random::<T>(turn, m, k),
            Table::random::<T>(turn + 9, k, n),
            Table::output::<T>(beta, m, n),
        );
        let expected = Table::product(alpha, &a, &b, beta, &c).block(grid.block_of(m, n));
        let [a, b, c] = [a, b, c].map(|whole| whole.block(grid.block_of(whole.rows, whole.columns)));
        let seed = team.rank() + turn;
        let forms = [FORMS[seed % 6], FORMS[(seed * 5 + 3) % 6], FORMS[seed / 2 % 2]];
        context.summa(
            grid,
            Value::narrow(alpha),
            forms[0].view(left.load(&forms[0].lay_out(&a))?.view(), &a)?,
            forms[1].view(right.load(&forms[1].lay_out(&b))?.view(), &b)?,
            Value::narrow(beta),
            forms[2].view_mut(output.load(&forms[2].lay_out(&c))?.view_mut(), &c)?,
        )?;
        output.expect(&forms[2].lay_out(&expected), (m, n, k, grid.shape(), grid.position()))?;
    }
    Ok(())
}

/// Some leave ranks with nothing, and the last takes several steps for each owner.
const SIZES: [[usize; 3]; 7] =
    [[7, 5, 9], [1, 1, 1], [4, 6, 0], [2, 11, 3], [0, 3, 3], [12, 1, 5], [5, 4, 3301]];

fn summa_agrees_on_any_grid(on: On) -> Result<()> {
    let grids: &[(usize, &[usize])] = match on {
        On::Rust => &[(1, &[1]), (3, &[1, 3]), (6, &[3, 2])],
        On::Gpu if is_real() => &[(4, &[2])],
        _ => &[(2, &[2]), (4, &[2])],
    };
    for &(ranks, columns) in grids {
        on_ranks(on, ranks, |team, context| {
            assert_eq!(Grid::new(team)?.shape(), [(1, 1), (1, 2), (1, 3), (2, 2), (1, 5), (2, 3)][ranks - 1]);
            for &columns in columns {
                let grid = Grid::with_columns(team, columns)?;
                summa::<f64>(team, context, &grid, &SIZES)?;
                summa::<Complex<f32>>(team, context, &grid, &SIZES[..6])?;
                if on == On::Gpu {
                    summa::<f16>(team, context, &grid, &SIZES[..2])?;
                }
                grid.finalize()?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn summa_spans_nodes() -> Result<()> {
    let each = config(On::Rust).unwrap().timeout(std::time::Duration::from_secs(60)).threads_on_nodes(
        &[0, 1, 1, 0],
        |team| {
            let grid = Grid::new(&team)?;
            summa::<f64>(&team, &Context::new(&team)?, &grid, &SIZES)?;
            grid.finalize().and_then(|()| team.finalize())
        },
    );
    each.map(drop)
}

#[test]
fn blocks_that_do_not_fit_are_an_error_on_every_rank() -> Result<()> {
    fn ones<T: Value<Factor: Value>>(
        context: &Context,
        grid: &Grid,
        [m, k_of_a, k_of_b, n, c_rows]: [usize; 5],
    ) -> Result<T> {
        let (ones, mut c) = ([T::narrow(Wide::ONE); 16], [T::narrow(Wide::ZERO); 16]);
        let (a, b) = (Matrix::new(&ones, m, k_of_a, RowMajor)?, Matrix::new(&ones, k_of_b, n, RowMajor)?);
        let one = Value::narrow(Wide::ONE);
        context.summa(grid, one, a, b, one, MatrixMut::new(&mut c, c_rows, n, RowMajor)?).map(|()| c[0])
    }
    on_ranks(On::Rust, 2, |team, context| {
        assert_invalid(Grid::with_columns(team, 3), "do not fill rows of 3");
        let (grid, me) = (Grid::new(team)?, team.rank());
        assert_invalid(ones::<f64>(context, &grid, [2 + me, 2, 4, 2, 2 + me]), "have 2 and 3 rows of a");
        assert_invalid(
            ones::<f64>(context, &grid, [2, 2, 3, 2, 2]),
            "a has 4 columns in all and b has 3 rows",
        );
        assert_invalid(ones::<f64>(context, &grid, [2, 2, 4, 2, 2 + me]), "on rank 1, a is 2 x 2");
        let fitting = [2, 2, 4, 2, 2];
        let with = |other: fn(&Context, &Grid, [usize; 5]) -> Result<()>| {
            if me == 0 {
                ones::<f64>(context, &grid, fitting).map(drop)
            } else {
                other(context, &grid, fitting)
            }
        };
        let halves = with(|context, grid, sizes| ones::<f16>(context, grid, sizes).map(drop));
        assert_invalid(halves, if me == 0 { "failed on rank 1" } else { "need a context on a GPU" });
        // The cut need not be even.
        assert_eq!(ones::<f64>(context, &grid, [2, 4 * me, 4, 1 + 2 * me, 2])?, 4.0);
        grid.finalize()
    })
}

#[track_caller]
fn assert_mismatch<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let is_right =
        matches!(&outcome, Err(error @ Error::Mismatch { .. }) if error.to_string().contains(words));
    assert!(is_right, "expected a mismatch with {words:?}, and got {outcome:?}");
}

#[test]
fn ranks_that_disagree_get_a_mismatch() -> Result<()> {
    fn product<T: Value<Factor: Value>>(context: &Context, grid: &Grid) -> Result<()> {
        let (ones, mut c, one) =
            ([T::narrow(Wide::ONE); 3], [T::narrow(Wide::ZERO)], Value::narrow(Wide::ONE));
        let (a, b) = (Matrix::new(&ones, 1, 1, RowMajor)?, Matrix::new(&ones, 3, 1, RowMajor)?);
        context.summa(grid, one, a, b, one, MatrixMut::new(&mut c, 1, 1, RowMajor)?)
    }
    on_ranks(On::Rust, 3, |world, context| {
        let (grid, is_odd) = (Grid::new(world)?, world.rank() == 2);
        product::<f64>(context, &grid)?;
        assert_mismatch(
            if is_odd { product::<f32>(context, &grid) } else { product::<f64>(context, &grid) },
            "ranks 0-1 called summa of f64 on the host; rank 2 called summa of f32 on the host",
        );
        assert!(product::<f64>(context, &grid).is_err());

        let x = [Complex::new(1.0f32, 2.0)];
        type Call<'a> = &'a dyn Fn(&Team) -> Result<()>;
        let dot = |team: &Team| context.team_dot(team, &x, &x).map(drop);
        let dotc = |team: &Team| context.team_dotc(team, &x, &x).map(drop);
        let cases: [(Call<'_>, Call<'_>, &str); 4] = [
            (&dot, &dotc, "ranks 0-1 called team_dot of Complex<f32>; rank 2 called team_dotc of"),
            (&dotc, &dot, "ranks 0-1 called team_dotc of Complex<f32>; rank 2 called team_dot of"),
            (&dot, &|team| context.team_dot(team, &[1.0f64], &[1.0]).map(drop), "f64"),
            (&dot, &|team| context.team_nrm2(team, &x).map(drop), "rank 2 called team_nrm2"),
        ];
        for (usual, odd, words) in cases {
            let team = world.duplicate()?;
            assert_mismatch(if is_odd { odd(&team) } else { usual(&team) }, words);
            assert!(dot(&team).is_err());
            world.barrier()?;
        }
        Ok(())
    })
}

#[test]
fn a_rank_that_leaves_a_product_is_named_on_every_other() -> Result<()> {
    config(On::Rust).unwrap().processes(4, |team| {
        let (grid, context) = (Grid::new(&team)?, Context::new(&team)?);
        let (ones, mut c) = (vec![1.0f32; 1 << 22], [0.0]);
        let (a, b) = (Matrix::new(&ones, 1, 1 << 22, RowMajor)?, Matrix::new(&ones, 1 << 22, 1, RowMajor)?);
        let mut c = MatrixMut::new(&mut c, 1, 1, RowMajor)?;
        team.barrier()?;
        if team.rank() == 3 {
            // Almost all of the time goes to the steps, so this ends the process in the middle of one.
            std::thread::spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(200));
                std::process::exit(0)
            });
        }
        let error =
            std::iter::repeat_with(|| context.summa(&grid, 1.0, a, b, 0.0, &mut c)).find_map(Result::err);
        assert!(matches!(error, Some(Error::PeerLost { rank: 3, .. })), "{error:?}");
        Ok(())
    })
}
