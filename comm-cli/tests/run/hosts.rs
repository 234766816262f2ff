//! `--hosts`, through a stand-in for ssh and through the real one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::agent_path::check_who_can_replace_the_agent;
use crate::endings::FAMILY;
use crate::job::{Job, Process, UNICOMM, finish, run, skip, sorted_lines};
use crate::signals::{start_on_terminal, type_in};

/// Like a login, it starts in another directory with few variables, and chatters.
pub(crate) const STAND_IN: &str =
    r#"sh -c 'printf Welcome; cd /; exec env -i PATH="$PATH" HOST="$0" sh -c "$1"'"#;

/// It names the agent, since others may be able to write to the checkout.
pub(crate) fn across(shell: &str, hosts: &str) -> Command {
    run(&["--agent", UNICOMM, "--remote-shell", shell, "--hosts", hosts])
}

/// A job whose ranks run `script`, in which `$r` is the rank.
pub(crate) fn script(shell: &str, hosts: &str, script: &str) -> Command {
    let mut command = across(shell, hosts);
    command.args(["sh", "-c", &format!("r=$UNICOMM_JOB_RANK; {script}")]);
    command
}

#[test]
fn ranks_run_where_the_list_puts_them() {
    let mut command = across(STAND_IN, "a,b:2,a");
    let ended = finish(command.args(["-p", "sh", "-c", "echo $HOST $UNICOMM_JOB_RANK/$UNICOMM_JOB_SIZE"]));
    assert_eq!(
        sorted_lines(&ended.stdout),
        ["[0] a 0/4", "[1] b 1/4", "[2] b 2/4", "[3] a 3/4"],
        "{ended:?}"
    );
    let ended = finish(&mut run(&["-n", "2", "--hosts", "localhost", "echo", "here"]));
    assert_eq!((ended.status, &*ended.stdout), (Some(0), "here\nhere\n"), "{ended:?}");
}

fn check_what_is_carried_over(shell: &str) {
    let directory = tempfile::Builder::new().prefix("it's a $dir\n").tempdir().unwrap();
    let long = "x".repeat(100_000);
    let arguments: [&[u8]; 9] =
        [b"", b"a  b", b"'\"\\", b"one\ntwo\n", b"\xff\xfe", b"$HOME;*`id`!", b"-n", b"", long.as_bytes()];
    let text = r#"printf '<%s>' "$UNICOMM_SECRET" "$GIVEN" "$COPIED" "$@" > $UNICOMM_JOB_RANK"#;
    let mut command = across(shell, "a,b");
    command.args(["-x", "GIVEN=a=b c", "-x", "COPIED", "sh", "-c", text, "sh"]);
    command.args(arguments.map(OsStr::from_bytes)).current_dir(&directory);
    let ended = finish(command.env("UNICOMM_SECRET", "sword fish").env("COPIED", "it's"));
    assert_eq!(ended.status, Some(0), "{ended:?}");
    let all = [&b"sword fish"[..], b"a=b c", b"it's"].into_iter().chain(arguments);
    let expected = Vec::from_iter(all.flat_map(|text| [b"<", text, b">"].concat()));
    assert!(["0", "1"].iter().all(|rank| fs::read(directory.path().join(rank)).unwrap() == expected));
}

#[test]
fn arguments_settings_and_the_directory_arrive_exactly() {
    check_what_is_carried_over(STAND_IN);
}

#[test]
fn the_remote_shell_is_told_nothing_of_the_job() {
    let shell = r#"sh -c 'echo "$0 $1" >&2; exec sh -c "$1"'"#;
    let ended = finish(across(shell, "a").args(["true", "swordfish"]).env("UNICOMM_SECRET", "swordfish"));
    assert!(ended.stderr.starts_with("a exec ") && !ended.stderr.contains("swordfish"), "{ended:?}");
}

#[test]
fn long_input_and_output_arrive_whole_behind_a_slow_reader() {
    let text = Vec::from_iter((0..200_000).map(|line| format!("{line}\n"))).concat();
    let input = tempfile::NamedTempFile::new().unwrap();
    fs::write(&input, &text).unwrap();
    let mut command = script(STAND_IN, "a,b", "cat; echo $r >&2");
    let job = Job::start(command.stdin(File::open(&input).unwrap()));
    std::thread::sleep(Duration::from_millis(200));
    let ended = job.finish();
    assert_eq!((ended.status, sorted_lines(&ended.stderr)), (Some(0), vec!["0", "1"]));
    assert!(ended.stdout == text);
}

