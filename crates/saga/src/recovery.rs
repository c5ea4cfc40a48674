//! Picking up abandoned sagas, and listing and resuming parked ones.

use std::{sync::Arc, time::Duration};

use staunch_core::{Deadline, deadline::within_current};
use staunch_store::{background, wait::Pauses};
use tokio::{sync::OwnedSemaphorePermit, task::JoinHandle};

use crate::{
    Error, Outputs, ParkReason, Saga, Value,
    drive::{HeldLease, Origin},
    progress::Progress,
    saga::{Shared, outcome, read_outputs},
    store::Claim,
};

/// Few enough rows that one purge holds its locks for milliseconds.
const PURGE_BATCH: u32 = 5000;

type Task = JoinHandle<Result<Progress, Error>>;

/// A saga that waits for an operator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parked {
    /// Its ID.
    pub id: String,
    /// Why it is parked.
    pub reason: ParkReason,
}

impl<I: Value, O: Outputs> Saga<I, O> {
    /// Picks up abandoned sagas and purges old ones, about three times a lease, for ever. Spawn it
    /// in every process. Failures of the store are reported as events.
    ///
    /// # Cancel safety
    /// Sagas that it has picked up go on if it is dropped.
    pub fn work(&self) -> impl Future<Output = ()> + Send + use<I, O> {
        let shared = self.shared.clone();
        let every = shared.definition.lease / 3;
        Deadline::never().detach(async move {
            let mut pauses = Pauses::new(every, every, Duration::MAX);
            loop {
                while let Ok(Some(_)) = shared.pick_up().await {}
                let _ = shared.purge().await;
                let _ = pauses.pause().await;
            }
        })
    }

    /// Does one round of [`work`](Self::work), waits for the sagas that it picked up to end or be
    /// parked, and says how many there were.
    pub async fn recover(&self) -> Result<u64, Error> {
        let (mut tasks, mut count) = (Vec::<Task>::new(), 0);
        while let Some(task) = self.shared.pick_up().await? {
            tasks.retain(|task| !task.is_finished());
            tasks.push(task);
            count += 1;
        }
        for task in tasks {
            drop(within_current(task).await.map_err(|_| Error::Unfinished)?);
        }
        self.shared.purge().await?;
        Ok(count)
    }

    /// Up to `limit` parked sagas in the order of their IDs, starting after the ID `after`.
    pub async fn parked(&self, after: Option<&str>, limit: u32) -> Result<Vec<Parked>, Error> {
        let Shared { definition, store, .. } = &*self.shared;
        let page = store.parked(definition.name(), after.unwrap_or_default(), limit);
        let page = self.shared.ask("parked", page).await?.into_iter();
        Ok(page.map(|(id, why)| Parked { id, reason: ParkReason::named(why.as_deref()) }).collect())
    }

    /// Runs a parked saga on from where it stopped, and gives its outcome as [`run`](Self::run)
    /// does. So one that was being undone ends in [`Error::Undone`].
    pub async fn resume(&self, id: &str) -> Result<O, Error> {
        let task = self.shared.take_over(Claim::Parked(id), None).await?.ok_or(Error::NotParked)?;
        read_outputs(&outcome(task).await?)
    }
}

impl<I: Value> Shared<I> {
    /// Claims a saga and runs it in a task, which holds `place` meanwhile.
    pub async fn take_over(
        self: &Arc<Self>,
        which: Claim<'_>,
        place: Option<OwnedSemaphorePermit>,
    ) -> Result<Option<Task>, Error> {
        let held = HeldLease::new(self.definition.lease);
        let claim = self.store.claim(self.definition.name(), which, held.lease);
        let (record, shared) = (self.ask("claim", claim).await?, self.clone());
        Ok(record.map(|record| {
            background::spawn(async move {
                let _place = place;
                shared.drive(record, held, Origin::TakenOver).await
            })
        }))
    }

    async fn pick_up(self: &Arc<Self>) -> Result<Option<Task>, Error> {
        let place = within_current(self.recoveries.clone().acquire_owned()).await;
        self.take_over(Claim::AnyAbandoned, place.map_err(|_| Error::Unfinished)?.ok()).await
    }

    async fn purge(&self) -> Result<(), Error> {
        let batch = || self.ask("purge", self.store.purge(self.definition.name(), PURGE_BATCH));
        while batch().await? == u64::from(PURGE_BATCH) {}
        Ok(())
    }
}
