//! Logarithmic axes.

use crate::units::{scaled, size};

pub(super) struct Axis {
    low: f64,
    high: f64,
    pub(super) ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From the power of ten below `values` to the one above.
    pub(super) fn decades(values: impl Iterator<Item = f64>, unit: &str) -> Self {
        Self::powers(values, 10.0, |value| scaled(value, unit).replace(".00 ", " ").replace(".0 ", " "))
    }

    /// Likewise with powers of two, and always with 1.
    pub(super) fn ratios(values: impl Iterator<Item = f64>) -> Self {
        let label =
            |value: f64| if value < 1.0 { format!("1/{}×", 1.0 / value) } else { format!("{value}×") };
        Self::powers(values.chain([0.99, 1.01]), 2.0, label)
    }

    /// Ends at the first and the last of these rising sizes, of which there are at least two.
    pub(super) fn sizes(sizes: &[usize]) -> Self {
        let (low, high) = (sizes[0], sizes[sizes.len() - 1]);
        let within = |step: usize| {
            (0..64).step_by(step).map(|power| 1 << power).filter(move |it| (low..=high).contains(it))
        };
        let mut steps = [1, 2, 5, 10, 20].into_iter();
        let mut ticks: Vec<_> = within(steps.find(|&step| within(step).count() <= 5).unwrap_or(20)).collect();
        if ticks.len() < 2 {
            ticks = vec![low, high];
        }
        let ticks = ticks.into_iter().map(|bytes| (bytes as f64, size(bytes))).collect();
        Self { low: low as f64, high: high as f64, ticks }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub(super) fn share(&self, value: f64) -> f64 {
        (value / self.low).ln() / (self.high / self.low).ln().max(f64::MIN_POSITIVE)
    }

    fn powers(values: impl Iterator<Item = f64>, base: f64, label: impl Fn(f64) -> String) -> Self {
        let exponents = values.map(|value| value.log(base));
        let (least, most) =
            exponents.fold((f64::MAX, f64::MIN), |(least, most), it| (least.min(it), most.max(it)));
        let first = least.floor() as i32;
        let last = (most.ceil() as i32).max(first + 1);
        let step = (last - first + 7) / 8;
        let ticks = (first..=last).filter(|power| power % step == 0).map(|power| base.powi(power));
        Self {
            low: base.powi(first),
            high: base.powi(last),
            ticks: ticks.map(|at| (at, label(at))).collect(),
        }
    }
}
