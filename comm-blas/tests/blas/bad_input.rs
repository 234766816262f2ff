//! What is refused before a library is called.

use unicomm::blas::Order::{ColumnMajor, RowMajor};
use unicomm::blas::{Matrix, MatrixMut, PointerMode, Vector, VectorMut};
use unicomm::{Complex, Result, f16};

use crate::data::{Buffer, Wide};
use crate::support::{On, alone, assert_invalid, on_each};

on_each!(shapes_must_agree);

#[test]
fn a_view_lies_within_its_buffer() -> Result<()> {
    let mut data = [0.0f64; 12];
    Vector::strided(&data, 4, 3)?;
    assert_invalid(Vector::strided(&data, 5, 3), "spans 13 elements, but its buffer has 12");
    assert_invalid(Vector::strided(&data, 2, 0), "at least 1");
    assert_invalid(Vector::strided(&data, 3, usize::MAX), "more than");
    assert_invalid(Matrix::new(Vector::strided(&data, 6, 2)?, 2, 3, RowMajor), "itself strided");
    assert_invalid(Matrix::new(Vector::strided(&data, 5, 1)?, 2, 3, RowMajor), "its buffer has 5");
    Matrix::strided(&data, 3, 2, RowMajor, 5)?;
    assert_invalid(Matrix::strided(&data, 3, 3, RowMajor, 5), "spans 13 elements");
    assert_invalid(
        Matrix::strided(&data, 3, 2, ColumnMajor, 2),
        "leading dimension is 2, but a column has 3",
    );
    assert_invalid(MatrixMut::strided(&mut data, 2, 3, RowMajor, 2), "a row has 3");
    assert_invalid(Matrix::new(&data, 1 << 32, 1 << 32, RowMajor), "more than");
    let matrix = Matrix::new(&data, 3, 4, RowMajor)?;
    assert_invalid(matrix.block(0..4, 0..1), "not within 3 x 4");
    assert_invalid(matrix.transpose().block(0..1, std::ops::Range { start: 2, end: 1 }), "not within 4 x 3");
    Ok(())
}

fn shapes_must_agree(on: On) -> Result<()> {
    alone(on, |context| {
        let [mut input, mut output] = Buffer::<f64>::several(context)?;
        let (x, ones) = (input.load(&[Wide::ONE; 12])?.view(), [Wide::ONE; 8]);
        let (a, mut y) = (Matrix::new(x, 2, 3, RowMajor)?, output.load(&ones)?.view_mut());
        assert_invalid(context.copy(x, &mut y), "x has 12 elements and y has 8");
        assert_invalid(context.axpy(1.0, x, &mut y), "must be equal");
        assert_invalid(context.dot(x, &y), "must be equal");
        assert_invalid(context.gemv(1.0, a, x, 0.0, &mut y), "a must be 8 x 12");
        assert_invalid(context.set_vector(&[0.0; 7], &mut y), "1 x 7 and the destination 1 x 8");
        assert_invalid(context.get_vector(x, &mut [0.0; 7]), "must be equal");

        let mut c = MatrixMut::new(y, 2, 2, ColumnMajor)?;
        assert_invalid(context.gemm(1.0, a, a, 0.0, &mut c), "a is 2 x 3, b is 2 x 3 and c is 2 x 2");
        assert_invalid(context.gemm(1.0, a.transpose(), a, 0.0, &mut c), "m x k, k x n and m x n");
        let mut batch = |count, strides: [usize; 2]| {
            context.gemm_batched(count, 1.0, (a, strides[0]), (a.transpose(), 0), 0.0, (&mut c, strides[1]))
        };
        assert_invalid(batch(2, [7, 4]), "a spans 13 elements");
        assert_invalid(batch(3, [0, 4]), "c spans 12 elements");
        assert_invalid(batch(2, [usize::MAX, 4]), "more than");
        assert_invalid(batch(2, [6, 3]), "overlap each other");
        assert_invalid(batch(2, [6, 0]), "overlap each other");
        output.expect(&ones, "after refusals")
    })
}

