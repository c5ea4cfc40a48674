//! What an operator can do with a parked saga, in a program that has its definition.

use std::{convert::Infallible, time::SystemTime};

use staunch_core::deadline::within_current;
use staunch_store::{background, watch::keep_reading};

use crate::{
    Error, Outputs, Parked, Saga, Status, Value,
    drive::Log,
    progress::{Next, Progress},
    saga::Edit,
    store::Claim,
    values::encode,
};

impl<I: Value, O: Outputs> Saga<I, O> {
    /// Up to `limit` parked sagas in the order of their IDs, starting after the ID `after`.
    pub async fn parked(&self, after: Option<&str>, limit: u32) -> Result<Vec<Parked>, Error> {
        let (shared, after) = (&self.shared, after.unwrap_or_default());
        let page = shared.store.parked(shared.definition.name(), after, limit);
        Ok(shared.ask("parked", page).await?.iter().map(Parked::of).collect())
    }

    /// Keeps the gauges `staunch_sagas_parked` and `staunch_sagas_parked_oldest_seconds` true, by
    /// reading the store every 15 s. Spawn it.
    pub async fn keep_gauges(self) -> Infallible {
        let events = &self.shared.definition.events;
        keep_reading(|| async {
            let (mut count, mut oldest, mut after) = (0, SystemTime::now(), None::<String>);
            // A failure has been reported, and leaves the gauges as they were.
            while let Ok(mut page) = self.parked(after.as_deref(), 100).await {
                count += page.len();
                oldest = page.iter().filter_map(|it| it.since).fold(oldest, SystemTime::min);
                after = page.pop().map(|last| last.id);
                if after.is_none() {
                    let age = oldest.elapsed().ok().filter(|_| count > 0).unwrap_or_default();
                    events.set_gauge(("sagas_parked", None), count as f64);
                    return events
                        .set_gauge(("sagas_parked_oldest_seconds", None), age.as_secs_f64());
                }
            }
        })
        .await
    }

    /// Tries a parked saga's step afresh, and gives the saga's outcome as [`run`](Self::run) does.
    /// So one that was being undone ends in [`Error::Undone`].
    ///
    /// After [`StepInDoubt`](crate::ParkReason::StepInDoubt), first find out that the step did not take effect.
    pub async fn resume(&self, id: &str) -> Result<O, Error> {
        self.go_on(id, |progress| {
            progress.retry.failures = 0;
            if let Next::Do(step) = progress.next() {
                progress.retry.in_doubt &= self.shared.definition.steps[step].kind.idempotent;
            }
            Ok(())
        })
        .await
    }

    /// As [`resume`](Self::resume), but takes the parked undo as done. It does the same for a parked
    /// action whose output is `()`.
    pub async fn skip(&self, id: &str) -> Result<O, Error> {
        self.skip_with(id, &()).await
    }

    /// As [`resume`](Self::resume), but takes the parked action as done, with this output.
    pub async fn skip_with(&self, id: &str, output: &impl Value) -> Result<O, Error> {
        self.go_on(id, |progress| {
            let Next::Do(step) = progress.next() else {
                progress.skip_undo();
                return Ok(());
            };
            let (step, output) = (&self.shared.definition.steps[step], encode(output));
            let output = output.ok().filter(|it| step.work.can_read(&hex::encode(it)));
            let unfit = || format!("give `skip_with` an output of the step {:?}", step.name);
            progress.step_succeeded(&output.ok_or_else(|| Error::Invalid(unfit()))?);
            progress.retry.idle = true;
            Ok(())
        })
        .await
    }

    /// Ends a parked saga where it stands. Nothing more is done or undone, and its ID answers
    /// [`Error::Abandoned`] for the window.
    pub async fn abandon(&self, id: &str) -> Result<(), Error> {
        let (shared, id) = (self.shared.clone(), id.to_owned());
        // If this stopped after its claim, a worker would go on with the saga.
        let task = background::spawn(async move {
            let (records, held) = shared.claim(Claim::Parked(&id)).await?;
            let record = records.first().ok_or(Error::NotParked)?;
            let mut log = Log { shared: &shared, id: &id, held: &held, entries: 0 };
            let window = Some(shared.definition.window);
            log.write(&record.progress, Status::Abandoned, None, window).await?;
            log.report(Status::Abandoned.name());
            Ok(())
        });
        let ended = within_current(task).await;
        ended.ok().and_then(Result::ok).unwrap_or(Err(Error::Unfinished))
    }

    async fn go_on(
        &self,
        id: &str,
        change: impl FnOnce(&mut Progress) -> Result<(), Error>,
    ) -> Result<O, Error> {
        let record = self.shared.read(id).await?.filter(|it| it.status == Status::Parked);
        let mut record = record.ok_or(Error::NotParked)?;
        let read = self.shared.read_own(&mut record);
        let (mut progress, _) = read.map_err(|reason| Error::Parked { reason, source: None })?;
        change(&mut progress)?;
        let edit = Edit { from: record.progress, to: progress.write() };
        let running = self.shared.take_over(Claim::Parked(id), Some(edit)).await?;
        let ending = running.ok_or(Error::NotParked)?.ending().await;
        self.outcome(id, &progress.fingerprint, ending).await
    }
}
