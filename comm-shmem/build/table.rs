//! Reads `api.txt`, and expands its families into functions.

pub(crate) struct Table {
    types: Vec<Type>,
    pub(crate) families: Vec<Family>,
}

pub(crate) struct Type {
    pub(crate) name: &'static str,
    pub(crate) c: &'static str,
    pub(crate) rust: &'static str,
    /// The name of the type that this one is a typedef of, or its own.
    pub(crate) underlying: &'static str,
    sets: Vec<&'static str>,
}

/// One line of the table.
pub(crate) struct Family {
    pub(crate) section: &'static str,
    pub(crate) set: &'static str,
    pub(crate) has_context: bool,
    pub(crate) is_generic: bool,
    is_widened: bool,
    result: Declaration,
    pub(crate) parameters: Vec<Declaration>,
    body: &'static str,
}

/// A name with its C type, such as `const TYPE *` and `source`.
#[derive(Clone)]
pub(crate) struct Declaration {
    pub(crate) kind: String,
    pub(crate) name: String,
}

/// A family for one type, with a context or without. Its declarations still say `TYPE`.
pub(crate) struct Function<'a> {
    pub(crate) name: String,
    pub(crate) element: Option<&'a Type>,
    pub(crate) result: &'a str,
    pub(crate) parameters: Vec<Declaration>,
    pub(crate) body: &'static str,
}

impl Declaration {
    fn parse(text: &str) -> Self {
        let (kind, name) = text.trim().split_at(text.trim().rfind([' ', '*']).map_or(0, |at| at + 1));
        Self { kind: kind.into(), name: name.into() }
    }
}

impl Table {
    pub(crate) fn parse(text: &'static str) -> Self {
        let (mut table, mut section) = (Self { types: Vec::new(), families: Vec::new() }, "");
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            match Vec::from_iter(line.split('|').map(str::trim))[..] {
                [heading] => section = heading.trim_matches(['[', ']']),
                [name, c, rust, sets] => {
                    let (c, underlying) = c.split_once(" = ").unwrap_or((c, name));
                    table.types.push(Type { name, c, rust, underlying, sets: sets.split(' ').collect() });
                }
                [flags, prototype, body] => {
                    table.families.push(Family::parse(section, flags, prototype, body))
                }
                _ => panic!("api.txt has a line that is no heading, type or call: {line}"),
            }
        }
        table
    }

    pub(crate) fn members(&self, set: &str) -> Vec<&Type> {
        let members = Vec::from_iter(self.types.iter().filter(|member| member.sets.contains(&set)));
        assert!(!members.is_empty(), "api.txt has no type in the set {set}");
        members
    }

    /// The present name of a widened family: the first that does the same.
    pub(crate) fn successor(&self, family: &Family) -> Option<&Family> {
        self.families.iter().find(|other| family.is_widened && other.body == family.body)
    }

    pub(crate) fn expand<'a>(&'a self, family: &'a Family) -> Vec<Function<'a>> {
        let elements = if family.set == "-" {
            vec![None]
        } else {
            self.members(family.set).into_iter().map(Some).collect()
        };
        let mut functions = Vec::new();
        for with_context in [false, true].into_iter().filter(|&with| family.has_context || !with) {
            for &element in &elements {
                let mut name = family.name().replace("TYPENAME", element.map_or("", |element| element.name));
                let mut parameters = family.parameters.clone();
                if with_context {
                    name = name.replacen("shmem_", "shmem_ctx_", 1);
                    parameters.insert(0, Declaration::parse("shmem_ctx_t ctx"));
                }
                functions.push(Function {
                    name,
                    element,
                    result: &family.result.kind,
                    parameters,
                    body: family.body,
                });
            }
        }
        functions
    }
}

impl Family {
    fn parse(section: &'static str, flags: &'static str, prototype: &str, body: &'static str) -> Self {
        let (head, list) = prototype.trim_end_matches(')').split_once('(').expect("a prototype has a list");
        let list = list.replace("ACTIVE_SET", "int PE_start, int logPE_stride, int PE_size");
        let flags = Vec::from_iter(flags.split(' '));
        Self {
            section,
            set: flags[0],
            has_context: flags.contains(&"ctx"),
            is_generic: flags.contains(&"generic"),
            is_widened: flags.contains(&"widened"),
            result: Declaration::parse(head),
            parameters: list.split(',').filter(|&text| text != "void").map(Declaration::parse).collect(),
            body,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.result.name
    }
}
