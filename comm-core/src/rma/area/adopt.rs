//! Making memory that a process already has, such as its global variables, a part of an area.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::param::page_size;

use super::Area;
use crate::api::team::Team;
use crate::base::copy::Copier;
use crate::shm::Region;
use crate::{Error, Result};

/// Pages that have been replaced by shared memory, which stays for as long as the process does.
#[derive(Debug)]
pub struct Adopted {
    pages: NonNull<[u8]>,
    region: &'static Region,
    /// Where in the region they are.
    offset: usize,
    copier: Copier,
}

// SAFETY: the pages belong to the process, and are only read, by copy.
unsafe impl Send for Adopted {}
// SAFETY: as above.
unsafe impl Sync for Adopted {}

impl Area {
    /// Makes an area whose part on this rank is `pages`, with their contents and at their address. Pages of
    /// zeros take no memory until they are used. Collective; no rank may access another's part before a barrier.
    ///
    /// `hold_writers` runs the move that it is given. What another thread writes during that can be lost.
    ///
    /// # Safety
    /// `pages` are whole pages of private memory that may be read and written, and are never unmapped.
    pub unsafe fn adopt(
        team: &Team,
        pages: NonNull<[u8]>,
        hold_writers: impl FnOnce(&mut dyn FnMut()),
    ) -> Result<(Self, Adopted)> {
        let (segment, copier) = (team.reserve(pages.len())?, team.context.copier);
        // Letting go would discard the memory under the program's feet.
        let region: &'static Region = Box::leak(Box::new(Arc::clone(segment.region())));
        let (part, start) = (segment.part(team.group().local_rank), pages.cast::<u8>());
        let (offset, page) = (part.addr() - region.start().addr().get(), page_size());
        let mut moved = Ok(());
        // The progress thread waits meanwhile, since the pages may hold this library's own variables.
        let locked = team.group().job.network.as_ref().map(|network| network.lock());
        // SAFETY: the caller's promise, and the part is as long as the pages. No library is called on them,
        // which a sanitizer would take for reads between variables.
        hold_writers(&mut || unsafe {
            for at in (0..pages.len()).step_by(page) {
                let words = start.add(at).cast::<[u64; 8]>();
                if (0..page / 64).any(|line| words.add(line).read_volatile().iter().any(|&word| word != 0)) {
                    copier.copy(part.add(at), start.add(at).as_ptr(), page);
                }
            }
            moved = region.map_over(offset, pages);
        });
        drop(locked);
        moved.map_err(|cause| Error::system("map shared memory over the program's variables", cause))?;
        Ok((Self::of(segment), Adopted { pages, region, offset, copier }))
    }
}

impl Adopted {
    /// The pages, at the address that they always had.
    pub fn pages(&self) -> NonNull<[u8]> {
        self.pages
    }

    /// Copies the pages to `into`, without making those resident that have never been used.
    ///
    /// # Safety
    /// `into` is valid for as many bytes, which are zeros.
    pub unsafe fn copy_to(&self, into: *mut u8) {
        self.region.each_used(self.offset..self.offset + self.pages.len(), |Range { start, end }| {
            let from = self.pages.cast::<u8>().as_ptr();
            // SAFETY: the caller's promise, and the range lies in the pages.
            unsafe {
                self.copier.copy(into.add(start - self.offset), from.add(start - self.offset), end - start)
            }
        });
    }
}
