//! Settling doubt with no duplicate and no person: asking the hook until it knows.

use std::{
    collections::HashMap, convert::Infallible, panic::AssertUnwindSafe, pin::pin, time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::join, stream::FuturesUnordered};
use staunch_core::Deadline;
use tokio::{
    sync::{Semaphore, SemaphorePermit, mpsc},
    time::{Instant, sleep, timeout},
};

use crate::{
    Call, Doubt, DoubtCause, Error, Recover, Recovery,
    codec::Codec,
    ownership::Ownership,
    store::{Action, RecordId, Reply, Step, Token},
};

/// The bounds of the pause between two looks at the list, which is otherwise `settle_after`.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
/// Few enough not to burden a system of record that has just come back.
const HOOKS_AT_ONCE: usize = 16;
/// A hook that takes longer goes on beside those, so that hooks which hang keep no others waiting.
const LONGEST_TURN: Duration = Duration::from_secs(1);
const PAGE: usize = 200;
/// Past this many, a doubt's turn is asked of the store each time.
const MOST_REMEMBERED: usize = 100_000;

impl<J, R: Clone, C> Call<J, R, C> {
    /// Gives each record in doubt to this call's [`recover`](Self::recover) hook until it is
    /// settled, for as long as this future is polled. Spawn it in any number of processes.
    ///
    /// A record is first tried after [`settle_after`](crate::Idempotency::settle_after), and then
    /// each time that it has grown older by half, but at least every 10 minutes. All processes
    /// share those turns. Failures of the store are reported as events.
    ///
    /// # Cancel safety
    /// A record whose hook is dropped stays in doubt.
    pub async fn reconcile<T>(self) -> Infallible
    where
        R: Recover<T>,
        C: Codec<T>,
    {
        let pause = self.idempotency.0.settings.settle.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let (turns, (due, mut to_try)) = (&Semaphore::new(HOOKS_AT_ONCE), mpsc::channel(1));
        let rounds = async {
            let mut next_tries = HashMap::new();
            loop {
                next_tries.retain(|_, at| *at > Instant::now());
                if let Err(error) = self.round(&mut next_tries, &due).await {
                    self.idempotency.0.events.store_failed("reconcile", error);
                }
                sleep(rand::random_range(pause / 2..=pause)).await;
            }
        };
        let tries = async {
            let (mut trying, mut turn) = (FuturesUnordered::new(), None);
            loop {
                tokio::select! {
                    free = turns.acquire(), if turn.is_none() => turn = free.ok(),
                    Some(doubt) = to_try.recv(), if turn.is_some() => {
                        trying.push(self.try_in_turn(doubt, turn.take()));
                    }
                    Some(()) = trying.next() => {}
                }
            }
        };
        let (never, _): (_, Infallible) = Deadline::never().detach(join(rounds, tries)).await;
        never
    }

    async fn try_in_turn<T>(&self, doubt: Doubt, turn: Option<SemaphorePermit<'_>>)
    where
        R: Recover<T>,
        C: Codec<T>,
    {
        // Each failure has been reported by the step that met it.
        let mut trying = pin!(self.try_to_settle(doubt));
        if timeout(LONGEST_TURN, &mut trying).await.is_err() {
            drop(turn);
            let _ = trying.await;
        }
    }

    /// `next_tries` spares the store a question about each doubt in each round.
    async fn round(
        &self,
        next_tries: &mut HashMap<(RecordId, Token), Instant>,
        due: &mpsc::Sender<Doubt>,
    ) -> Result<(), Error> {
        let (settle, mut cursor) = (self.idempotency.0.settings.settle, None);
        loop {
            let mut page = self.idempotency.in_doubt(cursor.as_deref(), PAGE).await?;
            page.items.retain(|it| {
                it.age >= settle
                    && it.cause() != DoubtCause::Reopened
                    && !next_tries.contains_key(&(it.id.clone(), it.owner))
            });
            for doubt in page.items.iter().take(MOST_REMEMBERED.saturating_sub(next_tries.len())) {
                next_tries.insert((doubt.id.clone(), doubt.owner), Instant::now() + backoff(doubt));
            }
            for doubt in page.items {
                let _ = due.send(doubt).await;
            }
            cursor = page.next;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }

    async fn try_to_settle<T>(&self, doubt: Doubt) -> Result<(), Error>
    where
        R: Recover<T>,
        C: Codec<T>,
    {
        let (idempotency, fingerprint) = (&self.idempotency, doubt.key.fingerprint());
        // A record that is left to run out is the turn that all reconcilers share.
        let turn = Action::Claim { lease: backoff(&doubt) };
        let turn = Step::new(Token::random(), fingerprint, Duration::ZERO, turn);
        let reader = Ownership::new(idempotency.clone(), doubt.id.clone(), fingerprint);
        let mut lock = reader.of_recovery();
        if idempotency.apply(&doubt.id.next_try(), &turn).await? != Reply::Applied
            || lock.claim().await?.is_some()
        {
            return Ok(());
        }
        let ask = || async {
            let Some(doubt) = reader.still_in_doubt(doubt.owner).await? else { return Ok(()) };
            if doubt.age < idempotency.0.settings.settle {
                // Its owner has shown a sign of life since it was listed.
                return Ok(());
            }
            // One record that makes the hook panic must not stop the others from being settled.
            let answer = AssertUnwindSafe(doubt.ask(self.hook.clone())).catch_unwind().await;
            let answer = answer.unwrap_or(Recovery::Unknown);
            let how = if let Recovery::Found(_) = answer { "found" } else { "never_happened" };
            self.settle(&doubt, answer, how).await
        };
        let claim = lock.new_claim();
        let outcome = lock.renewing(&claim, ask).await;
        lock.undo().await;
        outcome
    }
}

fn backoff(doubt: &Doubt) -> Duration {
    (doubt.age / 2).clamp(SHORTEST_PAUSE, LONGEST_BACKOFF)
}
