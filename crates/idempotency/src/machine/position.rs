//! One thing's place in a state machine, and how a move changes it. No I/O, no clock.

use std::{collections::VecDeque, time::Duration};

use super::{Move, Shift};
use crate::store::{Change, Token};

/// How many moves back a repeat is still recognised. Others may move the thing on between a lost
/// reply and the repeat, so the last mover's token alone would not do.
pub(crate) const REMEMBERED_MOVES: usize = 64;

pub(crate) struct Position {
    pub(crate) state: String,
    /// The latest first.
    pub(crate) movers: VecDeque<Token>,
}

impl Position {
    pub(crate) fn advance(
        current: Option<&Self>,
        shift: &Shift<'_>,
        now: Duration,
    ) -> (Change<Self>, Move) {
        let mut movers = match current {
            Some(at) if at.movers.contains(&shift.mover) => return (Change::Keep, Move::Applied),
            Some(at) if at.state == shift.to => return (Change::Keep, Move::AlreadyApplied),
            Some(at) if shift.from.contains(&at.state) => at.movers.clone(),
            None if shift.from.is_empty() => VecDeque::with_capacity(1),
            _ => {
                return (
                    Change::Keep,
                    Move::Refused { current: current.map(|at| at.state.clone()) },
                );
            }
        };
        movers.truncate(REMEMBERED_MOVES - 1);
        movers.push_front(shift.mover);
        let expires = now.saturating_add(shift.ttl.unwrap_or(Duration::MAX));
        (Change::Put { entry: Self { state: shift.to.into(), movers }, expires }, Move::Applied)
    }

    pub(crate) fn weight(&self) -> usize {
        self.state.len() + self.movers.len() * size_of::<Token>()
    }
}
