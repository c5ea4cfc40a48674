//! Which runs of Redis servers are current.
//!
//! An entry counts only on the run that stored it: see run.lua. A script can check that, and a plain
//! GET cannot. So what a script has just said of the run is trusted for a moment.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A Cluster's client and a proxy reconnect unseen, so this is how long an old entry can be read
/// there after a restart.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

pub(super) type Run = [u8; 8];

#[derive(Default)]
pub(super) struct Runs(Mutex<Vec<Seen>>);

#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub run: Run,
    pub at: Instant,
    /// The handle's count of its connections.
    pub connections: u64,
}

impl Runs {
    pub fn note(&self, seen: Seen) {
        let mut all = self.0.lock();
        all.retain(|old| old.run != seen.run && seen.at - old.at < TRUSTED_FOR);
        all.push(seen);
    }

    pub fn current(&self, connections: u64) -> Vec<Run> {
        let is_current =
            |it: &&Seen| it.connections == connections && it.at.elapsed() < TRUSTED_FOR;
        self.0.lock().iter().filter(is_current).map(|seen| seen.run).collect()
    }
}
