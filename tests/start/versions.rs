//! A job whose ranks were built with different versions of unicomm.

use std::thread;

use comm_backend::{ReadSettings, join};
use comm_core::internal::{Bootstrap, Origin, Settings};
use unicomm::{Config, Error, Result};

/// Makes rank 0 look like one of another version.
struct Stranger<B>(B);

impl<B: Bootstrap> Bootstrap for Stranger<B> {
    fn name(&self) -> &'static str {
        self.0.name()
    }
    fn rank(&self) -> usize {
        self.0.rank()
    }
    fn size(&self) -> usize {
        self.0.size()
    }
    fn job_id(&self) -> &str {
        self.0.job_id()
    }
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.0.put(key, value)
    }
    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        let prefix: &[u8] = if key == "unicomm-charter" && self.rank() == 1 { b"99" } else { b"" };
        Ok([prefix, &self.0.get(rank, key)?].concat())
    }
    fn fence(&mut self, collect: bool) -> Result<()> {
        self.0.fence(collect)
    }
    fn abort(&mut self, status: i32, reason: &str) {
        self.0.abort(status, reason);
    }
    fn finalize(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn one_rank_of_another_version_fails_init_on_all() {
    let id = Config::new().set("rendezvous_host", "127.0.0.1").unwrap().unique_id().unwrap();
    let mut settings = Settings::default();
    for (name, value) in [("UNICOMM_INTERFACE", "lo"), ("UNICOMM_TIMEOUT", "60s")] {
        settings.set(name, value, Origin::Code).unwrap();
    }
    let fail = |rank| {
        let bootstrap = Stranger(comm_pmi::internal::from_unique_id(&id, rank, 3, &settings).unwrap());
        join(Box::new(bootstrap), 0, settings.clone(), |wire_up, _| comm_net::internal::open_tcp(wire_up))
            .unwrap_err()
    };
    let errors = thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || fail(rank))).map(|rank| rank.join().unwrap())
    });
    for error in errors {
        let says_why =
            ["rank 1 has unicomm", "one version"].iter().all(|words| error.to_string().contains(words));
        assert!(matches!(error, Error::Startup { .. }) && says_why, "{error:?}");
    }
}
