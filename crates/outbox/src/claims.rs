//! Claiming messages in batches, and holding each batch while it is delivered.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use staunch_core::events::What;
use staunch_store::{
    Backlog, StoreError, background,
    due::{Found, JobLease, Pace, Place, Places, Worker},
    lease::Owner,
};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, timeout_at},
};
use tracing::Instrument;

use crate::{
    Backend, Courier, Message,
    cursor::Cursor,
    recorder::Recorder,
    storage::{Claim, Claimed, Fate, Row},
};

/// How long a message that was claimed ahead waits for its turn, before it is given back.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// A running courier.
pub(crate) struct Claims<M, DB: Backend> {
    courier: Courier<M, DB>,
    worker: Worker,
    cursor: Mutex<Cursor>,
    /// One for each delivery under way.
    turns: Arc<Semaphore>,
    renewals: Backlog,
    recorder: Arc<Recorder<DB>>,
}

impl<M: Message, DB: Backend> Claims<M, DB> {
    pub async fn run(courier: Courier<M, DB>) {
        let pace = Pace {
            at_once: courier.at_once as usize,
            claims_ahead: courier.rules.idempotent,
            lease: courier.rules.lease,
            first_pause: Duration::from_millis(1),
            longest_pause: Duration::from_millis(200),
        };
        let this = Arc::new(Self {
            worker: Worker::new(pace, courier.outbox.wake.clone()),
            cursor: Mutex::new(Cursor::new(Instant::now())),
            turns: Arc::new(Semaphore::new(pace.at_once)),
            renewals: Backlog::default(),
            recorder: Arc::new(Recorder::of(&courier)),
            courier,
        });
        this.worker.run(|places| this.clone().claim(places)).await;
    }

    async fn claim(self: Arc<Self>, mut places: Places) -> Option<Found> {
        let (rules, began) = (self.courier.rules, Instant::now());
        let (owner, since) = (Owner::random(), self.cursor.lock().since(began));
        let claim = Claim { owner, lease: rules.lease, most: places.count(), since };
        let job_lease = JobLease::new(rules.lease);
        // If a crash of the server forgets a claim, the message is only delivered again.
        let claimed = self.courier.outbox.storage.claim(&claim, !rules.idempotent);
        let claimed = self.recorder.ask("claim", claimed).await;
        if claim.most > 0 {
            self.cursor.lock().note_look(since, began, Instant::now());
        }
        let Claimed { rows, stopped_at, unconfirmed } = claimed.ok()?;
        let size = |row: &Row| row.payload.as_ref().map_or(0, Vec::len);
        let batch = Vec::from_iter(rows.into_iter().map(|row| (places.take(size(&row)), row)));
        // A claim that has used up half its lease could be cut off before its first renewal.
        let is_late = !batch.is_empty() && began.elapsed() > rules.lease / 2;
        if let Some(error) = unconfirmed.or(is_late.then_some(StoreError::TimedOut)) {
            self.courier.events.store_failed("claim", error);
            batch.into_iter().for_each(|(place, row)| self.give_back(row, owner, place));
            return None;
        } else if claim.most > 0 {
            self.cursor.lock().advance(began, stopped_at);
        }
        let found = Found { jobs: batch.len(), has_more: stopped_at.is_some() };
        if !batch.is_empty() {
            background::spawn(self.hold(batch, owner, Arc::new(job_lease)));
        }
        Some(found)
    }

    /// Delivers a batch while its lease lasts. What is cut off is left for the next claim to find.
    async fn hold(
        self: Arc<Self>,
        batch: Vec<(Place, Row)>,
        owner: Owner,
        job_lease: Arc<JobLease>,
    ) {
        let ids = Vec::from_iter(batch.iter().map(|(_, row)| row.id));
        let renew = || async {
            let renewal = self.courier.outbox.storage.renew(&ids, owner, self.courier.rules.lease);
            // Past the lease, some of the rows may be another worker's.
            self.recorder.ask("renew", renewal).await.map(|()| job_lease.is_safe())
        };
        tokio::select! {
            biased;
            () = self.deliver_all(batch, owner, &job_lease) => return,
            () = job_lease.until_lapsed() => {}
            () = job_lease.keep(&self.renewals, renew) => {}
        }
        self.courier.events.emit(What::LeaseLost);
    }

    async fn deliver_all(
        self: &Arc<Self>,
        batch: Vec<(Place, Row)>,
        owner: Owner,
        job_lease: &Arc<JobLease>,
    ) {
        let (mut running, too_late) = (JoinSet::new(), Instant::now() + LONGEST_WAIT);
        for (place, mut row) in batch {
            let Ok(turn) = timeout_at(too_late, self.turns.clone().acquire_owned()).await else {
                self.give_back(row, owner, place);
                continue;
            };
            let (this, job_lease) = (self.clone(), job_lease.clone());
            running.spawn(async move {
                let span = this.courier.span(&row);
                let fate =
                    this.courier.handle(&mut row, &job_lease, &this.worker).instrument(span).await;
                drop(turn);
                this.recorder.record(row, owner, fate, place);
            });
        }
        while running.join_next().await.is_some() {}
    }

    fn give_back(&self, row: Row, owner: Owner, place: Place) {
        let history = if row.was_cut_off { row.history.tried(true) } else { row.history };
        let fate = Fate::Later { delay: Duration::ZERO, history, cause: None };
        self.recorder.record(row, owner, fate, place);
    }
}