#[test]
fn a_size_beyond_the_librarys_integers_is_refused() -> Result<()> {
    alone(On::Library, |context| {
        // Only the pages that are touched take memory.
        const FAR: usize = 1 << 31;
        let Ok(mut data) = bytemuck::try_zeroed_vec::<f32>(FAR + 1) else {
            return crate::support::skip("the system refuses 8 GiB of addresses");
        };
        (data[0], data[FAR]) = (3.0, -4.0);
        let sum = context.asum(Vector::strided(&data, 2, FAR)?);
        if context.library().integer_bits == 64 {
            assert_eq!(sum?, 7.0);
            return Ok(());
        }
        assert_invalid(sum, "the stride of x is 2147483648, which is beyond the 32-bit integers");
        assert_invalid(context.nrm2(&data), "a dimension of x is 2147483649");
        let (tall, mut c) = (Matrix::strided(&data, 2, 1, RowMajor, FAR)?, [0.0]);
        assert_invalid(
            context.gemm(1.0, tall.transpose(), tall, 0.0, MatrixMut::new(&mut c, 1, 1, RowMajor)?),
            "32-bit",
        );
        // A stride that is never stepped does not count.
        assert_eq!(context.asum(Vector::strided(&data, 1, FAR)?)?, 3.0);
        Ok(())
    })
}

#[test]
fn the_host_refuses_what_only_a_gpu_has() -> Result<()> {
    alone(On::Rust, |context| {
        let (one, mut c) = ([f16::ONE], [f16::ONE]);
        let one = Matrix::new(&one, 1, 1, RowMajor)?;
        assert_invalid(
            context.gemm(1.0, one, one, 0.0, MatrixMut::new(&mut c, 1, 1, RowMajor)?),
            "need a context on a GPU",
        );
        assert_invalid(context.set_pointer_mode(PointerMode::Device), "needs a context on a GPU");
        assert_invalid(context.stream(), "needs a context on a GPU");
        let (from, mut to) = ([Complex::new(1.0, 1.0)], [Complex::new(0.0, 0.0)]);
        let adjoint = Matrix::new(&from, 1, 1, RowMajor)?.adjoint();
        assert_invalid(context.set_matrix(adjoint, MatrixMut::new(&mut to, 1, 1, RowMajor)?), "adjoint");
        Ok(())
    })
}

#[test]
fn an_output_overlaps_no_input_on_gpu() -> Result<()> {
    alone(On::Gpu, |context| {
        let array = context.device().unwrap().alloc::<f64>(16)?;
        context.set_vector(&std::array::from_fn::<_, 16, _>(|at| at as f64), &array)?;
        assert_invalid(context.copy(array.slice(..8), array.slice(7..15)), "y is written, and overlaps x");
        assert_invalid(context.axpy(1.0, &array, &array), "overlaps x");
        let (whole, mut target) =
            (Matrix::new(&array, 4, 4, RowMajor)?, MatrixMut::new(&array, 4, 4, RowMajor)?);
        let (left, above) = (whole.block(2..4, 0..2)?, whole.block(0..2, 2..4)?);
        assert_invalid(
            context.gemm(1.0, left, above, 0.0, target.block(2..4, 1..3)?),
            "c is written, and overlaps a",
        );
        assert_invalid(context.gemm(1.0, left, above, 0.0, target.block(0..2, 1..3)?), "overlaps b");
        assert_invalid(context.gemv(1.0, left, array.slice(..2), 0.0, array.slice(1..3)), "overlaps x");

        // Blocks and strides that interleave without touching are fine, as in an LU factorization.
        context.gemm(-1.0, left, above, 1.0, target.block(2..4, 2..4)?)?;
        context.copy(Vector::strided(&array, 2, 2)?, VectorMut::strided(array.slice(1..), 2, 2)?)?;
        let mut found = [0.0; 16];
        context.get_vector(&array, &mut found)?;
        assert_eq!(found.map(|it| it as i32), [0, 0, 2, 2, 4, 5, 6, 7, 8, 9, -60, -76, 12, 13, -88, -112]);
        Ok(())
    })
}
