//! Where the results go. Paths are tried before the run, and a file appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::arguments::Arguments;
use super::record::Record;
use super::{plot, table};

type Render = fn(&Record) -> String;

pub(super) struct Outputs(Vec<(Target, Render)>);

#[derive(PartialEq)]
enum Target {
    Stdout,
    /// A file that is replaced, by its path without links.
    File(PathBuf),
    /// A device or a pipe, which must not be replaced.
    Special(PathBuf),
}

impl Outputs {
    pub(super) fn check(arguments: &Arguments) -> Result<Self, String> {
        let source = arguments.from.as_ref().and_then(|path| path.canonicalize().ok()).map(Target::File);
        let wanted =
            [("--json", &arguments.json, Record::json as Render), ("--svg", &arguments.svg, plot::render)];
        let mut outputs = Vec::<(Target, Render)>::new();
        for (flag, path, render) in wanted {
            let Some(path) = path else { continue };
            let target =
                Target::of(path).map_err(|error| format!("{flag} cannot write {path:?}: {error}"))?;
            if outputs.iter().map(|(other, _)| other).chain(&source).any(|other| *other == target) {
                return Err(format!(
                    "{flag} names {path:?}, and so does another option; give each its own file"
                ));
            }
            outputs.push((target, render));
        }
        if outputs.iter().all(|(target, _)| *target != Target::Stdout) {
            outputs.insert(0, (Target::Stdout, table::render));
        }
        Ok(Self(outputs))
    }

    /// A failure of one does not cost the others.
    pub(super) fn write(&self, record: &Record) -> Result<(), String> {
        let failures = self.0.iter().filter_map(|(target, render)| {
            let error = target.write(render(record).as_bytes()).err()?;
            Some(match target {
                Target::Stdout => format!("could not write to standard output: {error}"),
                Target::File(path) | Target::Special(path) => format!("could not write {path:?}: {error}"),
            })
        });
        let failures: Vec<_> = failures.collect();
        if failures.is_empty() { Ok(()) } else { Err(failures.join("; ")) }
    }
}

impl Target {
    fn of(path: &Path) -> io::Result<Self> {
        if path == "-" || path == "/dev/stdout" {
            return Ok(Self::Stdout);
        }
        let path = match fs::metadata(path) {
            Ok(found) if found.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            Ok(found) if !found.is_file() => return Ok(Self::Special(path.to_owned())),
            Ok(_) => File::options().write(true).open(path).and_then(|_| path.canonicalize())?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
                let name = path.file_name().filter(|_| !is_folder).ok_or(error)?;
                Path::new(".").join(path).with_file_name("").canonicalize()?.join(name)
            }
            Err(error) => return Err(error),
        };
        // The trial is removed at once, so that a run that is killed leaves nothing.
        draft_beside(&path).map(|_| Self::File(path))
    }

    fn write(&self, contents: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => match io::stdout().write_all(contents) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
                outcome => outcome,
            },
            Self::Special(path) => fs::write(path, contents),
            Self::File(path) => {
                let mut draft = draft_beside(path)?;
                draft.as_file_mut().write_all(contents)?;
                if let Ok(old) = fs::metadata(path) {
                    draft.as_file().set_permissions(old.permissions())?;
                }
                draft.as_file().sync_all()?;
                draft.persist(path).map(drop).map_err(|failure| failure.error)
            }
        }
    }
}

fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    let draft = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(path.with_file_name(""));
    // Its own message would name a file that the user has never heard of.
    draft.map_err(|error| error.kind().into())
}
