//! Reading a rank's statistics.

use super::team::Team;
use crate::Result;
use crate::base::reduce::Op;
use crate::base::statistics::Statistics;
use crate::collective::{Call, Signature};

impl Team {
    /// This rank's statistics.
    pub fn statistics(&self) -> Statistics {
        self.group().job.counter_pool.read()
    }

    /// The sum of the statistics of this team's ranks. Collective.
    #[track_caller]
    pub fn total_statistics(&self) -> Result<Statistics> {
        let _call = self.caller().call("total_statistics", None);
        let mut total = self.statistics();
        self.collectives().all_reduce(Signature::new(Call::TotalStatistics), &mut total.0, Op::Sum)?;
        Ok(total)
    }

    /// Sets this rank's statistics to zero.
    pub fn reset_statistics(&self) {
        self.group().job.counter_pool.reset();
    }
}
