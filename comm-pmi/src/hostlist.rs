//! Lists of hosts with ranges in brackets, as Slurm writes them: `gpu[007-012,20],rack[1-2]node[3,5]`.

/// What DNS allows. With the limit on their number, it bounds the memory that names take.
pub(crate) const LONGEST_NAME: usize = 255;

/// Every name of `list`, in order. The error is a clause that says what is wrong, such as that there are
/// more than `most` names. That is found before any name past the limit is made.
pub(crate) fn expand(list: &str, most: usize) -> Result<Vec<String>, String> {
    let mut all = Vec::new();
    for mut pattern in split(list, |letter| letter == ',') {
        if pattern.is_empty() {
            return Err("a name is empty".into());
        }
        let mut names = vec![String::new()];
        while !pattern.is_empty() {
            let room = most.saturating_sub(all.len()) / names.len();
            let endings;
            (endings, pattern) = next_part(pattern, room)?;
            if endings.len() > room {
                return Err(format!("it has more than {most} names"));
            }
            let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
            if longest(&names) + longest(&endings) > LONGEST_NAME {
                return Err(format!("a name is longer than {LONGEST_NAME} bytes"));
            }
            names =
                names.iter().flat_map(|name| endings.iter().map(move |end| format!("{name}{end}"))).collect();
        }
        all.append(&mut names);
    }
    Ok(all)
}

/// Cuts `text` at each separator that is not between brackets.
pub(crate) fn split(text: &str, is_separator: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    text.split(move |letter| {
        is_inside = letter == '[' || (is_inside && letter != ']');
        !is_inside && is_separator(letter)
    })
}

/// The texts that the start of `pattern` stands for, and the rest of it. Stops at one more than `room`.
fn next_part(pattern: &str, room: usize) -> Result<(Vec<String>, &str), String> {
    let Some(inside) = pattern.strip_prefix('[') else {
        let (plain, rest) = pattern.split_at(pattern.find('[').unwrap_or(pattern.len()));
        return match plain.chars().find(|&letter| !letter.is_ascii_alphanumeric() && !"-._".contains(letter))
        {
            Some(letter) => Err(format!("{letter:?} cannot be part of a name")),
            None => Ok((vec![plain.into()], rest)),
        };
    };
    let (ranges, rest) = inside.split_once(']').ok_or("a [ has no ]")?;
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let number = |text: &str| {
            let is_plain = text.len() <= LONGEST_NAME && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse::<u64>().ok().filter(|_| is_plain)
        };
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (low, high) = (number(first).zip(number(last)).filter(|(low, high)| low <= high))
            .ok_or_else(|| format!("{range:?} is neither a number nor a rising range such as 1-4"))?;
        // As in Slurm, the first number gives the width, so `08-10` keeps its zeros and `8-10` gets none.
        let (width, left) = (first.len(), room.saturating_add(1) - numbers.len());
        numbers.extend((low..=high).take(left).map(|number| format!("{number:0width$}")));
    }
    Ok((numbers, rest))
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn ranges_give_the_names_that_scontrol_shows() {
        for (list, names) in [
            ("a,b.site", "a b.site"),
            ("n[8-11]", "n8 n9 n10 n11"),
            ("n[098-101]", "n098 n099 n100 n101"),
            ("n[01-3],m[1-002]", "n01 n02 n03 m1 m2"),
            ("gpu[007-008,20],cpu1", "gpu007 gpu008 gpu20 cpu1"),
            ("r[1-2]n[3,5]", "r1n3 r1n5 r2n3 r2n5"),
        ] {
            assert_eq!(expand(list, 100).unwrap().join(" "), names);
        }
    }

    #[test]
    fn text_may_follow_a_range() {
        assert_eq!(expand("n[1-2]-ib.site", 2).unwrap(), ["n1-ib.site", "n2-ib.site"]);
    }

    #[test]
    fn a_bad_list_is_refused() {
        for list in [
            "", ",a", "n[", "n[]", "n]", "n[1-]", "n[a]", "n[+1]", "n[[1]]", "n[1-2-3]", "n[3-1]", "é", "a b",
        ] {
            assert!(expand(list, 100).is_err(), "{list}");
        }
    }

    #[test]
    fn a_huge_list_is_refused_without_being_made() {
        assert_eq!(expand("a,n[1-3][1-3]", 10).unwrap().len(), 10);
        for list in ["a,b,n[1-3][1-3]", "n[1-10],a", "n[0-18446744073709551615]", &"[0-9]".repeat(40)] {
            assert_eq!(expand(list, 10).unwrap_err(), "it has more than 10 names");
        }
        for list in ["x".repeat(256), "[1]".repeat(256), format!("n[{}1]", "0".repeat(70_000))] {
            assert!(expand(&list, 10).is_err());
        }
    }
}
