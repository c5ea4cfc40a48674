//! Picking up the sagas that are due: those that have waited, and those whose owners have gone.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::BoxFuture;
use staunch_core::{Deadline, deadline::within_current};
use staunch_store::{
    background,
    due::{Found, Places, Worker},
};
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::{
    Error, Outputs, ParkReason, Saga, Value, drive::Origin, held::Held, progress::Progress,
    shared::Shared, store::Claim,
};

/// Few enough rows that one purge holds its locks for milliseconds.
const PURGE_BATCH: u32 = 5000;
/// Longer than a rolling deploy. A saga that its own version has left this long is parked.
const ORPHANED_AFTER: Duration = Duration::from_secs(3600);
const UNPARK_EVERY: Duration = Duration::from_secs(600);
const UNPARK_PAGE: u32 = 100;

impl<I: Value, O: Outputs> Saga<I, O> {
    /// Picks up sagas as they fall due, and purges old ones, until `staunch::shutdown`. Spawn it in
    /// every process. Failures of the store are reported as events.
    ///
    /// # Cancel safety
    /// Sagas that it has picked up go on if it is dropped.
    pub fn work(&self) -> impl Future<Output = ()> + Send + use<I, O> {
        let shared = self.shared.clone();
        async move { shared.work().await }
    }

    /// Does one round of [`work`](Self::work), waits for the sagas that it picked up to end, wait
    /// or be parked, and says how many there were.
    pub async fn recover(&self) -> Result<u64, Error> {
        let (mut tasks, mut count) = (Vec::<JoinHandle<()>>::new(), 0);
        loop {
            let places = within_current(self.shared.worker.places()).await;
            let picked = self.shared.pick_up(places.map_err(|_| Error::Unfinished)?).await?;
            if picked.is_empty() {
                break;
            }
            count += picked.len() as u64;
            tasks.retain(|task| !task.is_finished());
            tasks.extend(picked);
        }
        for task in tasks {
            drop(within_current(task).await.map_err(|_| Error::Unfinished)?);
        }
        self.shared.purge().await?;
        Ok(count)
    }
}

impl<I: Value> Shared<I> {
    /// Makes sure that this process has a worker, and gives what wakes it.
    pub fn keep_working(self: &Arc<Self>) -> &Arc<Notify> {
        self.daemon.keep_running(|| self.work());
        self.worker.waker()
    }

    /// The future does not keep `self` alive, which may own it. Its box ends a cycle of types.
    fn work(self: &Arc<Self>) -> BoxFuture<'static, ()> {
        let (shared, worker) = (Arc::downgrade(self), self.worker.clone());
        let every = self.definition.lease / 3;
        Box::pin(Deadline::never().detach(async move {
            tokio::select! {
                () = keep_picking_up(&shared, &worker) => {}
                () = keep_tidying(&shared, every) => {}
            }
        }))
    }

    async fn pick_up(self: &Arc<Self>, mut places: Places) -> Result<Vec<JoinHandle<()>>, Error> {
        let mark = Progress::mark(self.definition.version, self.definition.step_names());
        let most = places.count() as u32;
        let (records, held) =
            self.claim(Claim::Due { most, mark: &mark, others_after: ORPHANED_AFTER }).await?;
        let tasks = records.into_iter().map(|record| {
            let place = places.take(record.input.len() + record.progress.len());
            let held = Held { job_lease: Arc::new(held.job_lease.fork()), ..held };
            let shared = self.clone();
            background::spawn(async move {
                let _ = shared.drive(record, held, Origin::TakenOver).await;
                drop(place);
            })
        });
        Ok(tasks.collect())
    }

    async fn purge(&self) -> Result<(), Error> {
        let batch = || self.ask("purge", self.store.purge(self.definition.name(), PURGE_BATCH));
        while batch().await? == u64::from(PURGE_BATCH) {}
        Ok(())
    }

    /// Takes back this version's sagas that another version, or an older release, has parked.
    async fn unpark(self: &Arc<Self>) -> Result<(), Error> {
        let mut after = String::new();
        loop {
            let page = self.store.parked(self.definition.name(), &after, UNPARK_PAGE);
            let page = self.ask("parked", page).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after.clone_from(&last.id);
            for mut record in page {
                let reason = ParkReason::named(record.reason.as_deref());
                if matches!(reason, ParkReason::OtherVersion | ParkReason::Unreadable)
                    && self.read_own(&mut record).is_ok()
                {
                    let place = self.worker.places().await.take(record.progress.len());
                    if let Some(running) = self.take_over(Claim::Parked(&record.id), None).await? {
                        tokio::spawn(async move { drop((running.ending().await, place)) });
                    }
                }
            }
        }
    }
}

async fn keep_picking_up<I: Value>(shared: &Weak<Shared<I>>, worker: &Worker) {
    let claim = |places: Places| {
        let (shared, most) = (shared.upgrade(), places.count());
        async move {
            let jobs = shared?.pick_up(places).await.ok()?.len();
            Some(Found { jobs, has_more: jobs == most })
        }
    };
    worker.run(claim).await;
}

async fn keep_tidying<I: Value>(shared: &Weak<Shared<I>>, every: Duration) {
    let mut unpark_at = Instant::now();
    while let Some(shared) = shared.upgrade() {
        if shared.purge().await.is_ok() && unpark_at <= Instant::now() {
            let _ = shared.unpark().await;
            unpark_at = Instant::now() + UNPARK_EVERY;
        }
        drop(shared);
        sleep(every).await;
    }
}
