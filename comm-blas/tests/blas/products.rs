//! gemv and gemm against plain loops, over orders, transposes, strides and odd shapes.

use unicomm::blas::{Context, Matrix, MatrixMut, Number, Order, Vector, VectorMut};
use unicomm::{Complex, Result, bf16, f16};

use crate::data::{Buffer, FORMS, NAN, Table, Value, Wide, held, spread};
use crate::support::{On, alone, config, for_each_number, on_each, on_ranks};

on_each!(gemv_agrees, gemm_agrees, batches_agree, blocks_of_a_matrix_are_matrices);

/// Pairs of `alpha` and `beta`.
fn factors<T: Value>(turn: usize) -> (Wide, Wide) {
    let all =
        [[2.0, -1.0, 0.0, 0.0], [1.0, 0.0, 1.0, 0.0], [-1.0, 2.0, 3.0, 1.0], [0.0, 0.0, -2.0, 1.0], [0.0; 4]];
    let [a, b, c, d] = all[turn % all.len()];
    (held::<T>(a, b), held::<T>(c, d))
}

fn gemv_agrees(on: On) -> Result<()> {
    fn check<T: Value + Number>(context: &Context) -> Result<()> {
        let [mut matrix, mut input, mut output] = Buffer::<T>::several(context)?;
        let mut turn = 0;
        for (rows, columns) in [(0, 3), (3, 0), (1, 1), (1, 5), (6, 1), (7, 5), (19, 34)] {
            for (form, (x_stride, y_stride)) in
                FORMS.into_iter().flat_map(|form| [(form, (1, 1)), (form, (3, 2))])
            {
                turn += 1;
                let (alpha, beta) = factors::<T>(turn);
                let (a, x) = (Table::random::<T>(turn, rows, columns), Table::random::<T>(1, columns, 1));
                let y = Table::output::<T>(beta, rows, 1);
                context.gemv(
                    T::narrow(alpha),
                    form.view(matrix.load(&form.lay_out(&a))?.view(), &a)?,
                    Vector::strided(input.load(&spread(&x.values, x_stride))?.view(), columns, x_stride)?,
                    T::narrow(beta),
                    VectorMut::strided(
                        output.load(&spread(&y.values, y_stride))?.view_mut(),
                        rows,
                        y_stride,
                    )?,
                )?;
                let expected = spread(&Table::product(alpha, &a, &x, beta, &y).values, y_stride);
                output.expect(&expected, (rows, columns, form, x_stride, alpha, beta))?;
            }
        }
        Ok(())
    }
    alone(on, |context| for_each_number!(check(context)))
}

fn gemm_agrees(on: On) -> Result<()> {
    alone(on, |context| for_each_number!(every_form(context)))
}

#[test]
fn halves_agree_on_gpu() -> Result<()> {
    alone(On::Gpu, |context| {
        every_form::<f16>(context)?;
        every_form::<bf16>(context)?;
        batches::<f16>(context)?;
        batches::<bf16>(context)
    })
}

fn every_form<T: Value<Factor: Value>>(context: &Context) -> Result<()> {
    let mut buffers = Buffer::<T>::several(context)?;
    let shapes = [(1, 1, 1), (5, 3, 7), (1, 6, 2), (4, 1, 9), (3, 4, 0), (0, 2, 3), (2, 0, 3), (17, 9, 11)];
    // Every form meets every other on one shape, and the other shapes take turns.
    for turn in 0..FORMS.len() * FORMS.len() * 2 {
        for shape in [shapes[1], shapes[turn % 7], shapes[7 - turn % 3]] {
            multiply(context, &mut buffers, shape, [turn % 6, turn / 6 % 6, turn / 36], turn + shape.0)?;
        }
    }
    Ok(())
}

fn multiply<T: Value<Factor: Value>>(
    context: &Context,
    [left, right, output]: &mut [Buffer<T>; 3],
    (m, n, k): (usize, usize, usize),
    forms: [usize; 3],
    turn: usize,
) -> Result<()> {
    let ((alpha, beta), forms) = (factors::<T>(turn), forms.map(|form| FORMS[form]));
    let (a, b, c) =
        (Table::random::<T>(turn, m, k), Table::random::<T>(turn + 1, k, n), Table::output::<T>(beta, m, n));
    context.gemm(
        T::Factor::narrow(alpha),
        forms[0].view(left.load(&forms[0].lay_out(&a))?.view(), &a)?,
        forms[1].view(right.load(&forms[1].lay_out(&b))?.view(), &b)?,
        T::Factor::narrow(beta),
        forms[2].view_mut(output.load(&forms[2].lay_out(&c))?.view_mut(), &c)?,
    )?;
    output.expect(&forms[2].lay_out(&Table::product(alpha, &a, &b, beta, &c)), (m, n, k, forms, alpha, beta))
}

fn batches_agree(on: On) -> Result<()> {
    alone(on, |context| for_each_number!(batches(context)))
}

