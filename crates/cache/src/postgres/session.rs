//! Queries on a replication connection.

use std::time::Duration;

use staunch_core::BoxError;
use tokio::time::{sleep, timeout};

use super::{url::Server, wire::Connection};
use crate::StoreError;

/// Creating a slot waits for the transactions that are running.
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn ask<T>(
    request: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, StoreError> {
    timeout(QUERY_TIMEOUT, request).await.map_err(|_| StoreError::TimedOut)?.map_err(failed)
}

pub(super) fn failed(error: BoxError) -> StoreError {
    StoreError::backend(format!("PostgreSQL: {error}"))
}

/// A replication connection, which can run SQL while it is not streaming.
pub(super) struct Session(pub Connection);

impl Session {
    pub async fn open(server: &Server) -> Result<Self, StoreError> {
        ask(Connection::open(server)).await.map(Self)
    }

    /// The first column of the first row.
    pub async fn value(&mut self, sql: &str) -> Result<Option<String>, StoreError> {
        ask(self.0.value(sql)).await
    }

    /// A column of the slot's row in `pg_replication_slots`.
    pub async fn of_slot(
        &mut self,
        slot: &str,
        column: &str,
    ) -> Result<Option<String>, StoreError> {
        self.value(&format!("SELECT {column} FROM pg_replication_slots WHERE slot_name = '{slot}'"))
            .await
    }

    /// Moves the slot on to the place that `to` gives in SQL, unless it is past that.
    pub async fn advance(&mut self, slot: &str, to: &str) -> Result<(), StoreError> {
        let advance =
            format!("pg_replication_slot_advance(slot_name, greatest(confirmed_flush_lsn, {to}))");
        self.of_slot(slot, &advance).await.map(drop)
    }

    /// The schema and the name of the table that this one is a partition of, if it is one.
    pub async fn root_of(&mut self, table: u32) -> Result<Option<(String, String)>, StoreError> {
        let of_root = |column| {
            format!(
                "SELECT {column} FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace \
                 WHERE pg_class.oid = pg_partition_root({table}::oid)"
            )
        };
        Ok(self.value(&of_root("nspname")).await?.zip(self.value(&of_root("relname")).await?))
    }

    /// A commit reaches the log before readers can see it, and much earlier if it waits for a
    /// synchronous standby. Invalidating in between would let a loader store the old row.
    pub async fn until_visible(&mut self, transactions: &mut Vec<u32>) -> Result<(), StoreError> {
        let mut pause = Duration::from_millis(1);
        while !transactions.is_empty() {
            let snapshot = self.value("SELECT pg_current_snapshot()").await?.unwrap_or_default();
            // `XMIN:XMAX:RUNNING,…`. The log gives only the low 32 bits of an ID.
            let ids: Vec<_> = snapshot
                .split([':', ','])
                .filter_map(|id| Some(id.parse::<u64>().ok()? as u32))
                .collect();
            let [_, first_unfinished, ref running @ ..] = ids[..] else {
                return Err(StoreError::backend("PostgreSQL sent an unreadable snapshot"));
            };
            transactions
                .retain(|id| id.wrapping_sub(first_unfinished) as i32 >= 0 || running.contains(id));
            if !transactions.is_empty() {
                sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(100));
            }
        }
        Ok(())
    }
}
