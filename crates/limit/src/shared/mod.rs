//! Limits that processes share through Redis.
//!
//! | File | Holds |
//! |---|---|
//! | `membership` | The pure rules for what a process may use, with Redis and without |
//! | `fleet` | The heartbeat of one limit, by which processes count each other and notice lost data |
//! | `line` | The calls that wait on one key, and the task that asks Redis for all of them at once |
//! | `rate`, `slots` | What that task asks, for a rate limit and for a bulkhead |
//! | `account` | What this process has spent of a rate limit, and what Redis has yet to hear of that |
//!
//! Each process also counts its own calls. That count keeps it to its share while Redis is away, and
//! is given to Redis again when it comes back.

mod account;
mod fleet;
mod line;
mod membership;
mod rate;
mod slots;

use staunch_core::events::Emitter;

use self::{line::Line, rate::Turns, slots::Slots};
use crate::{Limits, sharing::SharedLimits};

/// Starts the limits that `limits` shares and `running` does not have.
pub(crate) fn start_missing(running: &mut SharedLimits, events: &Emitter, limits: &Limits) {
    running.slots = running.slots.take().or_else(|| Line::<Slots>::start(events, limits));
    running.rate = running.rate.take().or_else(|| Line::<Turns>::start(events, limits));
}

fn micros(time: std::time::Duration) -> u64 {
    time.as_micros() as u64
}

/// Numbers as one argument, which a script reads far faster than one argument for each.
fn packed(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    numbers.into_iter().flat_map(|number| (number as f64).to_le_bytes()).collect()
}
