//! A shared bulkhead: each process tells Redis how many slots it holds, under a lease.
//!
//! It sends the whole number, so a step that is lost or repeated is put right by the next.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use staunch_core::{Stop, deadline::within_current};
use staunch_redis::Script;
use tokio::time::Instant;

use super::{
    line::{Book, Line, Request},
    membership::Allowance,
    packed,
};
use crate::{
    Bulkhead, Limits,
    queue::{Grant, Wait},
    sharing::Sharing,
};

static HOLD: Script = Script::new(2, include_str!("hold_slots.lua"));
/// Orders this process's steps, even if a key is forgotten and comes back.
static SEQUENCE: AtomicU64 = AtomicU64::new(0);

/// A dead process's slots come back after this long.
const LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// A line asks again after an eighth of the time that it has waited, within these bounds.
const ASK_EVERY: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));

#[derive(Default)]
pub(super) struct Slots {
    held: u64,
    /// Whether Redis may count any slot for this process.
    is_counted: bool,
    /// The longest that a call has lately held a slot. The others' calls are taken to be alike.
    longest_call: Option<Duration>,
}

pub(super) struct Slot {
    line: Arc<Line<Slots>>,
    since: Instant,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.line.state.lock();
        let Slots { held, longest_call, .. } = &mut state.book;
        *held -= 1;
        *longest_call = longest_call.map(|it| it - it / 64).max(Some(self.since.elapsed()));
        self.line.wake(state);
    }
}

impl Book for Slots {
    const KIND: &str = "slots";
    type Settings = Bulkhead;
    type Offer = Slot;

    fn settings(limits: &Limits) -> Option<&Bulkhead> {
        limits.bulkhead.as_ref()
    }

    fn sharing(settings: &Bulkhead) -> &Sharing {
        &settings.sharing
    }

    fn counts_for(_: &Bulkhead) -> Duration {
        LEASE
    }

    fn join(line: Arc<Line<Self>>, _: u32) -> Result<Wait, Stop> {
        let Bulkhead { limit, queue, max_wait, .. } = *line.fleet.settings.read();
        let (mut state, room) = (line.state.lock(), u64::from(limit) + u64::from(queue));
        if state.book.held + state.waiters.cost() >= room {
            return Err(Stop::at_capacity(None));
        }
        let answer = state.waiters.add(Request::new(1, max_wait));
        line.wake(state);
        Ok(Box::pin(async move {
            let slot = within_current(answer).await?.map_err(|_| Stop::Cancelled)??;
            Ok(Grant::SharedSlot(Arc::new(slot)))
        }))
    }

    async fn serve(line: &Arc<Line<Self>>) -> Option<Duration> {
        let Bulkhead { limit, queue, .. } = *line.fleet.settings.read();
        let (limit, now) = (u64::from(limit), Instant::now());
        let (held, waiting, waited, longest_call, is_counted) = {
            let mut state = line.state.lock();
            state.waiters.tidy();
            let waited = state.waiters.first().map_or(Duration::ZERO, |first| now - first.since);
            let Self { held, longest_call, is_counted } = state.book;
            (held, state.waiters.cost(), waited, longest_call, is_counted)
        };
        if held + waiting == 0 && !is_counted {
            return None;
        }
        let allowance = line.fleet.allowance(Some(longest_call.map_or(LEASE, |it| it * 2)), now);
        let most = match allowance {
            Allowance::Whole => limit,
            Allowance::Share { processes, .. } => limit / u64::from(processes),
            Allowance::Nothing(_) => 0,
        };
        let wanted = waiting.min(most.saturating_sub(held));
        let granted = if line.fleet.is_away() {
            wanted
        } else {
            line.state.lock().book.is_counted = true;
            let times = [LEASE, waited].map(|time| time.as_millis() as u64);
            let sequence = SEQUENCE.fetch_add(1, Relaxed);
            let fleet = &line.fleet;
            let numbers = [
                fleet.acknowledged(),
                sequence,
                limit,
                times[0],
                held,
                wanted,
                queue.into(),
                times[1],
            ];
            let step = fleet.redis.step(&HOLD).arg(&line.key).arg(&fleet.own_key).arg(&fleet.id);
            let granted = match step.arg(packed(numbers)).run::<Option<u64>>().await {
                Ok(granted) => granted.or_else(|| {
                    fleet.lost_data();
                    None
                }),
                Err(error) => {
                    fleet.failed(error);
                    None
                }
            };
            let Some(granted) = granted else { return Some(Duration::ZERO) };
            line.state.lock().book.is_counted = held + granted > 0;
            granted
        };
        let is_away = matches!(allowance, Allowance::Nothing(_));
        let refusal = if is_away { Stop::LimitStoreAway } else { Stop::at_capacity(None) };
        line.hand_out(granted, (queue, refusal), now)
    }

    fn catch_up(&mut self, _: &Bulkhead, _: Option<Instant>) -> bool {
        self.held > 0 || self.is_counted
    }

    fn own(&mut self) -> u64 {
        self.held
    }
}

impl Line<Slots> {
    /// Gives out slots, and refuses those who asked for one in vain and cannot wait.
    fn hand_out(
        self: &Arc<Self>,
        mut granted: u64,
        (queue, refusal): (u32, Stop),
        asked_at: Instant,
    ) -> Option<Duration> {
        let (mut state, now, mut ahead) = (self.state.lock(), Instant::now(), 0);
        let served = state.waiters.take(&mut granted);
        state.book.held += served.len() as u64;
        state.waiters.refuse(|request| {
            let cannot_wait = request.until <= now || ahead >= queue;
            let is_refused = request.since <= asked_at && cannot_wait;
            ahead += u32::from(!is_refused);
            is_refused.then_some(refusal)
        });
        let pause = match state.waiters.first() {
            _ if granted > 0 => Some(Duration::ZERO),
            Some(first) => Some(
                ((now - first.since) / 8).clamp(ASK_EVERY.0, ASK_EVERY.1).min(first.until - now),
            ),
            None => (state.book.held > 0).then_some(RENEW_EVERY),
        };
        // A slot whose caller has left is dropped in `send`, and takes the lock.
        drop(state);
        for waiter in served {
            let _ = waiter.reply.send(Ok(Slot { line: self.clone(), since: now }));
        }
        pause
    }
}
