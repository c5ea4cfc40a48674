//! What the stores share for whoever is on call.

use std::{convert::Infallible, time::Duration};

use sha2::{Digest, Sha256};
use staunch_core::Deadline;
use tokio::time::{Instant, sleep};

const READ_EVERY: Duration = Duration::from_secs(15);
/// Counting a huge backlog takes at most one part in this many of a process's time.
const SHARE: u32 = 50;

/// Names a record or a saga in logs, where its key must not appear.
pub fn log_id(name: &str, key: &str) -> String {
    let digest = Sha256::new().chain_update(name).chain_update([0]).chain_update(key).finalize();
    digest[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Calls `read` now and then, for ever.
pub async fn keep_reading<F: Future<Output = ()>>(read: impl Fn() -> F) -> Infallible {
    loop {
        let began = Instant::now();
        Deadline::never().detach(read()).await;
        sleep(READ_EVERY.max(began.elapsed() * SHARE)).await;
    }
}
