//! Writes the exported functions, each of which only passes its arguments and its name on.
//!
//! A function is defined under its profiling name. The usual name is a weak alias, which a tool can replace.

use std::fmt::Write;

use crate::table::{Function, Table};

pub(crate) fn write(table: &Table) -> String {
    let (mut text, mut aliases) = (String::new(), String::new());
    for function in table.families.iter().flat_map(|family| table.expand(family)) {
        let name = &function.name;
        let _ = writeln!(aliases, ".weak {name}\n.type {name}, %function\n.set {name}, p{name}");
        let passes_a_value =
            function.result == "TYPE " || function.parameters.iter().any(|it| it.kind == "TYPE ");
        if passes_a_value && function.element.is_some_and(|element| element.rust == "LongDouble") {
            let _ = writeln!(text, "crate::long_double::by_value!({name} as p{name});");
        } else {
            text += &define(&function);
        }
    }
    text + &format!("std::arch::global_asm!(\"{aliases}\");\n")
}

fn define(function: &Function<'_>) -> String {
    let Function { name, element, result, parameters, body } = function;
    let element = element.map_or("", |element| element.rust);
    // A callee may leave variable arguments unread.
    let fixed = parameters.iter().filter(|parameter| parameter.name != "...");
    let list =
        Vec::from_iter(fixed.map(|it| format!("{}: {}", it.name, rust_type(&it.kind, element)))).join(", ");
    let body = body
        .replace("ACTIVE_SET", "Set([PE_start, logPE_stride, PE_size], pSync.addr())")
        .replace("BYTES", "nelems.saturating_mul(WIDTH)")
        .replace("WIDTH", &format!("const {{ size_of::<{element}>() }}"));
    let default = if parameters.iter().any(|it| it.name == "ctx") { "" } else { "let ctx = DEFAULT; " };
    let result = rust_type(result, element);
    format!(
        "#[unsafe(no_mangle)] unsafe extern \"C\" fn p{name}({list}) -> {result} \
         {{ let call = Call(&\"{name}\"); {default}unsafe {{ {body} }} }}\n"
    )
}

fn rust_type(c: &str, element: &str) -> String {
    let c = c.trim();
    if let Some(target) = c.strip_suffix('*') {
        let (kind, target) =
            target.strip_prefix("const ").map_or(("mut", target), |target| ("const", target));
        return format!(
            "*{kind} {}",
            if target.trim() == "void" { "u8".into() } else { rust_type(target, element) }
        );
    }
    let rust = match c {
        "TYPE" => element,
        "NORETURN" => "!",
        "void" => "()",
        "char" => "c_char",
        "int" => "c_int",
        "long" => "i64",
        "size_t" => "usize",
        "ptrdiff_t" => "isize",
        "uint64_t" => "u64",
        "shmem_ctx_t" => "ContextHandle",
        "shmem_team_t" => "TeamHandle",
        "shmem_team_config_t" => "TeamConfig",
        "shmem_ctx_session_config_t" => "SessionConfig",
        other => panic!("api.txt uses the unknown type {other}"),
    };
    rust.into()
}
