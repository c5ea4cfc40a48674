//! What a process may use of a shared limit. These rules read no clock and do no I/O.

use std::time::Duration;

use tokio::time::Instant;

pub(super) const HEARTBEAT: Duration = Duration::from_millis(500);
/// Once Redis is back, every process has this long to notice, and to tell it what it has used.
/// That covers a call's timeout and a new connection's, with the handle's default settings.
pub(super) const RETURN_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Membership {
    /// How many processes Redis last counted, and when it first counted this one.
    counted: Option<(u32, Instant)>,
    /// Whether this one has been counted for long enough that the others have heard.
    is_known: bool,
    outage: Option<Outage>,
}

#[derive(Clone, Copy, Debug)]
struct Outage {
    began: Instant,
    ended: Option<Instant>,
    lost_data: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Allowance {
    /// Whatever Redis grants.
    Whole,
    /// One share among `processes`. If Redis is back, it must grant that too.
    Share { processes: u32, redis_is_back: bool },
    /// Nothing, for about this long.
    Nothing(Duration),
}

impl Membership {
    pub(super) fn is_away(&self) -> bool {
        self.outage.is_some_and(|outage| outage.ended.is_none())
    }

    /// Redis failed, or has lost what it was told.
    pub(super) fn failed(&mut self, lost_data: bool, now: Instant) {
        // Straight after an outage nobody has gone beyond their share, so it is the same outage.
        let goes_on = |it: &Outage| it.ended.is_none_or(|ended| now < ended + HEARTBEAT);
        let began = self.outage.filter(goes_on).map_or(now, |outage| outage.began);
        let lost_data = lost_data || self.outage.is_some_and(|outage| outage.lost_data);
        self.outage = Some(Outage { began, ended: None, lost_data });
    }

    /// Redis answered a heartbeat. Returns true if that ends an outage.
    pub(super) fn heard(&mut self, processes: u32, now: Instant) -> bool {
        let was_away = self.is_away();
        self.outage.take_if(|outage| now >= *outage.ended.get_or_insert(now) + RETURN_TIME);
        let (counted, since) = self.counted.get_or_insert((processes, now));
        // Redis counts too few until the others are back.
        *counted = if self.outage.is_some() { processes.max(*counted) } else { processes };
        self.is_known = now >= *since + HEARTBEAT * 2;
        was_away
    }

    /// `others_count_for` is how long the others' last calls go on counting, for a limit that must
    /// never be exceeded. They may have taken all of it, so no share is safe until then.
    pub(super) fn allowance(
        &self,
        fewest_processes: Option<u32>,
        others_count_for: Option<Duration>,
        now: Instant,
    ) -> Allowance {
        let Some(Outage { began, ended, lost_data }) = self.outage else { return Allowance::Whole };
        // A shorter outage may pass between two of another process's heartbeats.
        let shares_begin = others_count_for.map_or(began, |time| began + time.max(HEARTBEAT * 2));
        // If all are back before any may use a share, they need only learn that nothing was lost.
        let whole_at = ended.map(|ended| match ended + RETURN_TIME {
            all_back if all_back <= shares_begin && !lost_data => ended + HEARTBEAT * 2,
            all_back => all_back,
        });
        let until_whole = whole_at.map_or(RETURN_TIME, |at| at - now);
        if until_whole.is_zero() {
            return Allowance::Whole;
        }
        let until_safe = shares_begin - now;
        let counted = self.counted.filter(|_| self.is_known || others_count_for.is_none());
        match counted.map(|(processes, _)| processes).max(fewest_processes) {
            None => Allowance::Nothing(until_whole),
            Some(_) if !until_safe.is_zero() => Allowance::Nothing(until_safe.min(until_whole)),
            Some(processes) => Allowance::Share { processes, redis_is_back: ended.is_some() },
        }
    }
}
