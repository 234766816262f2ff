//! The routines on vectors against plain loops.

use unicomm::Result;
use unicomm::blas::{Context, Number, Vector, VectorMut};

use crate::data::{Buffer, Table, Value, Wide, held, spread};
use crate::support::{On, alone, for_each_number, on_each};

on_each!(agree_with_plain_loops, norms_neither_overflow_nor_underflow);

fn agree_with_plain_loops(on: On) -> Result<()> {
    alone(on, |context| for_each_number!(each_routine(context)))
}

fn each_routine<T: Value + Number<Real: Value>>(context: &Context) -> Result<()> {
    let [mut left, mut right] = Buffer::<T>::several(context)?;
    let alpha = held::<T>(-2.0, 3.0);
    for len in [0, 1, 2, 7, 33, 1029] {
        for (x_stride, y_stride) in [(1, 1), (3, 1), (1, 2), (5, 3)] {
            let case = (len, x_stride, y_stride);
            let [xs, ys] = [1, 2].map(|seed| Table::random::<T>(seed + len, 1, len).values);
            let x = Vector::strided(left.load(&spread(&xs, x_stride))?.view(), len, x_stride)?;
            let y = Vector::strided(right.load(&spread(&ys, y_stride))?.view(), len, y_stride)?;

            let sum =
                |term: fn(Wide, Wide) -> Wide| xs.iter().zip(&ys).map(|(&x, &y)| term(x, y)).sum::<Wide>();
            assert_eq!(context.dot(x, y)?.widen(), sum(|x, y| x * y), "dot {case:?}");
            assert_eq!(context.dotc(x, y)?.widen(), sum(|x, y| x.conj() * y), "dotc {case:?}");
            assert_eq!(context.asum(x)?.widen(), sum(|x, _| x.l1_norm().into()), "asum {case:?}");
            let (found, norm) = (context.nrm2(x)?.widen().re, sum(|x, _| x.conj() * x).re.sqrt());
            let tolerance = if size_of::<T::Real>() == 4 { 1e-5 } else { 1e-13 };
            assert!((found - norm).abs() <= tolerance * norm, "nrm2 {case:?}: {found} for {norm}");
            let largest = xs.iter().map(|x| x.l1_norm()).fold(0.0, f64::max);
            assert_eq!(context.iamax(x)?, xs.iter().position(|x| x.l1_norm() == largest), "iamax {case:?}");

            let mut check =
                |name, run: &dyn Fn(VectorMut<'_, T>) -> Result<()>, each: &dyn Fn(Wide, Wide) -> Wide| {
                    run(VectorMut::strided(right.load(&spread(&ys, y_stride))?.view_mut(), len, y_stride)?)?;
                    let expected: Vec<_> = xs.iter().zip(&ys).map(|(&x, &y)| each(x, y)).collect();
                    right.expect(&spread(&expected, y_stride), (name, case))
                };
            check("copy", &|y| context.copy(x, y), &|x, _| x)?;
            check("scal", &|y| context.scal(T::narrow(alpha), y), &|_, y| alpha * y)?;
            check("axpy", &|y| context.axpy(T::narrow(alpha), x, y), &|x, y| alpha * x + y)?;
        }
    }
    Ok(())
}

fn norms_neither_overflow_nor_underflow(on: On) -> Result<()> {
    fn check<T: Value + Number<Real: Value>>(context: &Context) -> Result<()> {
        let [mut buffer] = Buffer::<T>::several(context)?;
        for scale in if size_of::<T::Real>() == 4 { [1e30, 1e-30] } else { [1e200, 1e-200] } {
            let x = buffer.load(&[3.0, 0.0, -4.0].map(|value| Wide::from(value * scale)))?.view();
            let found = context.nrm2(x)?.widen().re;
            assert!((found / scale - 5.0).abs() < 1e-5, "{found} for 5 times {scale}");
        }
        Ok(())
    }
    alone(on, |context| for_each_number!(check(context)))
}
