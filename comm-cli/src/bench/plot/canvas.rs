//! The few SVG elements that the plot is made of. All text is escaped here.

use std::fmt::Write;

use crate::bench::record::UNICOMM;
use crate::units::printable;

/// The image has a background of its own, so it stays readable where the page's theme is not the browser's.
/// The libraries differ in dashes and markers as well as in colour.
const STYLE: &str = "
text { font: 11px sans-serif; font-family: system-ui, Helvetica, Arial, sans-serif; fill: #57606a }
.title { font-size: 17px; font-weight: 600 }
.panel { font-size: 13px; font-weight: 600 }
.note, .label { font-size: 12px }
.title, .panel, .label { fill: #1f2328 }
.middle { text-anchor: middle }
.end { text-anchor: end }
.page { fill: #ffffff }
.grid { stroke: #dde2e7 }
.level { stroke: #57606a }
.unicomm { stroke: #0969da; fill: #0969da }
.mpi { stroke: #c45500; fill: #c45500 }
.hollow { fill: #ffffff; stroke-width: 1.5 }
@media (prefers-color-scheme: dark) {
text { fill: #9ea7b3 }
.title, .panel, .label { fill: #e6edf3 }
.page { fill: #0d1117 }
.grid { stroke: #2b323b }
.level { stroke: #9ea7b3 }
.unicomm { stroke: #58a6ff; fill: #58a6ff }
.mpi { stroke: #f0a04b; fill: #f0a04b }
.hollow { fill: #0d1117 }
}
.curve { fill: none; stroke-width: 2; stroke-linejoin: round }
.curve.mpi { stroke-dasharray: 5 3 }
";

pub(super) type Point = (f64, f64);

/// Classes are always this program's own words.
#[derive(Default)]
pub(super) struct Canvas(String);

impl Canvas {
    pub(super) fn text(&mut self, (x, y): Point, class: &str, text: &str) {
        _ = writeln!(self.0, r#"<text x="{x:.1}" y="{y:.1}" class="{class}">{}</text>"#, escaped(text));
    }

    pub(super) fn line(&mut self, points: &[Point], class: &str) {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        _ = writeln!(self.0, r#"<polyline points="{}" class="{class}"/>"#, points.join(" "));
    }

    /// `tip` shows when the pointer rests on it.
    pub(super) fn marker(&mut self, (x, y): Point, library: &str, is_hollow: bool, tip: &str) {
        let (element, shape) = match library {
            UNICOMM => ("circle", format!(r#"cx="{x:.1}" cy="{y:.1}" r="2.8""#)),
            _ => ("rect", format!(r#"x="{:.1}" y="{:.1}" width="5" height="5""#, x - 2.5, y - 2.5)),
        };
        let (class, tip) = (class(library, is_hollow), escaped(tip));
        _ = writeln!(self.0, r#"<{element} {shape} class="{class}"><title>{tip}</title></{element}>"#);
    }

    pub(super) fn bar(&mut self, (x, y): Point, (width, height): Point, library: &str, is_hollow: bool) {
        let class = class(library, is_hollow);
        _ = writeln!(
            self.0,
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height}" class="{class}"/>"#
        );
    }

    pub(super) fn finish(self, width: f64, height: f64, title: &str) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" role=\"img\">\n<title>{}</title>\n<style>{STYLE}</style>\n\
             <rect width=\"{width}\" height=\"{height}\" rx=\"6\" class=\"page\"/>\n{}</svg>\n",
            escaped(title),
            self.0
        )
    }
}

fn class(library: &str, is_hollow: bool) -> String {
    format!("{library}{}", if is_hollow { " hollow" } else { "" })
}

/// For the content of an element. No outside text goes into an attribute.
fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
