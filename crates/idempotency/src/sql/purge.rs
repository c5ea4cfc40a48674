//! Deleting expired rows.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::StoreError;

const EVERY: Duration = Duration::from_secs(60);
/// Few enough rows that one batch holds its locks for milliseconds.
pub(crate) const BATCH: u32 = 5000;

/// Calls `batch` until it finds no more, and says how many rows it deleted.
pub(crate) async fn all<F>(batch: impl Fn() -> F) -> Result<u64, StoreError>
where
    F: Future<Output = Result<u64, StoreError>>,
{
    let mut total = 0;
    loop {
        let deleted = batch().await?;
        total += deleted;
        if deleted < BATCH.into() {
            return Ok(total);
        }
    }
}

/// Does that once a minute, until `batch` gives `None`.
pub(crate) async fn forever<F>(batch: impl Fn() -> Option<F>)
where
    F: Future<Output = Result<u64, StoreError>>,
{
    while let Some(batch) = batch() {
        // The limit is for a socket that has fallen silent.
        match timeout(EVERY, batch).await {
            Ok(Ok(deleted)) if deleted >= BATCH.into() => continue,
            Ok(Err(error)) => tracing::warn!(%error, "could not purge expired rows"),
            _ => {}
        }
        sleep(EVERY).await;
    }
}
