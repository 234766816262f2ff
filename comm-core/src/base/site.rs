//! Where in the user's program a call was made.
//!
//! A call only notes the address of its `Location` in its own context. That becomes text, which other
//! ranks can read, when a wait has lasted or a collective has gone wrong.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;

use crate::base::interpreter::INTERPRETER;
use crate::base::seqlock::Text;

pub(crate) type Line = &'static Location<'static>;

/// A [`Site`] as other ranks get it.
pub type SiteText = Text<160>;

/// It is shown as the words that follow the name of a call, with a space before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    /// It is shown as nothing.
    Unknown,
    /// A file and line of a Rust program.
    Source(Line),
    /// A function of the C API, whose caller has no `Location`.
    Named(&'static str),
    /// A file and line of an interpreted program.
    Script(&'static str),
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => Ok(()),
            Self::Source(line) => write!(f, " at {}:{}", line.file(), line.line()),
            Self::Named(name) => write!(f, " in {name}"),
            Self::Script(line) => write!(f, " at {line}"),
        }
    }
}

thread_local! {
    static OUTER: Cell<Site> = const { Cell::new(Site::Unknown) };
}

/// While this lives, the thread's calls are put down to the outer call that it stands for, in errors,
/// reports and traces. Of several, the outermost counts.
#[derive(Debug)]
#[must_use]
pub struct OuterCall {
    before: Site,
    on_this_thread: PhantomData<*const ()>,
}

impl OuterCall {
    /// Stands for the caller's line, which `#[track_caller]` passes up to the user's.
    #[inline]
    #[track_caller]
    pub fn here() -> Self {
        Self::new(Site::Source(Location::caller()))
    }

    /// Stands for a function that is called from another language.
    #[inline]
    pub fn named(name: &'static str) -> Self {
        Self::new(Site::Named(name))
    }

    /// Stands for a call that another thread has made.
    #[inline]
    pub fn new(site: Site) -> Self {
        let before = OUTER.get();
        if matches!(before, Site::Unknown) {
            OUTER.set(site);
        }
        Self { before, on_this_thread: PhantomData }
    }
}

impl Drop for OuterCall {
    #[inline]
    fn drop(&mut self) {
        OUTER.set(self.before);
    }
}

impl Site {
    /// Where the thread's present call was made, if its own `line` is that.
    pub fn of(line: Option<Line>) -> Self {
        if let Some(line) = INTERPRETER.get().and_then(|interpreter| (interpreter.site)()) {
            return Self::Script(line);
        }
        match OUTER.get() {
            Self::Unknown => line.map_or(Self::Unknown, Self::Source),
            outer => outer,
        }
    }
}