#[test]
fn a_reader_that_stalls_or_leaves_is_met_as_on_one_machine() {
    for stalls in [true, false] {
        let mut job = Job::start(across(STAND_IN, "a,b").arg("yes"));
        job.expect("y\n", 1);
        let _stalled = job.stdout.take().filter(|_| stalls);
        if stalls {
            std::thread::sleep(Duration::from_millis(100));
            kill_process(job.pid(), Signal::TERM).unwrap();
        }
        let ended = job.finish();
        assert_eq!((ended.status, &*ended.stderr), (Some(if stalls { 143 } else { 141 }), ""));
    }
}

fn check_a_failure(shell: &str) {
    let mut command = script(shell, "a,b:2", "[ $r = 2 ] && exit 3; exec sleep 60");
    let ended = finish(command.env("UNICOMM_GRACE", "300ms"));
    let message = "unicomm: rank 2 exited with status 3; the launcher ended ranks 0, 1, still running\n";
    assert!(ended.status == Some(3) && ended.stderr.ends_with(message), "{ended:?}");
}

#[test]
fn the_first_failure_gives_the_status_and_ends_the_other_hosts() {
    check_a_failure(STAND_IN);
}

#[test]
fn a_signal_reaches_each_rank_and_spares_the_shell() {
    let text = "trap 'echo bye $r; exit 0' INT; echo ready; sleep 60 & wait";
    for interrupt in [kill_process, kill_process_group] {
        let mut job = Job::start(&mut script(STAND_IN, "a,b", text));
        job.expect("ready", 2);
        interrupt(job.pid(), Signal::INT).unwrap();
        let ended = job.finish();
        assert_eq!((ended.status, ended.stdout.matches("bye").count()), (Some(0), 2), "{ended:?}");
    }
}

fn check_a_terminal(shell: &str) {
    // The inner shell is a child of the rank, which only a signal to the whole group reaches.
    let inner = "trap 'echo bye; exit' INT; echo ready; sleep 60 & wait";
    let text = "[ -t 1 ] && echo tty; read name && echo hello $name; sh -c \"$0\"; true";
    let text = format!("trap 'trap - INT; kill -INT $$' INT; {text}");
    let arguments = ["--agent", UNICOMM, "--rsh", shell, "-H", "a,b", "sh", "-c", &text, inner];
    let mut job = start_on_terminal(&arguments.map(String::from));
    job.expect("tty\r\n", 2);
    type_in(&job, b"world\n");
    job.expect("hello world\r\n", 1);
    job.expect("ready", 2);
    type_in(&job, b"\x03");
    let ended = job.finish();
    assert_eq!((ended.signal, ended.stdout.matches("bye").count()), (Some(libc::SIGINT), 2), "{ended:?}");
}

#[test]
fn a_terminal_and_its_ctrl_c_reach_the_ranks() {
    check_a_terminal(STAND_IN);
}

fn check_that_nothing_is_left(shell: &str) {
    let text = format!("cut -d' ' -f4 /proc/$PPID/stat; echo $PPID; trap '' TERM HUP; {FAMILY} wait");
    for victim in ["launcher", "agent"] {
        let mut job = Job::start(script(shell, "a,b", &text).env("UNICOMM_GRACE", "100ms"));
        let seen = job.expect("\n", 10);
        let family: Vec<_> = seen.lines().map(Process::of).collect();
        match victim {
            "launcher" => kill_process(job.pid(), Signal::KILL).unwrap(),
            _ => drop(Process::of(seen.lines().next().unwrap())),
        }
        assert!(family.iter().all(|process| process.ends_within(Duration::from_secs(20))), "{victim}");
        let ended = job.finish();
        let is_named = ended.stderr.contains("unicomm: lost ") && ended.stderr.contains(", which ran rank ");
        assert!(victim == "launcher" || (ended.status == Some(1) && is_named), "{ended:?}");
    }
}

#[test]
fn nothing_survives_sigkill_of_the_launcher_or_of_an_agent() {
    check_that_nothing_is_left(STAND_IN);
}

