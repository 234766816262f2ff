//! Test data, and the plain loops that give the answers.
//!
//! Values are small whole numbers, so every order of summing gives the same result, and results are compared
//! exactly. The gaps in a view hold NaN: one that is read spoils a result, and one that is written shows.

use std::fmt::Debug;
use std::ops::Range;

use unicomm::blas::{Context, Element, Matrix, MatrixMut, Order, Vector, VectorMut};
use unicomm::gpu::{Array, Stream};
use unicomm::{Complex, Result, bf16, f16};

pub(crate) type Wide = Complex<f64>;
pub(crate) const NAN: Wide = Wide::new(f64::NAN, f64::NAN);

pub(crate) trait Value: Element {
    /// A real type drops the imaginary part.
    fn narrow(value: Wide) -> Self;
    fn widen(self) -> Wide;
}

macro_rules! values {
    ($($type:ty: $narrow:expr, $widen:expr;)*) => {$(
        impl Value for $type {
            fn narrow(value: Wide) -> Self {
                ($narrow as fn(Wide) -> Self)(value)
            }

            fn widen(self) -> Wide {
                ($widen as fn(Self) -> Wide)(self)
            }
        }
    )*};
}

values! {
    f32: |wide| wide.re as f32, |real| f64::from(real).into();
    f64: |wide| wide.re, Wide::from;
    f16: |wide| f16::from_f64(wide.re), |real| real.to_f64().into();
    bf16: |wide| bf16::from_f64(wide.re), |real| real.to_f64().into();
    Complex<f32>: |wide| Complex::new(wide.re as f32, wide.im as f32), |it| Wide::new(it.re.into(), it.im.into());
    Wide: |wide| wide, |wide| wide;
}

/// A value as `T` holds it.
pub(crate) fn held<T: Value>(re: f64, im: f64) -> Wide {
    T::narrow(Wide::new(re, im)).widen()
}

/// A matrix as mathematics has it.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// By rows.
    pub(crate) values: Vec<Wide>,
}

impl Table {
    pub(crate) fn of(rows: usize, columns: usize, mut value: impl FnMut(usize, usize) -> Wide) -> Self {
        Self {
            rows,
            columns,
            values: (0..rows * columns).map(|at| value(at / columns, at % columns)).collect(),
        }
    }

    pub(crate) fn random<T: Value>(seed: usize, rows: usize, columns: usize) -> Self {
        let mut state = seed as u64 * 2 + 1;
        let mut next = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            ((state >> 33) % 7) as f64 - 3.0
        };
        Self::of(rows, columns, |_, _| held::<T>(next(), next()))
    }

    pub(crate) fn at(&self, row: usize, column: usize) -> Wide {
        self.values[row * self.columns + column]
    }

    pub(crate) fn block(&self, (rows, columns): (Range<usize>, Range<usize>)) -> Self {
        Self::of(rows.len(), columns.len(), |row, column| self.at(rows.start + row, columns.start + column))
    }

    /// What to start from: with a `beta` of zero, NaN.
    pub(crate) fn output<T: Value>(beta: Wide, rows: usize, columns: usize) -> Self {
        if beta == Wide::ZERO {
            Self::of(rows, columns, |_, _| NAN)
        } else {
            Self::random::<T>(99, rows, columns)
        }
    }

    pub(crate) fn product(alpha: Wide, a: &Self, b: &Self, beta: Wide, c: &Self) -> Self {
        Self::of(c.rows, c.columns, |row, column| {
            let sum: Wide = (0..a.columns).map(|term| a.at(row, term) * b.at(term, column)).sum();
            alpha * sum + if beta == Wide::ZERO { beta } else { beta * c.at(row, column) }
        })
    }
}

/// How a matrix is stored and then viewed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Form {
    pub(crate) order: Order,
    pub(crate) turn: Turn,
    /// The leading dimension less the length of a line.
    pub(crate) gap: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Turn {
    None,
    Transpose,
    Adjoint,
}

/// The first two serve for outputs.
pub(crate) const FORMS: [Form; 6] = [
    Form { order: Order::RowMajor, turn: Turn::None, gap: 2 },
    Form { order: Order::ColumnMajor, turn: Turn::None, gap: 0 },
    Form { order: Order::RowMajor, turn: Turn::Transpose, gap: 1 },
    Form { order: Order::ColumnMajor, turn: Turn::Transpose, gap: 0 },
    Form { order: Order::RowMajor, turn: Turn::Adjoint, gap: 3 },
    Form { order: Order::ColumnMajor, turn: Turn::Adjoint, gap: 1 },
];

