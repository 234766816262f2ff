//! Host files, through `--hostfile` and as the text of `--hosts`.

use std::fs;

use crate::hosts::STAND_IN;
use crate::job::{Ended, UNICOMM, finish, run, sorted_lines};

fn launch(option: &str, value: &str) -> Ended {
    let mut command = run(&["--agent", UNICOMM, "--rsh", STAND_IN, option, value]);
    finish(command.args(["sh", "-c", "echo $UNICOMM_JOB_RANK $HOST"]))
}

fn launch_from_file(bytes: &[u8]) -> Ended {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    launch("--hostfile", file.path().to_str().unwrap())
}

#[test]
fn ranks_run_where_the_file_puts_them() {
    let text = "# the small nodes\r\nn1 slots=2\r\n\r\nn2 slots=1  # spare\r\n";
    let utf16 = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
    let files: [&[u8]; 5] = [text.as_bytes(), &utf16, b"n1 2 # caf\xe9\nn2", b"n1\nn1\nn2\n", b"n1,n[1-2]"];
    for ended in files.map(launch_from_file).into_iter().chain([launch("--hosts", text)]) {
        assert_eq!(
            (ended.status, sorted_lines(&ended.stdout)),
            (Some(0), vec!["0 n1", "1 n1", "2 n2"]),
            "{ended:?}"
        );
    }
}

#[test]
fn a_bad_file_is_one_clear_error() {
    for (ended, message) in [
        (launch_from_file(b"# nodes\nn1\nn2:2 4\n"), ": line 3, \"n2:2 4\": "),
        (launch_from_file(b"n[1-4000000000]"), "more than 262144 names"),
        (launch_from_file(b"caf\xe9"), "cannot be part of a name"),
        (launch_from_file(b""), "at least one host"),
        (launch("--hostfile", "/dev/zero"), "longer than 16 MiB"),
        (launch("--machinefile", "no-such-file"), "no-such-file: No such file"),
        (finish(&mut run(&["--hosts", "localhost", "--hostfile", "b", "true"])), "cannot be used with"),
    ] {
        assert_eq!(
            (ended.status, ended.stderr.matches(message).count(), &*ended.stdout),
            (Some(2), 1, ""),
            "{ended:?}"
        );
    }
}
