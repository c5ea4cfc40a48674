//! Telling the database how deliveries ended. Those that end together share a transaction.

use std::{mem::take, sync::Arc, time::Duration};

use parking_lot::Mutex;
use staunch_core::events::{Emitter, What};
use staunch_store::{
    Backlog, StoreError, background,
    due::{JobLease, Place},
    lease::Owner,
};
use tokio::{sync::Notify, time::timeout};

use crate::{
    Backend, Courier, Pile,
    storage::{Change, Fate, Row, Storage},
};

/// How long the database has to answer.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Recorder<DB: Backend> {
    storage: Arc<dyn Storage<DB>>,
    wake: Arc<Notify>,
    events: Emitter,
    /// A record that is lost repeats an idempotent delivery, but leaves any other in doubt.
    durable: bool,
    backlog: Backlog,
    /// `None` while no task is writing. Each change holds a place, which bounds them.
    waiting: Mutex<Option<Waiting>>,
}

#[derive(Default)]
struct Waiting {
    changes: Vec<Change>,
    places: Vec<Place>,
    frees_a_key: bool,
}

impl<DB: Backend> Recorder<DB> {
    pub fn of<M>(courier: &Courier<M, DB>) -> Self {
        Self {
            storage: courier.outbox.storage.clone(),
            wake: courier.outbox.wake.clone(),
            events: courier.events.clone(),
            durable: !courier.rules.idempotent,
            backlog: Backlog::default(),
            waiting: Mutex::default(),
        }
    }

    /// Waits for the database, and reports it if it fails.
    pub async fn ask<T>(
        &self,
        operation: &'static str,
        request: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let reply = timeout(TIME_LIMIT, request).await.unwrap_or(Err(StoreError::TimedOut));
        reply.inspect_err(|error| self.events.store_failed(operation, error))
    }

    pub fn record(self: &Arc<Self>, row: Row, owner: Owner, fate: Fate, place: Place) {
        let mut slot = self.waiting.lock();
        let is_first = slot.is_none();
        let waiting = slot.get_or_insert_default();
        waiting.frees_a_key |= row.order_key.is_some() && fate == Fate::Delivered;
        waiting.changes.push(Change { id: row.id, key: row.key, owner, fate });
        waiting.places.push(place);
        drop(slot);
        if is_first {
            background::spawn(self.clone().write_all());
        }
    }

    async fn write_all(self: Arc<Self>) {
        while let Some(Waiting { changes, places, frees_a_key }) = self.take_waiting() {
            let write = || self.ask("record", self.storage.record(&changes, self.durable));
            if self.backlog.deliver(JobLease::PATIENCE, write).await.is_none() {
                continue;
            }
            for (change, place) in changes.iter().zip(places) {
                let what = What::Message { outcome: outcome(&change.fate) };
                match &change.fate {
                    Fate::Parked { cause, .. } => {
                        self.events.emit_about(what, change.id, Some(cause.clone()))
                    }
                    _ => self.events.emit(what),
                }
                if change.fate == Fate::Delivered {
                    place.finish();
                }
            }
            if frees_a_key {
                self.wake.notify_one();
            }
        }
    }

    fn take_waiting(&self) -> Option<Waiting> {
        let mut slot = self.waiting.lock();
        slot.take_if(|waiting| waiting.changes.is_empty());
        slot.as_mut().map(take)
    }
}

fn outcome(fate: &Fate) -> &'static str {
    match fate {
        Fate::Delivered => "delivered",
        Fate::Later { .. } => "waiting",
        Fate::Parked { history, .. } => match Pile::of(*history) {
            Pile::NoEffect => "parked_no_effect",
            Pile::InDoubt => "parked_in_doubt",
        },
    }
}
