//! Reading a slot, on one pair of connections.
//!
//! A client that tells the server how much it has flushed can be chosen as the synchronous standby.
//! Commits would then wait for it, and count as safe though no standby has them. So this one never
//! does. Every few seconds it stops the stream instead, and moves the slot with SQL.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    PostgresChanges, RECONNECT_PAUSE, Row,
    pgoutput::Decoder,
    session::{Session, ask, failed},
    wire::Event,
};
use crate::{Affected, Cache, Cacheable, StoreError};

const SHORTEST_SPELL: Duration = Duration::from_secs(5);
const LONGEST_SPELL: Duration = Duration::from_secs(300);
const MESSAGES_AT_ONCE: usize = 500;
/// The SQLSTATE of a change that was logged while the publication did not exist.
const UNDEFINED_OBJECT: &str = "42704";

pub(super) struct Feed<'a, V> {
    cache: &'a Cache<V>,
    changes: &'a mut PostgresChanges,
    queries: Session,
    log: Session,
    /// The user's slot, or a temporary one.
    slot: String,
}

impl<'a, V: Cacheable> Feed<'a, V> {
    pub async fn open(
        cache: &'a Cache<V>,
        changes: &'a mut PostgresChanges,
    ) -> Result<Self, StoreError> {
        let (mut queries, mut slot) = (changes.prepare().await?, changes.slot.clone());
        while is_taken(&mut queries, &slot).await? {
            if cache.0.shared.is_none() {
                // Whoever has it cannot reach this process's memory.
                slot = format!("staunch_{:016x}", rand::random::<u64>());
                break;
            }
            sleep(RECONNECT_PAUSE).await;
        }
        let mut log = Session::open(&changes.server).await?;
        if slot != changes.slot {
            log.value(&format!(
                "SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput', true)"
            ))
            .await?;
        }
        Ok(Self { cache, changes, queries, log, slot })
    }

    /// Ends with `Ok` when it should be opened again.
    pub async fn follow(
        mut self,
        keys: &mut impl FnMut(&Row<'_>) -> Affected,
    ) -> Result<(), StoreError> {
        let (mut spell, mut was_free) = (SHORTEST_SPELL, false);
        loop {
            if let Err(error) = self.stream(Instant::now() + spell, keys).await {
                return match error.to_string().contains(UNDEFINED_OBJECT) {
                    true => self.skip_to_now().await.and(Err(error)),
                    false => Err(error),
                };
            }
            let began = Instant::now();
            self.log
                .advance(&self.slot, &format!("'0/0'::pg_lsn + {}", self.changes.reached))
                .await?;
            // The server reads its log again from the oldest open transaction, which can take long.
            spell = (began.elapsed() * 20).clamp(SHORTEST_SPELL, LONGEST_SPELL);
            self.changes.check_publication(&mut self.queries).await?;

            // The user's slot must not be left with no reader. It is free for a moment in each spell.
            let is_free = self.slot != self.changes.slot
                && !is_taken(&mut self.queries, &self.changes.slot).await?;
            if std::mem::replace(&mut was_free, is_free) && is_free {
                return Ok(());
            }
        }
    }

    /// Passes over changes that can never be read.
    async fn skip_to_now(&mut self) -> Result<(), StoreError> {
        self.changes.check_publication(&mut self.queries).await?;
        self.changes.missed_changes = true;
        self.queries.advance(&self.slot, "pg_current_wal_lsn()").await?;
        self.clear_if_changes_were_missed().await;
        Ok(())
    }

    async fn clear_if_changes_were_missed(&mut self) {
        if self.changes.missed_changes {
            self.cache.apply(Affected::All, self.cache.0.settings.second_invalidation).await;
            self.changes.missed_changes = false;
        }
    }

    async fn stream(
        &mut self,
        until: Instant,
        keys: &mut impl FnMut(&Row<'_>) -> Affected,
    ) -> Result<(), StoreError> {
        ask(self.log.0.start(&self.slot, &self.changes.publication)).await?;
        let start = self.queries.of_slot(&self.slot, "confirmed_flush_lsn - '0/0'").await?;
        let start = start.and_then(|it| it.parse().ok()).ok_or(StoreError::Unreadable)?;
        // With Redis, whoever moved the slot has applied those changes for all.
        self.changes.missed_changes |=
            self.cache.0.shared.is_none() && start > self.changes.reached;
        self.clear_if_changes_were_missed().await;
        self.changes.reached = start;

        let (mut decoder, mut in_transaction, mut reached) = (Decoder::default(), false, start);
        // A transaction that is cut off would be sent again from its start, and might never end.
        while in_transaction || Instant::now() < until {
            let first = match in_transaction {
                true => ask(self.log.0.next_event()).await?,
                false => match timeout_at(until, self.log.0.next_event()).await {
                    Ok(event) => event.map_err(failed)?,
                    Err(_) => break,
                },
            };
            let ready = std::iter::from_fn(|| self.log.0.next_event().now_or_never());
            let more: Result<Vec<_>, _> = ready.take(MESSAGES_AT_ONCE).collect();
            let (mut stale, mut unknown, mut transactions) =
                (Affected::nothing(), false, Vec::new());
            for event in [first].into_iter().chain(more.map_err(failed)?) {
                match event {
                    Event::Begin { transaction } => {
                        in_transaction = true;
                        transactions.push(transaction);
                    }
                    Event::Change(data) => {
                        let affected = decoder.affected(&data, keys);
                        unknown |= affected.is_none();
                        stale.add(affected.unwrap_or(Affected::All));
                        if let Some(table) = decoder.just_described()
                            && let Some(root) = self.queries.root_of(table).await?
                        {
                            decoder.rename(table, root);
                        }
                    }
                    Event::Commit { end } => (in_transaction, reached) = (false, end),
                    // This is how the slot gets past writes to other tables.
                    Event::KeepAlive { end } if !in_transaction => reached = reached.max(end),
                    Event::KeepAlive { .. } => {}
                }
            }
            if unknown {
                let cause =
                    "a change lacked a column that its key needs: set REPLICA IDENTITY FULL";
                self.cache.0.telemetry.events.store_failed("replica identity", cause);
            }
            self.queries.until_visible(&mut transactions).await?;
            self.cache.apply(stale, self.cache.0.settings.second_invalidation).await;
            self.changes.reached = reached;
            ask(self.log.0.report_received(reached)).await?;
        }
        ask(self.log.0.stop()).await
    }
}

async fn is_taken(queries: &mut Session, slot: &str) -> Result<bool, StoreError> {
    Ok(queries.of_slot(slot, "active").await?.as_deref() == Some("t"))
}