impl Form {
    /// The rows, columns and leading dimension of what is stored.
    fn stored(self, table: &Table) -> (usize, usize, usize) {
        let (rows, columns) =
            if self.turn == Turn::None { (table.rows, table.columns) } else { (table.columns, table.rows) };
        (rows, columns, self.gap + if self.order == Order::RowMajor { columns } else { rows })
    }

    /// The memory of `table`, up to its last element.
    pub(crate) fn lay_out(self, table: &Table) -> Vec<Wide> {
        let (rows, columns, leading) = self.stored(table);
        let mut memory = Vec::new();
        for (row, column) in (0..rows * columns).map(|at| (at / columns, at % columns)) {
            let at =
                if self.order == Order::RowMajor { row * leading + column } else { column * leading + row };
            memory.resize(memory.len().max(at + 1), NAN);
            memory[at] = match self.turn {
                Turn::None => table.at(row, column),
                Turn::Transpose => table.at(column, row),
                Turn::Adjoint => table.at(column, row).conj(),
            };
        }
        memory
    }

    pub(crate) fn view<'a, T: Element>(self, data: Vector<'a, T>, table: &Table) -> Result<Matrix<'a, T>> {
        let (rows, columns, leading) = self.stored(table);
        let matrix = Matrix::strided(data, rows, columns, self.order, leading)?;
        Ok([matrix, matrix.transpose(), matrix.adjoint()][self.turn as usize])
    }

    pub(crate) fn view_mut<'a, T: Element>(
        self,
        data: VectorMut<'a, T>,
        table: &Table,
    ) -> Result<MatrixMut<'a, T>> {
        let (rows, columns, leading) = self.stored(table);
        MatrixMut::strided(data, rows, columns, self.order, leading)
    }
}

/// The memory of a vector with a stride.
pub(crate) fn spread(values: &[Wide], stride: usize) -> Vec<Wide> {
    let len = (values.len() * stride).saturating_sub(stride - 1);
    (0..len).map(|at| if at % stride == 0 { values[at / stride] } else { NAN }).collect()
}

/// Memory where a context computes, which is used again and again.
pub(crate) struct Buffer<T> {
    host: Vec<T>,
    device: Option<(Array<T>, Stream)>,
}

impl<T: Value> Buffer<T> {
    pub(crate) fn several<const N: usize>(context: &Context) -> Result<[Self; N]> {
        let one = || {
            let device =
                context.device().map(|device| Ok::<_, unicomm::Error>((device.alloc(0)?, context.stream()?)));
            Ok(Self { host: Vec::new(), device: device.transpose()? })
        };
        let all: Vec<_> = (0..N).map(|_| one()).collect::<Result<_>>()?;
        Ok(all.try_into().ok().unwrap())
    }

    pub(crate) fn load(&mut self, memory: &[Wide]) -> Result<&mut Self> {
        self.host = memory.iter().map(|&value| T::narrow(value)).collect();
        if let Some((array, stream)) = &mut self.device {
            if array.len() < memory.len() {
                *array = stream.device().alloc(2 * memory.len())?;
            }
            stream.upload(array.slice(..memory.len()), &self.host)?;
        }
        Ok(self)
    }

    pub(crate) fn view(&self) -> Vector<'_, T> {
        self.device.as_ref().map_or((&self.host).into(), |(array, _)| array.slice(..self.host.len()).into())
    }

    pub(crate) fn view_mut(&mut self) -> VectorMut<'_, T> {
        match &self.device {
            Some((array, _)) => array.slice(..self.host.len()).into(),
            None => (&mut self.host).into(),
        }
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, memory: &[Wide], case: impl Debug) -> Result<()> {
        if let Some((array, stream)) = &self.device {
            stream.download(array.slice(..self.host.len()), &mut self.host)?;
        }
        assert_same(&self.host, memory, case);
        Ok(())
    }
}

#[track_caller]
pub(crate) fn assert_same<T: Value>(found: &[T], expected: &[Wide], case: impl Debug) {
    assert_eq!(found.len(), expected.len());
    for (at, (found, &expected)) in found.iter().zip(expected).enumerate() {
        let (found, expected, name) =
            (found.widen(), T::narrow(expected).widen(), std::any::type_name::<T>());
        let is_same = found == expected || found.is_nan() && expected.is_nan();
        assert!(is_same, "{name} {case:?}: element {at} is {found}, not {expected}");
    }
}
