//! Prints the public API in a crate's rustdoc JSON, an item to a line.

use std::error::Error;

/// Traits that the compiler or a derive implements, and that are no part of the promise.
const UNPROMISED: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

fn main() -> Result<(), Box<dyn Error>> {
    let json = std::env::args_os().nth(1).ok_or("give the path of a crate's rustdoc JSON")?;
    let builder = public_api::Builder::from_rustdoc_json(json);
    let api = builder.omit_blanket_impls(true).include_function_parameter_names(true).build()?;

    // The line of a trait's implementation says all that its methods would.
    let mut in_trait_impl = None;
    for item in api.items() {
        let line = shorten(&item.to_string());
        if line.starts_with("impl") || line.starts_with("unsafe impl") {
            let head = line.split(" where ").next().unwrap_or_default();
            let implemented = head.split_once(" for ").map(|(implemented, _)| implemented);
            in_trait_impl = implemented.map(|_| item.id());
            if implemented.is_some_and(|name| UNPROMISED.iter().any(|other| name.ends_with(other))) {
                continue;
            }
        } else if in_trait_impl.is_some() && item.parent_id() == in_trait_impl && line.starts_with("pub fn") {
            continue;
        }
        println!("{line}");
    }
    Ok(())
}

/// Leaves out the modules between a crate's name and its type's, which are private or may move.
fn shorten(line: &str) -> String {
    let is_in_path = |character: char| character.is_alphanumeric() || "_:".contains(character);
    let shorten_path = |word: &str| {
        let parts = Vec::from_iter(word.split("::"));
        let first_type = parts.iter().position(|part| part.starts_with(char::is_uppercase));
        match (parts[0], first_type) {
            ("core" | "alloc" | "std", Some(first)) => parts[first..].join("::"),
            (name, Some(first @ 2..)) if name != "unicomm" => {
                format!("{name}::{}", parts[first..].join("::"))
            }
            _ => word.to_owned(),
        }
    };
    line.split_inclusive(|character| !is_in_path(character)).map(shorten_path).collect()
}
