//! The core's layers import in one direction only.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. A folder may use those in the rows before its own.
const LAYERS: [&[&str]; 11] = [
    &["base"],
    &["seam"],
    &["shm", "net"],
    &["group"],
    &["progress"],
    &["p2p"],
    &["collective"],
    &["rma"],
    &["diagnose"],
    &["api"],
    &["models"],
];

fn core() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("comm-core/src")
}

fn row_of(folder: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&folder))
}

fn files_in(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_in(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
}

/// The first name of each path that starts at the crate's root, in a file that lies `depth` modules below it.
fn imports(source: &str, depth: usize) -> Vec<String> {
    let code = String::from_iter(source.lines().flat_map(|line| line.split("//").next()));
    let code = code.replace(&"super::".repeat(depth.max(2)), "crate::");
    let names = |path: &str| match path.strip_prefix('{') {
        Some(list) => Vec::from_iter(words(list.split(';').next().unwrap()).map(String::from)),
        None => Vec::from_iter(words(path).next().map(String::from)),
    };
    code.split("crate::").skip(1).flat_map(names).collect()
}

/// What `source`, a file in `folder`, may not use.
fn violations(folder: &str, source: &str, depth: usize) -> Vec<String> {
    let root = fs::read_to_string(core().join("lib.rs")).unwrap();
    // A name that the root exports belongs to the folder that it comes from.
    let exports =
        Vec::from_iter(root.lines().filter_map(|line| line.strip_prefix("pub use ")?.split_once("::")));
    let is_forbidden = |name: &String| {
        let export =
            exports.iter().find(|(_, names)| !name.is_empty() && words(names).any(|word| word == name));
        let home = if row_of(name).is_some() { name } else { export.map_or("base", |&(home, _)| home) };
        home != folder && row_of(home) >= row_of(folder)
    };
    imports(source, depth).into_iter().filter(is_forbidden).collect()
}

#[test]
fn a_layer_uses_only_those_below_it() {
    assert!(LAYERS.concat().len() <= 16);
    for file in files_in(core()).into_iter().filter(|file| *file != core().join("lib.rs")) {
        let path = file.strip_prefix(core()).unwrap();
        let folder = path.iter().next().unwrap().to_str().unwrap();
        assert!(row_of(folder).is_some(), "{} is in no layer", path.display());
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let found = violations(folder, &fs::read_to_string(&file).unwrap(), depth);
        assert!(found.is_empty(), "{} uses {found:?}, which is not below it", path.display());
    }
}

#[test]
fn every_way_of_reaching_up_is_noticed() {
    let source =
        "use crate::api::team; use crate::{Error, Team}; use super::super::net::Network; // crate::rma";
    assert_eq!(violations("shm", source, 2), ["api", "Team", "net"]);
}
