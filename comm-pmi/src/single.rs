//! The bootstrap of a job of one rank, which keeps its values in memory.

use comm_core::Result;
use comm_core::internal::{Bootstrap, warn};

use crate::store::Values;

pub(crate) struct Single {
    job_id: String,
    values: Values,
}

impl Single {
    pub(crate) fn new() -> Self {
        Self { job_id: std::process::id().to_string(), values: Values::new(0, 1) }
    }
}

impl Bootstrap for Single {
    fn name(&self) -> &'static str {
        "single"
    }

    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn job_id(&self) -> &str {
        &self.job_id
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.values.put(key, value)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        self.values.get(rank, key)
    }

    fn fence(&mut self, _collect: bool) -> Result<()> {
        Ok(())
    }

    fn abort(&mut self, status: i32, reason: &str) {
        warn(crate::store::describe_abort(0, status, reason));
    }

    fn finalize(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
