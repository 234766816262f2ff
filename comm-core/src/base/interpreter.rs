//! What a binding tells the core about the interpreter that its calls come from.

use std::sync::OnceLock;

use crate::Result;

/// The core asks on any thread, so each function answers only for a thread that is in a call of the binding.
#[derive(Debug)]
pub struct Interpreter {
    /// The file and line of the program's call.
    pub site: fn() -> Option<&'static str>,
    /// Runs each time that a wait is about to give up its core. An error ends the wait, as a timeout does.
    pub pause: fn() -> Result<()>,
}

/// Set by the binding, before its first call.
pub static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

pub(crate) fn pause() -> Result<()> {
    INTERPRETER.get().map_or(Ok(()), |interpreter| (interpreter.pause)())
}
