//! Products of matrices and vectors, brought into the column order that every library has.

use comm_core::Result;

use super::Call;
use crate::backend::{Product, Routine};
use crate::view::{Op, Operand};
use crate::{Context, Element, Matrix, MatrixMut, Number, Order, Scalar, Vector, VectorMut};

/// A matrix, what messages call it, and the elements from it to the next of its batch.
type Role<'a, T> = (Matrix<'a, T>, &'static str, usize);

impl Context {
    /// `y = alpha * a * x + beta * y`. With a `beta` of zero, what `y` held is ignored, a NaN too.
    pub fn gemv<'a, T: Number>(
        &self,
        alpha: impl Into<Scalar<'a, T>>,
        a: impl Into<Matrix<'a, T>>,
        x: impl Into<Vector<'a, T>>,
        beta: impl Into<Scalar<'a, T>>,
        y: impl Into<VectorMut<'a, T>>,
    ) -> Result<()> {
        let (scalars, a, x, y) = ([alpha.into(), beta.into()], a.into(), x.into(), y.into().0);
        let call = self.begin("gemv")?;
        if a.shape() != (y.len(), x.len()) {
            let (size, x, y) = (a.size(), x.len(), y.len());
            return call
                .refuse(format!("a is {size}, but x has {x} elements and y has {y}; a must be {y} x {x}"));
        }
        let (x, y) = ((Matrix::row(x), "x", 0), (Matrix::row(y), "y", 0));
        // BLAS's gemv cannot conjugate without transposing, and does not scale y if x is empty.
        if a.op() == Op::Conjugate || a.columns() == 0 {
            return call.multiply(Routine::Gemm, 1, scalars, [x, (a.transpose(), "a", 0), y]);
        }
        call.multiply(Routine::Gemv, 1, scalars, [(a, "a", 0), x, y])
    }

    /// `c = alpha * a * b + beta * c`. With a `beta` of zero, what `c` held is ignored, a NaN too.
    ///
    /// To transpose a factor, pass its [`transpose`](Matrix::transpose) or [`adjoint`](Matrix::adjoint).
    /// Halves need a GPU, and are summed as `f32`, though cuBLAS may round partial sums to their own type.
    pub fn gemm<'a, T: Element>(
        &self,
        alpha: impl Into<Scalar<'a, T::Factor>>,
        a: impl Into<Matrix<'a, T>>,
        b: impl Into<Matrix<'a, T>>,
        beta: impl Into<Scalar<'a, T::Factor>>,
        c: impl Into<MatrixMut<'a, T>>,
    ) -> Result<()> {
        let (scalars, matrices) = ([alpha.into(), beta.into()], [a.into(), b.into(), c.into().0]);
        self.begin("gemm")?.gemm(1, scalars, matrices, [0; 3])
    }

    /// `count` times [`gemm`](Self::gemm). Each matrix is the first of its batch, and comes with the elements from
    /// one to the next, which its buffer must hold. A stride of zero uses one factor for all.
    pub fn gemm_batched<'a, T: Element>(
        &self,
        count: usize,
        alpha: impl Into<Scalar<'a, T::Factor>>,
        (a, a_stride): (impl Into<Matrix<'a, T>>, usize),
        (b, b_stride): (impl Into<Matrix<'a, T>>, usize),
        beta: impl Into<Scalar<'a, T::Factor>>,
        (c, c_stride): (impl Into<MatrixMut<'a, T>>, usize),
    ) -> Result<()> {
        let (scalars, matrices) = ([alpha.into(), beta.into()], [a.into(), b.into(), c.into().0]);
        self.begin("gemm_batched")?.gemm(count, scalars, matrices, [a_stride, b_stride, c_stride])
    }
}

impl Call<'_> {
    fn gemm<T: Element>(
        &self,
        count: usize,
        scalars: [Scalar<'_, T::Factor>; 2],
        [a, b, c]: [Matrix<'_, T>; 3],
        steps: [usize; 3],
    ) -> Result<()> {
        if a.columns() != b.rows() || c.shape() != (a.rows(), b.columns()) {
            let [a, b, c] = [a, b, c].map(|matrix| matrix.size());
            return self
                .refuse(format!("a is {a}, b is {b} and c is {c}; they must be m x k, k x n and m x n"));
        }
        let mut roles = [(a, "a", steps[0]), (b, "b", steps[1]), (c, "c", steps[2])];
        if c.order() == Order::RowMajor {
            // The transpose of a product is that of the transposes, the other way round.
            roles =
                [roles[1], roles[0], roles[2]].map(|(matrix, role, step)| (matrix.transpose(), role, step));
        }
        self.multiply(Routine::Gemm, count, scalars, roles)
    }

    /// Checks what a matrix of any product must meet.
    pub(crate) fn matrix<T: Element>(&self, role: &str, matrix: &Matrix<'_, T>) -> Result<Operand> {
        if T::BLAS_KIND.is_half() && self.stream().is_none() {
            return self.refuse("f16 and bf16 need a context on a GPU, and this one is on the host".into());
        }
        Ok(Operand { op: matrix.op(), ..self.operand(role, &matrix.lines)? })
    }

    fn batch<T: Element>(&self, (matrix, role, step): Role<'_, T>, count: usize) -> Result<Operand> {
        let first = self.matrix(role, &matrix)?;
        if count <= 1 || first.is_empty() {
            return Ok(Operand { count, ..first });
        }
        matrix.lines.check_batch(self.name, role, count, step)?;
        Ok(Operand { count, step, ..first })
    }

    /// The shapes agree, and the last matrix is a mutable one in column order.
    fn multiply<T: Element>(
        &self,
        routine: fn(Product) -> Routine,
        count: usize,
        [alpha, beta]: [Scalar<'_, T::Factor>; 2],
        roles: [Role<'_, T>; 3],
    ) -> Result<()> {
        let (alpha, beta) = (self.factor("alpha", alpha)?, self.factor("beta", beta)?);
        let (mut a, mut b, c) =
            (self.batch(roles[0], count)?, self.batch(roles[1], count)?, self.batch(roles[2], count)?);
        if c.is_empty() {
            return Ok(());
        }
        self.check_size("the count", "the batch", count)?;
        let inputs = [
            (roles[0].1, Some(&a)),
            (roles[1].1, Some(&b)),
            ("alpha", alpha.operand()),
            ("beta", beta.operand()),
        ];
        self.check_apart(roles[2].1, &c, &inputs)?;
        if c.overlaps_itself() {
            return self.refuse(format!("with a stride of {}, the matrices of c overlap each other", c.step));
        }
        let depth = roles[0].0.columns();
        if depth == 0 {
            // Libraries check the addresses and leading dimensions of factors that they do not read.
            (a, b) = (Operand { lines: 0, ..c }, Operand { inner: 0, ..c });
        }
        let product = Product { alpha: alpha.address(), a, b, beta: beta.address(), c, depth };
        // SAFETY: the views and the factors are checked, and the callers have seen to the shapes.
        unsafe { self.run(T::BLAS_KIND, routine(product)) }
    }
}
