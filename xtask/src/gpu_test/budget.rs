//! Shares the run's time out among the rows, so that rows which hang cannot use up that of later ones.

use std::time::Duration;

pub(super) const DEADLINE_SECONDS: u64 = 60;

/// The time of all rows together, in deadlines. It leaves half a minute of eight for starting and ending.
const TOTAL: f64 = 7.5;

/// At most this share of the total is reserved, so that the first rows have room beyond their reserves.
const RESERVED: f64 = 0.7;

/// How long the driver may take to start, which does not count against the rows.
pub(super) fn for_driver(deadline: Duration) -> Duration {
    deadline.mul_f64(1.5)
}

pub(super) struct Budget {
    deadline: Duration,
    /// The time that is kept for each row, whatever those before it do.
    reserves: Vec<Duration>,
}

impl Budget {
    /// `reserves` are each row's seconds under the usual deadline.
    pub(super) fn new(deadline: Duration, reserves: impl Iterator<Item = u64> + Clone) -> Self {
        let in_deadlines = |seconds: u64| seconds as f64 / DEADLINE_SECONDS as f64;
        let scale = (RESERVED * TOTAL / in_deadlines(reserves.clone().sum())).min(1.0);
        let reserves = reserves.map(|seconds| deadline.mul_f64(scale * in_deadlines(seconds))).collect();
        Self { deadline, reserves }
    }

    /// How long the row with this number may take, if those before it have taken `used`.
    pub(super) fn limit(&self, row: usize, used: Duration) -> Duration {
        let kept: Duration = self.reserves[row + 1..].iter().sum();
        self.deadline.mul_f64(TOTAL).saturating_sub(used + kept).min(self.deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEADLINE: Duration = Duration::from_secs(DEADLINE_SECONDS);

    #[test]
    fn rows_that_all_hang_take_under_eight_minutes_and_each_has_its_turn() {
        for count in [1, 8, 30, 100] {
            let budget = Budget::new(DEADLINE, (0..count).map(|row| 5 + row % 3 * 10));
            let mut used = Duration::ZERO;
            for row in 0..count as usize {
                let limit = budget.limit(row, used);
                assert!(limit >= Duration::from_millis(500) && limit <= Duration::from_secs(60), "{limit:?}");
                assert!(row > 0 || limit == DEADLINE);
                used += limit + Duration::from_millis(200);
            }
            assert!(used < Duration::from_secs(460), "{used:?} for {count} rows");
        }
    }

    #[test]
    fn time_that_a_row_leaves_goes_to_later_ones() {
        let budget = Budget::new(DEADLINE, [15; 20].into_iter());
        assert!((0..20).all(|row| budget.limit(row, Duration::from_secs(15 * row as u64)) == DEADLINE));
    }
}
