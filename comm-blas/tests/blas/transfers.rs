//! Set and get of vectors and matrices.

use unicomm::blas::Order::{ColumnMajor, RowMajor};
use unicomm::blas::{Context, Matrix, MatrixMut, Vector, VectorMut};
use unicomm::{Complex, Result, f16};

use crate::data::{Buffer, FORMS, NAN, Table, Value, Wide, assert_same, spread};
use crate::support::{On, alone, on_each};

on_each!(keep_values_and_leave_gaps_alone);

fn keep_values_and_leave_gaps_alone(on: On) -> Result<()> {
    alone(on, |context| {
        for is_queued in [false, true] {
            vectors::<f32>(context, is_queued)?;
            vectors::<Complex<f64>>(context, is_queued)?;
            matrices::<f16>(context, is_queued)?;
            matrices::<f64>(context, is_queued)?;
        }
        Ok(())
    })
}

#[test]
fn long_ones_go_in_pieces_on_gpu() -> Result<()> {
    alone(On::Gpu, |context| {
        const LEN: usize = 600_000;
        let data: Vec<f64> = (0..LEN).map(|at| at as f64).collect();
        for (rows, columns) in [(LEN, 1), (1000, 600)] {
            let (array, mut back) = (context.device().unwrap().alloc::<f64>(LEN)?, vec![0.0; LEN]);
            let mut there = MatrixMut::new(&array, rows, columns, ColumnMajor)?;
            context.set_matrix(Matrix::new(&data, rows, columns, ColumnMajor)?, &mut there)?;
            context.get_matrix(&there, MatrixMut::new(&mut back, rows, columns, RowMajor)?)?;
            assert!(
                (0..LEN).all(|at| back[at] == data[at % columns * rows + at / columns]),
                "{rows} x {columns}"
            );
        }
        Ok(())
    })
}

fn narrowed<T: Value>(memory: &[Wide]) -> Vec<T> {
    memory.iter().map(|&value| T::narrow(value)).collect()
}

fn vectors<T: Value>(context: &Context, is_queued: bool) -> Result<()> {
    let [mut buffer] = Buffer::<T>::several(context)?;
    for (len, here, there) in
        [(0, 2, 2), (1, 4, 3), (9, 1, 1), (9, 2, 1), (9, 1, 3), (40, 3, 2), (5000, 1, 1)]
    {
        let values = Table::random::<T>(len, 1, len).values;
        let (near, far) = (spread(&values, here), spread(&values, there));
        let mut host = narrowed::<T>(&near);
        let from = Vector::strided(&host, len, here)?;
        let to = VectorMut::strided(buffer.load(&vec![NAN; far.len()])?.view_mut(), len, there)?;
        if is_queued { context.set_vector_async(from, to) } else { context.set_vector(from, to) }?;
        host.fill(T::narrow(NAN));
        buffer.expect(&far, (len, here, there))?;

        let (from, to) =
            (Vector::strided(buffer.view(), len, there)?, VectorMut::strided(&mut host, len, here)?);
        if is_queued {
            let download = context.get_vector_async(from)?;
            // What comes later on the stream does not show.
            buffer.load(&vec![NAN; far.len()])?;
            context.synchronize()?;
            assert!(download.is_done()?);
            download.into_vector(to)?;
        } else {
            context.get_vector(from, to)?;
        }
        assert_same(&host, &near, (len, here, there));
    }
    Ok(())
}

fn matrices<T: Value>(context: &Context, is_queued: bool) -> Result<()> {
    let [mut buffer] = Buffer::<T>::several(context)?;
    for (rows, columns) in [(0, 3), (1, 4), (5, 3), (37, 18)] {
        for turn in 0..8 {
            let (table, here, there) =
                (Table::random::<T>(turn, rows, columns), FORMS[turn / 2], FORMS[turn % 2]);
            let (host, far) = (narrowed::<T>(&here.lay_out(&table)), there.lay_out(&table));
            let from = here.view((&host).into(), &table)?;
            let to = there.view_mut(buffer.load(&vec![NAN; far.len()])?.view_mut(), &table)?;
            if is_queued { context.set_matrix_async(from, to) } else { context.set_matrix(from, to) }?;
            buffer.expect(&far, (rows, columns, here, there))?;

            let back = FORMS[turn / 4];
            let near = back.lay_out(&table);
            let mut host = vec![T::narrow(NAN); near.len()];
            let (from, to) = (there.view(buffer.view(), &table)?, back.view_mut((&mut host).into(), &table)?);
            if is_queued {
                context.get_matrix_async(from)?.into_matrix(to)
            } else {
                context.get_matrix(from, to)
            }?;
            assert_same(&host, &near, (rows, columns, there, back));
        }
    }
    Ok(())
}

#[test]
fn strides_can_be_longer_than_a_drivers_pitches_on_gpu() -> Result<()> {
    alone(On::Gpu, |context| {
        // That is more than the stand-in's longest pitch. A real driver's is 2 GiB.
        const STRIDE: usize = 20_000;
        let (array, mut back) =
            (context.device().unwrap().alloc::<f32>(2 * STRIDE + 1)?, vec![9.0; 2 * STRIDE + 1]);
        context.set_vector(&[1.0, 2.0, 3.0], VectorMut::strided(&array, 3, STRIDE)?)?;
        context.get_vector(&array, &mut back)?;
        assert_eq!(([back[0], back[STRIDE], back[2 * STRIDE]], back.iter().sum()), ([1.0, 2.0, 3.0], 6.0));
        Ok(())
    })
}
