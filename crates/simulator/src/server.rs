//! The modelled service.

use std::{collections::VecDeque, time::Duration};

use rand::{Rng, RngExt};
use staunch::Class;

use crate::{Capacity, Fault, Scenario};

/// How long a fast failure takes.
const ROUND_TRIP: Duration = Duration::from_millis(1);
/// Longer than any caller waits.
const NEVER: Duration = Duration::from_secs(1_000_000);

#[derive(Default)]
pub(crate) struct Server {
    /// When the attempts of the last second came.
    offered: VecDeque<Duration>,
    /// When the work that is queued will have been started.
    busy_until: Duration,
}

impl Server {
    /// How long an attempt that starts at `now` takes, and how it ends.
    pub(crate) fn answer(
        &mut self,
        scenario: &Scenario,
        now: Duration,
        dice: &mut impl Rng,
    ) -> (Duration, Result<(), Class>) {
        let (latency, luck) =
            (scenario.latency.mul_f64(dice.random_range(0.8..1.2)), dice.random::<f64>());
        let outage = scenario.outage.as_ref();
        let has_failures = now >= scenario.warm_up && outage.is_none_or(|it| now < it.during.start);
        let partial = scenario.failures.filter(|(share, _)| has_failures && luck < *share);
        let total = outage.filter(|it| it.during.contains(&now)).map(|it| it.fault);

        let (queued, fault) = match scenario.capacity {
            Capacity::Unlimited => (Duration::ZERO, total),
            Capacity::Cliff(most) => {
                (Duration::ZERO, total.or(self.is_over(most, now).then_some(Fault::Fast)))
            }
            Capacity::Queue { per_second, queue } => {
                match self.join_queue(scenario, per_second, queue, now) {
                    Some(turn) => (turn - now, None),
                    None => (Duration::ZERO, Some(Fault::Fast)),
                }
            }
        };
        match fault.or(partial.map(|(_, fault)| fault)) {
            None => (queued + latency, Ok(())),
            Some(Fault::Fast) => (ROUND_TRIP, Err(Class::Transient)),
            Some(Fault::Slow) => (queued + latency, Err(Class::Uncertain)),
            Some(Fault::Hang) => (NEVER, Err(Class::Uncertain)),
            Some(Fault::Throttled(hint)) => {
                (ROUND_TRIP, Err(Class::Throttled { retry_after: Some(hint) }))
            }
            Some(Fault::Overloaded(hint)) => {
                (ROUND_TRIP, Err(Class::Overloaded { retry_after: Some(hint) }))
            }
        }
    }

    fn is_over(&mut self, most: u32, now: Duration) -> bool {
        self.offered.push_back(now);
        while now - self.offered[0] >= Duration::from_secs(1) {
            self.offered.pop_front();
        }
        self.offered.len() > most as usize
    }

    /// When the attempt will be started, if the queue has room for it.
    fn join_queue(
        &mut self,
        scenario: &Scenario,
        per_second: u32,
        queue: u32,
        now: Duration,
    ) -> Option<Duration> {
        let stall = scenario.outage.as_ref().map(|outage| &outage.during);
        let working_from = |at| stall.filter(|it| it.contains(&at)).map_or(at, |it| it.end);
        let (turn, each) =
            (working_from(now.max(self.busy_until)), Duration::from_secs(1) / per_second);
        if turn - working_from(now) >= each * queue {
            return None;
        }
        self.busy_until = turn + each;
        Some(turn)
    }
}
