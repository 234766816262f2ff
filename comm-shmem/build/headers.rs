//! Writes `shmem.h` and `pshmem.h`.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::table::{Family, Function, Table};

pub(crate) fn shmem(table: &Table) -> String {
    include_str!("shmem.h.in")
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
        .replace("@FUNCTIONS@", &prototypes(table, ""))
        .replace("@WIDENED@", &widened(table))
        .replace("@GENERICS@", &generics(table))
        .replace("@OVERLOADS@", &overloads(table))
}

pub(crate) fn pshmem(table: &Table) -> String {
    include_str!("pshmem.h.in").replace("@FUNCTIONS@", &prototypes(table, "p"))
}

fn prototypes(table: &Table, prefix: &str) -> String {
    let (mut text, mut section) = (String::new(), "");
    for family in &table.families {
        if std::mem::replace(&mut section, family.section) != section {
            let _ = writeln!(text, "\n/* {section} */");
        }
        for function in table.expand(family) {
            text += &line(&function, &format!("{}{prefix}{}", function.result, function.name), ";");
        }
    }
    text
}

/// A line of C that has the function's parameters between `head` and `tail`.
fn line(function: &Function<'_>, head: &str, tail: &str) -> String {
    let list = Vec::from_iter(function.parameters.iter().map(|it| it.kind.clone() + &it.name)).join(", ");
    let line = format!("{head}({}){tail}\n", if list.is_empty() { "void" } else { &list })
        .replace("TYPE", function.element.map_or("", |element| element.c))
        .replace("NORETURN", "UNICOMM_NORETURN void");
    // C89 and C++ know these types only as extensions.
    let is_extension = line.contains("_Complex") || line.contains("long long");
    if is_extension { format!("UNICOMM_EXTENSION {line}") } else { line }
}

fn overloads(table: &Table) -> String {
    let mut text = String::new();
    for family in table.families.iter().filter(|family| family.is_generic) {
        let (name, mut seen) = (family.name().replace("_TYPENAME", ""), BTreeSet::new());
        for function in table.expand(table.successor(family).unwrap_or(family)) {
            let (underlying, count) = (function.element.map(|it| it.underlying), function.parameters.len());
            let is_wanted = family.has_context || count == family.parameters.len();
            if is_wanted && function.name != name && seen.insert((underlying, count)) {
                let arguments = Vec::from_iter(function.parameters.iter().map(|it| &*it.name)).join(", ");
                let head = format!("template <class = void> {}{name}", function.result);
                text += &line(&function, &head, &format!(" {{ return {}({arguments}); }}", function.name));
            }
        }
    }
    text
}

fn widened(table: &Table) -> String {
    let mut text = String::new();
    for (old, new) in table.families.iter().filter_map(|old| Some((old, table.successor(old)?))) {
        let standard = Vec::from_iter(table.members(old.set).into_iter().map(|member| member.name));
        for member in table.members(new.set).into_iter().filter(|member| !standard.contains(&member.name)) {
            let [old, new] = [old, new].map(|family| family.name().replace("TYPENAME", member.name));
            let _ = writeln!(text, "#define {old} {new}");
        }
    }
    text
}

fn generics(table: &Table) -> String {
    let families = Vec::from_iter(table.families.iter().filter(|family| family.is_generic));
    let set_of = |family: &Family| table.successor(family).unwrap_or(family).set;
    let mut text = String::new();
    for set in BTreeSet::from_iter(families.iter().map(|family| set_of(family)).filter(|&set| set != "-")) {
        let mut seen = BTreeSet::new();
        let _ = write!(text, "#define UNICOMM_SELECT_{set}(prefix, suffix, pointer) _Generic(*(pointer)");
        for member in table.members(set).into_iter().filter(|member| seen.insert(member.underlying)) {
            let _ = write!(text, ", \\\n    {}: prefix##{}##suffix", member.c, member.name);
        }
        text += ")\n";
    }
    families.into_iter().fold(text + "\n", |text, family| text + &generic(family, set_of(family)))
}

fn generic(family: &Family, set: &str) -> String {
    if set == "-" {
        let (name, count) = (family.name(), family.parameters.len() + 1);
        let on_context = name.replacen("shmem_", "shmem_ctx_", 1);
        return format!(
            "#define {name}(...) \\\n    UNICOMM_AFTER_{count}(__VA_ARGS__, {on_context}, {name}, ~)(__VA_ARGS__)\n"
        );
    }
    let suffix = family.name().strip_prefix("shmem_TYPENAME").expect("a generic family starts with its type");
    let form = match family.parameters.len() {
        count if family.has_context => {
            format!("UNICOMM_AFTER_{}(__VA_ARGS__, UNICOMM_ON_CTX, UNICOMM_PLAIN, ~)", count + 1)
        }
        _ if family.parameters[0].name == "team" => "UNICOMM_ON_TEAM".into(),
        _ => "UNICOMM_PLAIN".into(),
    };
    format!("#define shmem{suffix}(...) \\\n    {form}(UNICOMM_SELECT_{set}, {suffix}, __VA_ARGS__)\n")
}
