//! A claim's wait for a connection, or for a statement to share.

use staunch_core::Deadline;

use crate::store::{Action, Record, Reply, State, Step, Token};

/// Held while a step waits to be sent. If a claim is dropped then, its owner owes no release.
#[derive(Debug)]
pub(crate) struct Unsent(Option<Token>);

impl Unsent {
    pub(crate) fn of(step: &Step) -> Self {
        Self(matches!(step.action, Action::Claim { .. }).then_some(step.owner))
    }

    pub(crate) fn stop_waiting(&mut self) {
        self.0 = None;
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.into_iter().for_each(Token::note_withdrawn);
    }
}

/// A claim waits to be sent for only half its time. So under overload the queue stays short enough
/// for every step that leaves it to finish, and for results to get through.
pub(crate) async fn patience(step: &Step) {
    if let Action::Claim { .. } = step.action {
        // A step's first poll is outside its deadline.
        tokio::task::yield_now().await;
        if let Some(left) = Deadline::current().remaining() {
            return tokio::time::sleep(left / 2).await;
        }
    }
    std::future::pending().await
}

/// The reply to a step whose row another transaction holds. The row cannot be read until that
/// commits, but someone is at work.
pub(crate) fn held_by_another(step: &Step) -> Reply {
    let (owner, fingerprint, state) = (Token([0; 16]), step.fingerprint, State::Running);
    Reply::Refused(Some(Record { owner, fingerprint, state, detail: Default::default() }))
}