fn batches<T: Value<Factor: Value>>(context: &Context) -> Result<()> {
    let [mut left, mut right, mut output] = Buffer::<T>::several(context)?;
    for turn in 0..36 {
        let (count, (m, n, k)) = ([3, 2, 0, 4, 1][turn % 5], (5, 3, if turn % 11 == 1 { 0 } else { 4 }));
        let (forms, (alpha, beta)) =
            ([turn % 6, turn / 6, turn % 7 % 2].map(|form| FORMS[form]), factors::<T>(turn / 2));
        let is_shared = turn % 4 == 0;
        let a = |at| Table::random::<T>(turn + at, m, k);
        let b = |at| Table::random::<T>(if is_shared { 7 } else { 7 + at }, k, n);
        let c = Table::output::<T>(beta, m, n);
        // The memory of a batch with one element between its matrices, and the stride of that.
        let batch = |side: usize, count: usize, table: &dyn Fn(usize) -> Table| {
            let all: Vec<_> = (0..count.max(1)).map(|at| forms[side].lay_out(&table(at))).collect();
            (all.join(&NAN), all[0].len() + 1)
        };
        let ((all_a, a_stride), (all_c, c_stride)) = (batch(0, count, &a), batch(2, count, &|_| c.clone()));
        let (all_b, b_stride) = batch(1, if is_shared { 1 } else { count }, &b);
        context.gemm_batched(
            count,
            T::Factor::narrow(alpha),
            (forms[0].view(left.load(&all_a)?.view(), &a(0))?, a_stride),
            (forms[1].view(right.load(&all_b)?.view(), &b(0))?, if is_shared { 0 } else { b_stride }),
            T::Factor::narrow(beta),
            (forms[2].view_mut(output.load(&all_c)?.view_mut(), &c)?, c_stride),
        )?;
        let products = batch(2, count, &|at| Table::product(alpha, &a(at), &b(at), beta, &c)).0;
        output.expect(if count == 0 { &all_c } else { &products }, (turn, count, forms))?;
    }
    Ok(())
}

fn blocks_of_a_matrix_are_matrices(on: On) -> Result<()> {
    alone(on, |context| {
        let [mut input, mut output] = Buffer::<f64>::several(context)?;
        let (a, c) = (Table::random::<f64>(1, 7, 9), Table::random::<f64>(2, 6, 8));
        let (left, right) = (a.block((1..4, 2..7)), a.block((2..7, 5..9)));
        let product = Table::product(Wide::ONE, &left, &right, Wide::ZERO, &c.block((0..3, 0..4)));
        // The product goes, transposed, into the last four rows.
        let is_inside = |row, column| row >= 2 && (1..4).contains(&column);
        let expected =
            Table::of(6, 8, |i, j| if is_inside(i, j) { product.at(j - 1, i - 2) } else { c.at(i, j) });
        for (form, c_form) in FORMS.into_iter().zip(FORMS[..2].iter().cycle()) {
            let whole = form.view(input.load(&form.lay_out(&a))?.view(), &a)?;
            let mut target = c_form.view_mut(output.load(&c_form.lay_out(&c))?.view_mut(), &c)?;
            assert_eq!(whole.block(7..7, 9..9)?.rows(), 0);
            context.gemm(
                1.0,
                whole.block(1..4, 2..7)?,
                whole.block(2..7, 5..9)?,
                0.0,
                target.block(2..6, 1..4)?.transpose(),
            )?;
            output.expect(&c_form.lay_out(&expected), form)?;
        }
        Ok(())
    })
}

#[test]
fn the_built_in_product_is_the_same_on_several_threads() -> Result<()> {
    config(On::Rust).unwrap().blas_threads(3).processes(1, |team| {
        let context = Context::new(&team)?;
        // The factors are so regular that the answer needs no cubic loop.
        for (m, n, k) in [(700, 41, 600), (41, 700, 600)] {
            let a: Vec<f32> = (0..m * k).map(|at| (at / k) as f32).collect();
            let b: Vec<f32> = (0..k * n).map(|at| if at < n { at as f32 + 1.0 } else { 1.0 }).collect();
            let mut c = vec![f32::NAN; m * n];
            let (a, b) = (Matrix::new(&a, m, k, Order::RowMajor)?, Matrix::new(&b, k, n, Order::RowMajor)?);
            context.gemm(1.0, a, b, 0.0, MatrixMut::new(&mut c, m, n, Order::ColumnMajor)?)?;
            assert!((0..m * n).all(|at| c[at] == (at % m * (k + at / m)) as f32), "{m} x {n}");
        }
        team.finalize()
    })
}

#[test]
fn a_symmetric_array_is_multiplied_where_it_lies() -> Result<()> {
    on_ranks(On::Rust, 2, |team, context| {
        let (mut array, factor) =
            (team.alloc::<Complex<f32>>(4)?, Complex::new(team.rank() as f32 + 1.0, 0.0));
        let column = [Complex::new(1.0, 0.0), Complex::new(0.0, 2.0)];
        let column = Matrix::new(&column, 2, 1, Order::RowMajor)?;
        team.with_local(&mut array, |mine| {
            context.gemm(
                factor,
                column,
                column.adjoint(),
                Complex::ZERO,
                MatrixMut::new(mine, 2, 2, Order::RowMajor)?,
            )
        })??;
        let mut second = [Complex::ZERO; 4];
        team.get(array.at(1, 0), &mut second)?;
        assert_eq!(second.map(|it| (it.re, it.im)), [(2.0, 0.0), (0.0, -4.0), (0.0, 4.0), (8.0, 0.0)]);
        team.barrier()
    })
}