#[test]
fn bad_input_is_one_clear_error() {
    let refusing = r#"sh -c '[ $0 = a ] || exit 255; exec sh -c "$1"'"#;
    for (shell, hosts, program, status, message) in [
        (STAND_IN, "a", "no-such-program", 127, "could not run no-such-program on a: "),
        (STAND_IN, "a:2,b", "./Cargo.toml", 126, "executable"),
        (refusing, "a,b", "echo", 1, "could not start ranks on b: sh ended with exit status: 255"),
        ("sh -c 'exit 127'", "a", "echo", 1, "install unicomm there"),
        ("sh -c 'echo No access.'", "a", "echo", 1, "\"No access.\""),
        ("sh -c 'echo unicomm-agent-1 0.0.1'", "a", "echo", 1, "it has unicomm \"0.0.1\""),
        ("no-such-shell", "a", "echo", 1, "could not run no-such-shell to reach a"),
        ("'ssh", "a", "echo", 2, "--remote-shell: found"),
        (STAND_IN, "a:0", "echo", 2, "HOST:SLOTS"),
    ] {
        let ended = finish(across(shell, hosts).arg(program));
        let found = (ended.status, ended.stderr.matches(message).count(), &*ended.stdout);
        assert_eq!(found, (Some(status), 1, ""), "{ended:?}");
    }
    let directory = tempfile::tempdir().unwrap();
    let shell = r#"sh -c 'rmdir "$PWD"; exec sh -c "$1"'"#;
    let ended = finish(across(shell, "a").arg("true").current_dir(&directory));
    assert!(ended.status == Some(1) && ended.stderr.contains("on a: could not enter"), "{ended:?}");
}

#[test]
fn a_host_that_never_answers_is_given_up_at_a_signal_or_in_time() {
    let silent = || {
        let mut command = script("sh -c 'echo $$ >&2; exec sleep 60'", "a", "true");
        let (reading, writing) = std::io::pipe().unwrap();
        command.stderr(writing).stdout(Stdio::null());
        (command, File::from(std::os::fd::OwnedFd::from(reading)))
    };
    for signal in [Signal::INT, Signal::KILL] {
        let (mut command, stderr) = silent();
        let mut job = Job::start(&mut command);
        drop(command);
        job.stdout = Some(stderr);
        let shell = Process::of(job.expect("\n", 1).trim());
        kill_process(job.pid(), signal).unwrap();
        assert!(shell.ends_within(Duration::from_secs(20)));
        assert_eq!(job.finish().status, (signal == Signal::INT).then_some(130));
    }
    let mut command = script("sh -c 'exec sleep 60'", "a", "true");
    let ended = finish(command.env("UNICOMM_STARTUP_TIMEOUT", "100ms"));
    assert!(ended.status == Some(1) && ended.stderr.contains("no answer from a within 100ms"), "{ended:?}");
}

/// An ssh command for which every host is a private sshd on a pipe, or why there is none.
fn real_ssh(directory: &std::path::Path) -> Result<String, String> {
    let succeeds = |command: &mut Command| match command.stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
        Err(error) => Err(format!("{:?}: {error}", command.get_program())),
    };
    succeeds(
        Command::new("ssh-keygen").args(["-t", "ed25519", "-N", "", "-f", "key"]).current_dir(directory),
    )?;
    let directory = directory.display();
    let server = format!(
        "HostKey {directory}/key\nAuthorizedKeysFile {directory}/key.pub\nStrictModes no\nLogLevel FATAL\n"
    );
    // As root, sshd wants an empty directory in /run.
    let private = "unshare -m sh -c 'mount -t tmpfs none /run && mkdir /run/sshd && exec \"$@\"' sh";
    let client = format!(
        "ProxyCommand {} /usr/sbin/sshd -e -i -f {directory}/server\nIdentityFile {directory}/key\n\
         IdentityAgent none\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\nLogLevel ERROR\n\
         KexAlgorithms curve25519-sha256\nBatchMode yes\n",
        if rustix::process::getuid().is_root() { private } else { "" }
    );
    for (name, text) in [("server", server), ("client", client)] {
        fs::write(format!("{directory}/{name}"), text).unwrap();
    }
    succeeds(Command::new("ssh").args(["-F", &format!("{directory}/client"), "a", "true"]))?;
    Ok(format!("ssh -F {directory}/client"))
}

#[test]
fn all_of_this_holds_over_ssh() {
    let directory = tempfile::tempdir().unwrap();
    match real_ssh(directory.path()) {
        Ok(ssh) => [
            check_what_is_carried_over,
            check_a_failure,
            check_a_terminal,
            check_that_nothing_is_left,
            check_who_can_replace_the_agent,
        ]
        .iter()
        .for_each(|check| check(&ssh)),
        Err(reason) => skip("the tests over ssh", &reason),
    }
}
