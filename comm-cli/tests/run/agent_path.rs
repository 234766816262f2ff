//! Which files the launcher will run as its agent on a host.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::hosts::STAND_IN;
use crate::job::{UNICOMM, command, finish, skip};

/// Makes the launcher's path, `top/bin/unicomm`, hold another file, as it may on another host.
const PLANT: &str = r#"umask 022; rm top/bin/unicomm; chmod 755 . top top/bin; mkdir other
printf '#!/bin/sh\n: > "%s"\nexec "%s" "$@"\n' "$RAN" "$REAL" > top/bin/unicomm; chmod 755 top/bin/unicomm"#;

/// Runs `launcher` from a new directory in which `change` is then made. Gives the error, if there is one.
fn refusal(launcher: &Path, shell: &str, change: &str, names_agent: bool) -> Option<String> {
    let parent = launcher.parent().unwrap();
    let directory = tempfile::Builder::new().prefix("it's * $a dir").tempdir_in(parent).unwrap();
    let (path, ran) = (directory.path().join("top/bin/unicomm"), parent.join("ran"));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::hard_link(launcher, &path).unwrap();

    let mut command = command(path.to_str().unwrap());
    let shell = format!(r#"sh -c 'set -e; eval "$CHANGE"; exec "$@"' sh {shell}"#);
    command.args(["run", "--hosts", "a", "--rsh", &shell]).current_dir(&directory);
    if names_agent {
        command.arg("--agent").arg(&path);
    }
    command.env("CHANGE", format!("{PLANT}\n{change}")).env("RAN", &ran).env("REAL", launcher);
    let ended = finish(command.arg("true"));
    let has_run = fs::remove_file(ran).is_ok();
    assert_eq!(ended.status, Some(if has_run { 0 } else { 1 }), "{change}: {ended:?}");
    (!has_run).then_some(ended.stderr)
}

/// Checks that each change is accepted, if it has no reason, or else refused for that reason.
fn check(shell: &str, changes: &[(&str, &str)]) {
    let directory = tempfile::tempdir().unwrap();
    let launcher = directory.path().join("unicomm");
    // A child of another test could inherit this process's descriptor of the copy, which then cannot be run.
    assert!(Command::new("cp").arg(UNICOMM).arg(&launcher).status().unwrap().success());
    assert!(Command::new("chmod").arg("700").arg(directory.path()).status().unwrap().success());
    for (change, reason) in changes {
        match refusal(&launcher, shell, change, false) {
            None => assert_eq!(*reason, "", "{change}"),
            Some(error) => {
                let is_clear = ["on a: ", reason, "--agent"].iter().all(|part| error.contains(part));
                assert!(!reason.is_empty() && is_clear, "{change}: {error}");
            }
        }
    }
    assert_eq!(refusal(&launcher, shell, "chmod 777 top", true), None);
}

pub(crate) fn check_who_can_replace_the_agent(shell: &str) {
    check(shell, &[("", ""), ("chmod 777 top", "/top is writable by everyone")]);
}

#[test]
fn an_agent_that_others_can_replace_is_not_run() {
    let link = "mv top/bin/unicomm other; ln -s ../../other/unicomm top/bin";
    let in_path = "mv top/bin/unicomm other; PATH=$PWD/other:$PATH";
    check(
        STAND_IN,
        &[
            ("", ""),
            ("chmod 1777 top", ""),
            ("chmod 757 top/bin/unicomm", "/unicomm is writable by everyone"),
            ("chmod 1757 top/bin/unicomm", "/unicomm is writable by everyone"),
            ("chmod 777 top/bin", "/bin is writable by everyone"),
            ("chmod 777 top", "/top is writable by everyone"),
            (link, ""),
            (&format!("{link}; chmod 777 other"), "/other is writable by everyone"),
            (&format!("{link}; chmod 777 top/bin"), "/bin is writable by everyone"),
            (
                r#"mv top real; ln -s ../real other/step; ln -s "$PWD/other/step" top; chmod 777 other"#,
                "/other is writable by everyone",
            ),
            (in_path, ""),
            (&format!("{in_path}; chmod 777 other"), "/other is writable by everyone"),
        ],
    );
}

#[test]
fn an_agent_of_another_user_or_group_is_not_run() {
    if !rustix::process::getuid().is_root() {
        return skip("the test of the agent's owner", "only root can give files away");
    }
    check(
        STAND_IN,
        &[
            ("chown 4242 top/bin/unicomm", "/unicomm belongs to user 4242"),
            ("chmod 1777 .; chown 4242 top", "/top belongs to user 4242"),
            ("mv top real; ln -s real top; chown -h 4242 top", "/top belongs to user 4242"),
            ("chgrp 4242 top", ""),
            ("chgrp 4242 top; chmod 775 top", "/top is writable by group 4242"),
            ("chmod -R 775 top", ""),
        ],
    );
}
