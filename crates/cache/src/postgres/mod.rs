//! Invalidation from PostgreSQL's logical replication.

mod feed;
mod pgoutput;
mod session;
mod url;
mod wire;

use std::{convert::Infallible, fmt, time::Duration};

pub use pgoutput::Row;
#[doc(hidden)]
pub use pgoutput::decode_for_fuzzing;
use staunch_core::SettingError;
use tokio::time::sleep;

use self::{feed::Feed, session::Session, url::Server};
use crate::{Affected, Cache, Cacheable, StoreError};

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// The changes to the tables of a publication, read from a replication slot.
pub struct PostgresChanges {
    server: Server,
    slot: String,
    publication: String,
    /// Whether some changes were never heard, so that the cache must be cleared.
    missed_changes: bool,
    /// The place in the log up to which this process has applied every change.
    reached: u64,
    /// The OIDs of the publication and its tables, when they were last looked at.
    published: Vec<String>,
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
        let mut changes = Self {
            server,
            slot,
            publication,
            missed_changes: false,
            reached: 0,
            published: Vec::new(),
        };
        changes.prepare().await?;
        Ok(changes)
    }

    /// Makes sure of the slot, and gives a session for queries.
    async fn prepare(&mut self) -> Result<Session, StoreError> {
        let mut session = Session::open(&self.server).await?;
        self.check_publication(&mut session).await?;
        let slot = &self.slot;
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

    /// The log says nothing when a table or a partition is dropped, or leaves the publication.
    async fn check_publication(&mut self, session: &mut Session) -> Result<(), StoreError> {
        let publication = &self.publication;
        let sql = format!(include_str!("publication.sql"), publication = publication);
        let now: Vec<_> = match session.value(&sql).await?.as_deref() {
            None => Err(format!(
                "there is no publication {publication}: run CREATE PUBLICATION {publication} FOR TABLE …"
            )),
            Some("via root") => Err(format!(
                "the publication {publication} hides some changes to partitions: run ALTER PUBLICATION \
                 {publication} SET (publish_via_partition_root = false)"
            )),
            Some("in part") => Err(format!(
                "the publication {publication} leaves out some changes: run ALTER PUBLICATION \
                 {publication} SET (publish = 'insert, update, delete, truncate')"
            )),
            Some(oids) => Ok(oids.split(' ').map(str::to_owned).collect()),
        }
        .map_err(StoreError::backend)?;
        let kept: std::collections::HashSet<_> = now.iter().collect();
        self.missed_changes |= !self.published.iter().all(|oid| kept.contains(oid));
        self.published = now;
        Ok(())
    }
}

impl fmt::Debug for PostgresChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresChanges").field("slot", &self.slot).finish_non_exhaustive()
    }
}

impl<V: Cacheable> Cache<V> {
    /// Invalidates what each changed row affects, for as long as this future is polled. `keys` sees
    /// both the old and the new version of a row. A truncation clears the cache, as does starting
    /// on a new slot.
    ///
    /// A change is applied once readers can see it, and the slot moves past it only after that. A
    /// failure is reported as an event and followed by a reconnect. Every process may run this on
    /// the same slot. With Redis, one reads it and the others stand by. Without, each of the others
    /// reads a temporary slot of its own.
    pub async fn follow_postgres(
        &self,
        mut changes: PostgresChanges,
        mut keys: impl FnMut(&Row<'_>) -> Affected,
    ) -> Infallible {
        loop {
            let followed = async { Feed::open(self, &mut changes).await?.follow(&mut keys).await };
            if let Err(error) = followed.await {
                self.0.telemetry.events.store_failed("replication", error);
                sleep(RECONNECT_PAUSE).await;
            }
        }
    }
}
