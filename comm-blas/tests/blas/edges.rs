//! Operands that end where memory does, so that a library which reads past one faults.

use std::ptr;

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use unicomm::Result;
use unicomm::blas::{Context, Matrix, Number, Order, Vector};

use crate::data::{Value, held};
use crate::support::{On, alone, for_each_number};

/// `len` ones before a page that cannot be read. The memory is never given back.
fn at_the_edge<T: Value>(len: usize) -> &'static [T] {
    let page = rustix::param::page_size();
    // SAFETY: the mapping is new, and the slice lies in its first page and is filled before it is made.
    unsafe {
        let start =
            mmap_anonymous(ptr::null_mut(), 2 * page, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        let end = start.unwrap().byte_add(page);
        mprotect(end, page, MprotectFlags::empty()).unwrap();
        let first = end.cast::<T>().sub(len);
        (0..len).for_each(|at| first.add(at).write(T::narrow(held::<T>(1.0, 0.0))));
        std::slice::from_raw_parts(first, len)
    }
}

#[test]
fn nothing_is_read_past_an_operand_on_library() -> Result<()> {
    fn check<T: Value + Number>(context: &Context) -> Result<()> {
        let [zero, one] = [0.0, 1.0].map(|value| T::narrow(held::<T>(value, 0.0)));
        for (len, stride) in [(1, 1), (1, 3), (2, 1), (2, 3), (7, 1), (7, 3)] {
            let x = Vector::strided(at_the_edge::<T>((len - 1) * stride + 1), len, stride)?;
            assert_eq!([context.dot(x, x)?, context.dotc(x, x)?].map(|sum| sum.widen().re), [len as f64; 2]);
            for (rows, order) in [1, 2, 3, 6]
                .into_iter()
                .flat_map(|rows| [(rows, Order::ColumnMajor), (rows, Order::RowMajor)])
            {
                let (a, mut y) =
                    (Matrix::new(at_the_edge::<T>(rows * len), rows, len, order)?, vec![zero; rows]);
                context.gemv(one, a, x, zero, &mut y[..])?;
                assert!(y.iter().all(|sum| sum.widen().re == len as f64));
            }
        }
        Ok(())
    }
    alone(On::Library, |context| for_each_number!(check(context)))
}
