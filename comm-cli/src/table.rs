//! Lays rows of cells out in columns, for a terminal or as Markdown.

use std::fmt;

/// Rows of equally many cells, the heads first. The first column is aligned left, and the others right.
/// It displays as Markdown, which also reads as plain text.
#[derive(Debug)]
pub struct Table(pub Vec<Vec<String>>);

impl Table {
    /// The lines for a terminal.
    pub fn lines(&self) -> Vec<String> {
        self.padded().map(|row| row.join("  ")).collect()
    }

    fn padded(&self) -> impl Iterator<Item = Vec<String>> {
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..self.0.first().map_or(0, Vec::len)).map(width));
        self.0.iter().map(move |row| {
            let pad = |(column, cell): (usize, &String)| match column {
                0 => format!("{cell}{}", " ".repeat(widths[0] - cell.chars().count())),
                _ => format!("{}{cell}", " ".repeat(widths[column] - cell.chars().count())),
            };
            row.iter().enumerate().map(pad).collect()
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, row) in self.padded().enumerate() {
            writeln!(f, "| {} |", row.join(" | "))?;
            if index == 0 {
                for (column, head) in row.iter().enumerate() {
                    let end = if column == 0 { '-' } else { ':' };
                    write!(f, "|{}{end}", "-".repeat(head.chars().count() + 1))?;
                }
                writeln!(f, "|")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_are_as_wide_as_their_widest_cell() {
        let rows = [["case", "t"], ["put", "1 µs"]];
        let table = super::Table(rows.map(|row| row.map(String::from).into()).into());
        assert_eq!(table.lines(), ["case     t", "put   1 µs"]);
        assert_eq!(table.to_string(), "| case |    t |\n|------|-----:|\n| put  | 1 µs |\n");
    }
}
