//! Invalidation from PostgreSQL's logical replication.

mod pgoutput;
mod url;
mod wire;

use std::{convert::Infallible, fmt, time::Duration};

use futures_util::FutureExt;
use pgoutput::Decoder;
pub use pgoutput::Row;
use staunch_core::{BoxError, SettingError};
use tokio::time::{sleep, timeout};

use self::{
    url::Server,
    wire::{Connection, Event},
};
use crate::{Affected, Cache, Cacheable, StoreError};

/// Creating a slot waits for the transactions that are running.
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);
/// An idle server and a dead connection are equally silent, and reconnecting is cheap.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
const MESSAGES_AT_ONCE: usize = 500;

/// The changes to the tables of a publication, read from a replication slot.
pub struct PostgresChanges {
    server: Server,
    slot: String,
    publication: String,
    /// The slot is new, so earlier changes were never heard.
    missed_changes: bool,
}

impl PostgresChanges {
    /// Checks the publication, and creates the slot if there is none. Each cache needs a slot of its
    /// own. Names are 1 to 63 lower-case letters, digits and underscores.
    ///
    /// The server needs `wal_level = logical`, and the user the `REPLICATION` attribute. **A slot
    /// that nobody reads keeps the server's log for ever**: drop it when you retire the cache.
    pub async fn connect(url: &str, slot: &str, publication: &str) -> Result<Self, StoreError> {
        // The replication protocol has no parameters, so the names go into SQL as they are.
        for (setting, name) in [("slot", slot), ("publication", publication)] {
            let plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            let fix = "it must be 1 to 63 lower-case letters, digits and underscores";
            SettingError::unless(plain && (1..=63).contains(&name.len()), setting, name, fix)
                .map_err(StoreError::backend)?;
        }
        let server = Server::parse(url).map_err(StoreError::not_sent)?;
        let (slot, publication) = (slot.to_owned(), publication.to_owned());
        let mut changes = Self { server, slot, publication, missed_changes: false };
        changes.prepare().await?;
        Ok(changes)
    }

    /// Makes sure of the slot, and gives a session for queries.
    async fn prepare(&mut self) -> Result<Session, StoreError> {
        let mut session = Session(ask(Connection::open(&self.server)).await?);
        let (slot, publication) = (&self.slot, &self.publication);
        let published = format!("SELECT 1 FROM pg_publication WHERE pubname = '{publication}'");
        if session.value(&published).await?.is_none() {
            return Err(StoreError::backend(format!(
                "there is no publication {publication}: run CREATE PUBLICATION {publication} FOR TABLE …"
            )));
        }
        let status = format!(include_str!("slot_status.sql"), slot = slot);
        match session.value(&status).await?.as_deref() {
            Some("usable") => return Ok(session),
            Some("lost") => {
                _ = session.value(&format!("SELECT pg_drop_replication_slot('{slot}')")).await?
            }
            Some(_) => {
                let whose = "belongs to another database or plugin";
                return Err(StoreError::backend(format!("the slot {slot} {whose}")));
            }
            None => {}
        }
        self.missed_changes = true;
        let create = format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')");
        match session.value(&create).await {
            // Another process may have created it at the same moment.
            Err(error) if session.value(&status).await?.is_none() => Err(error),
            _ => Ok(session),
        }
    }
}

impl fmt::Debug for PostgresChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresChanges").field("slot", &self.slot).finish_non_exhaustive()
    }
}

async fn ask<T>(request: impl Future<Output = Result<T, BoxError>>) -> Result<T, StoreError> {
    timeout(QUERY_TIMEOUT, request).await.map_err(|_| StoreError::TimedOut)?.map_err(failed)
}

fn failed(error: BoxError) -> StoreError {
    StoreError::backend(format!("PostgreSQL: {error}"))
}

/// A replication connection that never starts streaming, and so can run SQL.
struct Session(Connection);

impl Session {
    /// The first column of the first row.
    async fn value(&mut self, sql: &str) -> Result<Option<String>, StoreError> {
        ask(self.0.value(sql)).await
    }

    /// A commit reaches the log before readers can see it, and much earlier if it waits for a
    /// synchronous standby. Invalidating in between would let a loader store the old row.
    async fn until_visible(&mut self, transactions: &mut Vec<u32>) -> Result<(), StoreError> {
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

impl<V: Cacheable> Cache<V> {
    /// Invalidates what each changed row affects, for as long as this future is polled. `keys` sees
    /// both the old and the new version of a row. A truncation clears the cache, as does starting
    /// on a new slot.
    ///
    /// A change is applied once readers can see it, and the slot moves past it only after that. A
    /// failure is reported as an event and followed by a reconnect. With Redis, every process may
    /// run this on the same slot: one reads it, and the others stand by.
    pub async fn follow_postgres(
        &self,
        mut changes: PostgresChanges,
        mut keys: impl FnMut(&Row<'_>) -> Affected,
    ) -> Infallible {
        loop {
            if let Err(error) = self.stream(&mut changes, &mut keys).await {
                self.0.telemetry.events.store_failed("replication", error);
                sleep(RECONNECT_PAUSE).await;
            }
        }
    }

    async fn stream(
        &self,
        changes: &mut PostgresChanges,
        keys: &mut impl FnMut(&Row<'_>) -> Affected,
    ) -> Result<(), StoreError> {
        let again = self.0.settings.second_invalidation;
        let mut session = changes.prepare().await?;
        if changes.missed_changes {
            self.apply(Affected::All, again).await;
            changes.missed_changes = false;
        }
        let slot = &changes.slot;
        let taken =
            format!("SELECT 1 FROM pg_replication_slots WHERE slot_name = '{slot}' AND active");
        while session.value(&taken).await?.is_some() {
            sleep(RECONNECT_PAUSE).await;
        }

        let mut log = ask(Connection::open(&changes.server)).await?;
        ask(log.start(slot, &changes.publication)).await?;
        let (mut decoder, mut in_transaction, mut reached) = (Decoder::default(), false, 0);
        let mut transactions = Vec::new();
        while let Ok(first) = timeout(LONGEST_SILENCE, log.next_event()).await {
            let (mut stale, mut unknown) = (Affected::nothing(), false);
            let ready = std::iter::from_fn(|| log.next_event().now_or_never());
            for event in std::iter::once(first).chain(ready).take(MESSAGES_AT_ONCE) {
                match event.map_err(failed)? {
                    Event::Begin { transaction } => {
                        in_transaction = true;
                        transactions.push(transaction);
                    }
                    Event::Change(data) => {
                        let affected = decoder.affected(&data, keys);
                        unknown |= affected.is_none();
                        stale.add(affected.unwrap_or(Affected::All));
                    }
                    Event::Commit { end } => (in_transaction, reached) = (false, end),
                    // This is how the slot gets past writes to other tables.
                    Event::KeepAlive { end } if !in_transaction => reached = end,
                    Event::KeepAlive { .. } => {}
                }
            }
            if unknown {
                let cause =
                    "a change lacked a column that its key needs: set REPLICA IDENTITY FULL";
                self.0.telemetry.events.store_failed("replica identity", cause);
            }
            session.until_visible(&mut transactions).await?;
            self.apply(stale, again).await;
            ask(log.confirm(reached)).await?;
        }
        Ok(())
    }
}
