//! Getting the pages of a new buffer before it is filled.

use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

/// From here on, the system call that asks costs less than a hundredth of the copy.
const WORTH_ASKING: usize = 1 << 20;

/// Comes before a range is filled. One that the program has only just allocated has no pages yet, and a fault for each
/// takes several times as long as the copy, so this asks for all of them in one call.
#[inline(always)]
pub(crate) fn prepare_to_fill(start: *mut u8, len: usize) {
    if len >= WORTH_ASKING {
        populate_if_new(start, len);
    }
}

#[inline(never)]
fn populate_if_new(start: *mut u8, len: usize) {
    let skipped = start.addr().wrapping_neg() % page_size();
    let (start, len) = (start.wrapping_add(skipped), (len - skipped) / page_size() * page_size());
    // An allocator may have touched either end.
    if !is_resident(start.wrapping_add(len / page_size() / 2 * page_size())) {
        // SAFETY: the advice changes no byte and no mapping. Where it fails, as before Linux 5.14, the copy faults.
        let _ = unsafe { madvise(start.cast(), len, Advice::LinuxPopulateWrite) };
    }
}

fn is_resident(page: *mut u8) -> bool {
    let mut residency = 1;
    // SAFETY: `mincore` writes one byte for its one page, and checks the address.
    unsafe { libc::mincore(page.cast(), 1, &raw mut residency) };
    residency & 1 == 1
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

    use super::*;

    #[test]
    fn a_new_range_gets_its_whole_pages_and_keeps_its_bytes() {
        let (page, pages) = (page_size(), WORTH_ASKING / page_size() + 4);
        let (len, access) = (pages * page, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, which only this test uses.
        unsafe {
            let base = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE).unwrap();
            let _ = madvise(base, len, Advice::LinuxNoHugepage);
            if madvise(base, page, Advice::LinuxPopulateWrite).is_err() {
                return eprintln!("skipped: this kernel cannot populate a range");
            }
            let bytes = base.cast::<u8>();
            bytes.add(3 * page).write(7);
            prepare_to_fill(bytes.add(page + 1), len - page - 2);
            let absent = Vec::from_iter((0..pages).filter(|at| !is_resident(bytes.add(at * page))));
            assert_eq!((absent, bytes.add(3 * page).read()), (vec![1, pages - 1], 7));
            munmap(base, len).unwrap();
        }
    }
}
