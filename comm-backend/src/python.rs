//! Asks a Python interpreter where its packages are, since pip installs libraries there.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use libloading::os::unix::Library;

/// Python starts in some milliseconds, but in many seconds from a parallel file system under load.
const PATIENCE: Duration = Duration::from_secs(30);

/// Far above any `sys.path`.
const LONGEST_ANSWER: u64 = 1 << 20;

/// Zeros come before and after each entry, which sets them apart from what start-up hooks print. Both modules
/// are loaded already, so nothing is imported from the current directory.
const QUESTION: &str =
    r"import os, sys; os.write(1, b'\0' + b''.join(os.fsencode(p) + b'\0' for p in sys.path))";

/// The program of a Python interpreter.
#[derive(Debug)]
pub struct Python(pub PathBuf);

impl Python {
    /// The one that a shell would start.
    pub fn on_path() -> Self {
        Self("python3".into())
    }

    /// The one that runs in this process, if any does.
    pub fn running() -> Option<Self> {
        type Getter = unsafe extern "C" fn() -> *const libc::wchar_t;
        let process = Library::this();
        // SAFETY: that is its type in Python's stable ABI. It needs no GIL, and gives null or a text that ends
        // with a zero and lives as long as the interpreter.
        let letters: Vec<_> = unsafe {
            let text = process.get::<Getter>(c"Py_GetProgramFullPath").ok()?();
            if text.is_null() {
                return None;
            }
            (0..).map(|at| text.add(at).read() as u32).take_while(|&letter| letter != 0).collect()
        };
        // Python keeps each byte that is not UTF-8 in the low half of a lone surrogate.
        let encode = |letter| char::from_u32(letter).map_or(vec![letter as u8], |it| it.to_string().into());
        let path = PathBuf::from(OsString::from_vec(letters.into_iter().flat_map(encode).collect()));
        // A program that embeds Python may give its own name here, and must not be started again.
        path.file_name()?.as_bytes().starts_with(b"python").then_some(Self(path))
    }

    /// The absolute entries of `sys.path` in a new process of this interpreter.
    ///
    /// Only Python knows what virtual environments, the user's packages, `PYTHONPATH` and `.pth` files add up to.
    pub fn package_folders(&self) -> io::Result<Vec<PathBuf>> {
        self.ask(PATIENCE)
    }

    fn ask(&self, patience: Duration) -> io::Result<Vec<PathBuf>> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(patience))?;
        let mut child = Command::new(&self.0)
            .args(["-c", QUESTION])
            .stdin(Stdio::null())
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::null())
            .spawn()?;
        let mut answer = Vec::new();
        let read = ours.take(LONGEST_ANSWER).read_to_end(&mut answer);
        if read.is_err() {
            _ = child.kill();
        }
        // This fails in a program that collects all its children itself, so the answer alone counts.
        _ = child.wait();
        let parts: Vec<_> = answer.split(|&byte| byte == 0).map(OsStr::from_bytes).collect();
        match &parts[..] {
            [_, entries @ .., _] => {
                Ok(entries.iter().map(PathBuf::from).filter(|entry| entry.is_absolute()).collect())
            }
            _ if read.is_err() => {
                Err(io::Error::new(ErrorKind::TimedOut, format!("no answer in {patience:?}")))
            }
            _ => Err(io::Error::other("it did not print its sys.path")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreter_that_is_absent_or_broken_is_an_error() {
        let ask = |program: &str| Python(program.into()).package_folders().unwrap_err();
        assert_eq!(ask("/nowhere/python3").kind(), ErrorKind::NotFound);
        assert!(ask("false").to_string().contains("did not print"));
        assert!(Python::running().is_none());
    }

    #[test]
    fn an_interpreter_that_hangs_is_ended() {
        let folder = tempfile::tempdir().unwrap();
        let [draft, program] = ["draft", "python3"].map(|name| folder.path().join(name));
        std::fs::write(&draft, "#!/bin/sh\nexec sleep 1000\n").unwrap();
        // Another test's child could still hold a file that this process wrote, which could then not be run.
        assert!(Command::new("install").args([&draft, &program]).status().unwrap().success());
        let error = Python(program).ask(Duration::from_millis(100)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
}
