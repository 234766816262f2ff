//! Numbers and text as people read them.

/// Three digits and a decimal prefix: `107 ns`, `12.5 GB/s`.
pub(crate) fn scaled(value: f64, unit: &str) -> String {
    const PREFIXES: [&str; 10] = ["p", "n", "µ", "m", "", "k", "M", "G", "T", "P"];
    // Rounded first, so that 999.7 becomes 1.00 k.
    let text = format!("{value:.2e}");
    let exponent: i32 = text.split_once('e').and_then(|(_, exponent)| exponent.parse().ok()).unwrap_or(0);
    let thousands = exponent.div_euclid(3).clamp(-4, 5);
    let decimals = (2 - (exponent - 3 * thousands)).clamp(0, 2) as usize;
    let number = text.parse().unwrap_or(value) / 1000f64.powi(thousands);
    format!("{number:.decimals$} {}{unit}", PREFIXES[(thousands + 4) as usize])
}

/// Exact, in the largest binary unit that allows it.
pub(crate) fn size(bytes: usize) -> String {
    let mut units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let (shift, unit) = units.find(|unit| bytes > 0 && bytes.trailing_zeros() >= unit.0).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Text from a file or a machine must not steer a terminal, pass for another line, or be illegal in XML.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_three_digits_and_sizes_are_exact() {
        let times = [1.074e-7, 9.997e-7, 1.25e-2, 1.0, 0.0].map(|value| scaled(value, "s"));
        assert_eq!(times, ["107 ns", "1.00 µs", "12.5 ms", "1.00 s", "0.00 s"]);
        assert_eq!([0, 1025, 3 << 19, 1 << 30].map(size), ["0 B", "1025 B", "1536 KiB", "1 GiB"]);
    }
}
