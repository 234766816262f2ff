//! `unicomm run`, which starts a job under the local launcher.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use comm_backend::{MOST_LOCAL_RANKS, ReadSettings};
use comm_core::internal::{Settings, warn};
use comm_core::{Error, Result};
use comm_pmi::internal::{Hosts, Launch, serve_as_agent};

/// The most bytes in a host file. It keeps a wrong path, such as that of a data set, from filling the memory.
const LONGEST_HOSTFILE: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
Rank 0 gets the standard input. The exit status is that of the first rank to fail, or 128 plus the signal
that killed it. Each rank finds its number in UNICOMM_JOB_RANK, and the count in UNICOMM_JOB_SIZE.")]
pub(crate) struct Arguments {
    /// How many ranks to start [default: the slots of the hosts, or UNICOMM_RANKS]
    #[arg(short = 'n', long, value_name = "N", value_parser = read_ranks, allow_negative_numbers = true)]
    ranks: Option<usize>,

    /// Run the ranks on these hosts, such as a,b or a:4,n[1-8]:2, where a count follows the colon
    #[arg(short = 'H', long, value_name = "HOST[:SLOTS],...", group = "host_list")]
    hosts: Option<String>,

    /// Run the ranks on the hosts in this file, with lines such as "a slots=4", "a:4" or "a 4"
    #[arg(long, visible_alias = "machinefile", value_name = "FILE", group = "host_list")]
    hostfile: Option<PathBuf>,

    /// What runs a command on a host, given the host and then the command [default: ssh]
    #[arg(long, visible_alias = "rsh", value_name = "COMMAND", requires = "host_list")]
    remote_shell: Option<OsString>,

    /// The unicomm to run on the hosts, whoever owns it [default: one that only you and root can replace]
    #[arg(long, value_name = "PATH", requires = "host_list")]
    agent: Option<PathBuf>,

    /// Give the ranks this variable, with the launcher's value if none is given
    #[arg(short = 'x', long = "env", value_name = "NAME[=VALUE]")]
    variables: Vec<OsString>,

    /// Start each line of output with its rank, like UNICOMM_PREFIX_OUTPUT=on
    #[arg(short, long)]
    prefix_output: bool,

    /// Let every rank run on any allowed core, like UNICOMM_BIND=off
    #[arg(long)]
    no_bind: bool,

    /// Leave the other ranks alone when one is lost, and succeed if they do, like UNICOMM_KEEP_GOING=on
    #[arg(short, long)]
    keep_going: bool,

    /// The program, then its arguments, which are passed on exactly
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn read_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MOST_LOCAL_RANKS).contains(ranks));
    ranks.ok_or(format!("give a number of ranks from 1 to {MOST_LOCAL_RANKS}"))
}

/// Returns only if the job cannot be run. The statuses are a shell's.
pub(crate) fn run(arguments: Arguments) -> ExitCode {
    let (error, status) = match prepare(arguments).map(Launch::run_and_exit) {
        Err(error) => (error, 2),
        Ok(error) => {
            let status = match &error {
                Error::System { cause, .. } if cause.kind() == ErrorKind::NotFound => 127,
                Error::System { .. } => 126,
                _ => 1,
            };
            (error, status)
        }
    };
    warn(&error);
    ExitCode::from(status)
}

fn prepare(arguments: Arguments) -> Result<Launch> {
    let Arguments {
        ranks,
        hosts,
        hostfile,
        remote_shell,
        agent,
        variables,
        prefix_output,
        no_bind,
        keep_going,
        command,
    } = arguments;
    let mut settings = Settings::from_env()?;
    settings.prefix_output |= prefix_output;
    settings.bind &= !no_bind;
    settings.keep_going |= keep_going;
    let shell = remote_shell.map(read_shell).transpose()?;
    let hosts = match (hosts, hostfile) {
        (Some(list), _) => Some(Hosts::new(&list, ranks, shell)?),
        (None, Some(path)) => Some(Hosts::of_file(&path, &read_hostfile(&path)?, ranks, shell)?),
        (None, None) => None,
    };
    let hosts = hosts.map(|hosts| hosts.with_agent(agent)).transpose()?;
    let ranks = (hosts.as_ref().map(Hosts::ranks).or(ranks).or(settings.ranks))
        .ok_or_else(|| Error::invalid("run", "say how many ranks to start, with -n N or UNICOMM_RANKS"))?;
    // The last value for a name counts.
    let variables = variables.into_iter().chain(keep_going.then(|| "UNICOMM_KEEP_GOING=on".into()));
    let variables = variables.map(|text| read_variable(&text)).collect::<Result<BTreeMap<_, _>>>()?;
    let variables = variables.into_iter().collect();
    Ok(Launch { program: command[0].clone(), arguments: command, ranks, variables, settings, hosts })
}

fn read_hostfile(path: &Path) -> Result<String> {
    let refuse = |reason: String| Error::invalid("--hostfile", format!("{}: {reason}", path.display()));
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LONGEST_HOSTFILE + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| refuse(cause.to_string()))? as u64 > LONGEST_HOSTFILE {
        return Err(refuse(format!("it is longer than {} MiB; check the path", LONGEST_HOSTFILE >> 20)));
    }
    // This follows a byte order mark. Invalid bytes do no harm in a comment, and are refused in a name.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// The path of a program, or a command with a shell's quoting and nothing else of a shell.
fn read_shell(text: OsString) -> Result<Vec<OsString>> {
    if text.as_bytes().contains(&b'/') && Path::new(&text).is_file() {
        return Ok(vec![text]);
    }
    let words =
        text.to_str().and_then(|text| shell_words::split(text).ok()).filter(|words| !words.is_empty());
    words.map(|words| words.into_iter().map(OsString::from).collect()).ok_or_else(|| {
        Error::invalid(
            "--remote-shell",
            format!("found {text:?}, but it accepts a command such as \"ssh -p 2222\""),
        )
    })
}

fn read_variable(text: &OsStr) -> Result<(OsString, OsString)> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty() && !name.as_bytes().starts_with(b"UNICOMM_JOB_"));
    let name =
        name.ok_or_else(|| Error::invalid("--env", format!("{text:?} names no variable that can be set")))?;
    let value = parts.next().map(OsString::from).or_else(|| env::var_os(name));
    let unset = || Error::invalid("--env", format!("{name:?} is not set here; set it, or write NAME=VALUE"));
    Ok((name.into(), value.ok_or_else(unset)?))
}

/// The part of `unicomm run --hosts` that runs on each host.
pub(crate) fn agent() -> ExitCode {
    // SAFETY: `main` has started no thread.
    match unsafe { serve_as_agent() } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            warn(&error);
            ExitCode::FAILURE
        }
    }
}
