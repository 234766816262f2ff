//! Making the executable's global and static variables symmetric.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Mutex, OnceLock};

use comm_core::internal::lock;
use comm_core::internal::untyped::Area;
use unicomm::{Result, Team};

use crate::collectives::all_have;
use crate::executable::{Executable, Pages};
use crate::memory::{Directory, Usage};

static CONSTANTS: OnceLock<&[Range<usize>]> = OnceLock::new();
static OBSTACLE: Mutex<Option<String>> = Mutex::new(None);

/// Whether the range is read-only data, which is the same on every PE and so can be read here.
pub(crate) fn is_constant(start: *const u8, len: usize) -> bool {
    let holds = |range: &Range<usize>| range.contains(&start.addr()) && len <= range.end - start.addr();
    CONSTANTS.get().is_some_and(|ranges| ranges.iter().any(holds))
}

/// Why the variables are not symmetric, if they are not.
pub(crate) fn obstacle() -> Option<String> {
    lock(&OBSTACLE).clone()
}

/// Lets all PEs reach each other's variables, provided that each has them in a `file`. Collective.
pub(crate) fn adopt(world: &Team, file: Result<BorrowedFd<'_>, String>) -> Result<Directory> {
    let (executable, mut directory) = (Executable::get(), Directory::default());
    let file = if all_have(world, [executable.identity])? {
        CONSTANTS.get_or_init(|| &executable.constants);
        match all_have(world, [file.is_ok().into()])? {
            true => file,
            false => file.and(Err("another PE could not share its own; SHMEM_DEBUG=1 shows why".into())),
        }
    } else {
        Err("the PEs run different executables".into())
    };
    *lock(&OBSTACLE) =
        file.as_ref().err().map(|cause| format!("global variables are not symmetric here, because {cause}"));
    if let Ok(file) = file {
        for Pages { start, len, offset } in executable.variables() {
            directory.insert(start, Area::adopt(world, file, offset, len)?, None, Usage::default());
        }
    }
    Ok(directory)
}
