//! Business state machines: declared states, and moves that happen once.
//!
//! [`StateMachine`] has an example.

mod position;

use std::{any::Any, collections::BTreeMap, fmt, sync::Arc, time::Duration};

pub(crate) use position::Position;
#[cfg(feature = "redis")]
pub(crate) use position::REMEMBERED_MOVES;
use staunch_core::{Deadline, Stop, deadline::within_current};

use crate::{
    KeyError,
    key::{self, MAX_ID_LEN, MAX_NAME_LEN},
    settings::{LONGEST, STORE_TIMEOUT},
    store::{RecordId, StoreError, Token, async_trait},
};

/// The pauses before a move is sent again. Only the same token can learn what became of it.
const RESEND_AFTER: [Duration; 3] =
    [Duration::from_millis(20), Duration::from_millis(200), Duration::from_secs(1)];

/// The answer to a move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    /// This call made the move. Of all who race for it, only one is told so.
    Applied,
    /// Someone else has made it: the thing is in that state now.
    AlreadyApplied,
    /// No allowed move leads there from the current state.
    Refused {
        /// `None` if the thing was never started, or has expired.
        current: Option<String>,
    },
}

/// Why a state machine cannot be built, or a move has no answer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MachineError {
    /// The declaration or a TTL makes no sense.
    #[error("invalid state machine: {0}")]
    Invalid(String),
    /// No declared move leads to this state.
    #[error("no declared move leads to the state {0:?}")]
    UnknownState(String),
    /// The ID or a name is empty or too long.
    #[error(transparent)]
    Key(#[from] KeyError),
    /// The store did not answer, though it was asked again. A move may have applied.
    #[error("the state machine's store failed")]
    Store(#[from] StoreError),
    /// The current deadline ended. A move may have applied, unless it had ended before the call.
    #[error(transparent)]
    Stopped(#[from] Stop),
}

/// One compare-and-set, for a [`MachineStore`] to do.
#[derive(Clone, Debug)]
pub struct Shift<'a> {
    /// The states that it may leave. If there are none, it starts a thing that does not exist.
    pub from: &'a [String],
    /// The state that it enters.
    pub to: &'a str,
    /// A shift whose token has made one of the last 64 moves is a repeat: it changes nothing and
    /// answers [`Move::Applied`].
    pub mover: Token,
    /// How long to keep the thing after this move; `None` is for ever.
    pub ttl: Option<Duration>,
}

impl<'a> Shift<'a> {
    fn new(from: &'a [String], to: &'a str, ttl: Option<Duration>) -> Self {
        Self { from, to, mover: Token::random(), ttl: ttl.map(|ttl| ttl.min(LONGEST)) }
    }
}

/// Keeps the states of [`StateMachine`]s.
#[async_trait]
pub trait MachineStore: Any + Send + Sync {
    /// Does one shift atomically.
    async fn shift(&self, key: &str, shift: &Shift<'_>) -> Result<Move, StoreError>;

    /// The current state.
    async fn state(&self, key: &str) -> Result<Option<String>, StoreError>;
}

/// Declares a [`StateMachine`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MachineBuilder {
    name: String,
    initial: String,
    /// For each state, those that lead to it.
    sources: BTreeMap<String, Vec<String>>,
    ttl: Option<Duration>,
}

impl MachineBuilder {
    /// Allows the moves from one state to each of the others.
    pub fn allow(mut self, from: impl AsRef<str>, to: impl IntoIterator<Item: AsRef<str>>) -> Self {
        for to in to {
            self.sources.entry(to.as_ref().into()).or_default().push(from.as_ref().into());
        }
        self
    }

    /// Forgets a thing this long after its last move. By default it is kept for ever.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Checks the declaration.
    pub fn build(self, store: impl MachineStore) -> Result<StateMachine, MachineError> {
        key::check("name", &self.name, MAX_NAME_LEN)?;
        key::check("name of a state", &self.initial, MAX_NAME_LEN)?;
        check_ttl(self.ttl)?;
        for (to, sources) in &self.sources {
            key::check("name of a state", to, MAX_NAME_LEN)?;
            if sources.contains(to) {
                return Err(MachineError::Invalid(format!("{to:?} moves to itself")));
            }
            let is_entered =
                |state: &&String| **state == self.initial || self.sources.contains_key(*state);
            if let Some(from) = sources.iter().find(|from| !is_entered(from)) {
                return Err(MachineError::Invalid(format!("no move leads to {from:?}")));
            }
        }
        let prefix = RecordId::prefix(&self.name).into();
        Ok(StateMachine { prefix, declared: Arc::new(self), store: Arc::new(store) })
    }
}

fn check_ttl(ttl: Option<Duration>) -> Result<(), MachineError> {
    match ttl {
        Some(ttl) if ttl < Duration::from_millis(1) => {
            Err(MachineError::Invalid("the ttl must be at least 1 ms".into()))
        }
        _ => Ok(()),
    }
}

/// The states of many things of one kind, such as orders. Cheap to clone.
///
/// # Cancel safety
/// A move whose future is dropped may still apply, and then no one is told [`Move::Applied`].
///
/// ```
/// use staunch::idempotency::{MemoryStore, Move, StateMachine};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let orders = StateMachine::builder("order", "pending")
///     .allow("pending", ["paid", "cancelled"])
///     .allow("paid", ["shipped", "refunded"])
///     .build(MemoryStore::new())?;
///
/// orders.start("17").await?;
/// assert_eq!(orders.advance("17", "paid").await?, Move::Applied);
/// assert_eq!(orders.advance("17", "paid").await?, Move::AlreadyApplied);
/// assert_eq!(orders.advance("17", "cancelled").await?, Move::Refused { current: Some("paid".into()) });
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct StateMachine {
    prefix: Arc<str>,
    declared: Arc<MachineBuilder>,
    pub(crate) store: Arc<dyn MachineStore>,
}

impl StateMachine {
    /// Begins to declare a machine whose things start in `initial`.
    pub fn builder(name: impl Into<String>, initial: impl AsRef<str>) -> MachineBuilder {
        let initial = initial.as_ref().into();
        MachineBuilder { name: name.into(), initial, sources: BTreeMap::new(), ttl: None }
    }

    /// Puts a new thing in the initial state. Nothing else can move it until then, so a thing that
    /// has expired is not paid for again by a late message.
    pub async fn start(&self, id: &str) -> Result<Move, MachineError> {
        self.shift(id, self.to_start()).await
    }

    /// Moves a thing to a state, if a move from its current state allows it.
    pub async fn advance(&self, id: &str, to: impl AsRef<str>) -> Result<Move, MachineError> {
        self.advance_with_ttl(id, to, self.ttl()).await
    }

    /// [`advance`](Self::advance) with a TTL in place of the machine's; `None` is for ever.
    pub async fn advance_with_ttl(
        &self,
        id: &str,
        to: impl AsRef<str>,
        ttl: impl Into<Option<Duration>>,
    ) -> Result<Move, MachineError> {
        self.shift(id, self.to_state(to.as_ref(), ttl.into())?).await
    }

    /// The thing's state, or `None` if it was never started or has expired.
    pub async fn state(&self, id: &str) -> Result<Option<String>, MachineError> {
        Ok(within_current(in_time(self.store.state(&self.key(id)?))).await??)
    }

    pub(crate) fn ttl(&self) -> Option<Duration> {
        self.declared.ttl
    }

    pub(crate) fn to_start(&self) -> Shift<'_> {
        Shift::new(&[], &self.declared.initial, self.ttl())
    }

    pub(crate) fn to_state(
        &self,
        to: &str,
        ttl: Option<Duration>,
    ) -> Result<Shift<'_>, MachineError> {
        check_ttl(ttl)?;
        let declared = self.declared.sources.get_key_value(to);
        let (to, from) = declared.ok_or_else(|| MachineError::UnknownState(to.into()))?;
        Ok(Shift::new(from, to, ttl))
    }

    async fn shift(&self, id: &str, shift: Shift<'_>) -> Result<Move, MachineError> {
        let key = self.key(id)?;
        Deadline::current().check()?;
        Ok(within_current(self.send(&key, &shift)).await??)
    }

    async fn send(&self, key: &str, shift: &Shift<'_>) -> Result<Move, StoreError> {
        for pause in RESEND_AFTER {
            match in_time(self.store.shift(key, shift)).await {
                last @ (Ok(_) | Err(StoreError::Full | StoreError::Unreadable)) => return last,
                Err(_) => tokio::time::sleep(pause).await,
            }
        }
        in_time(self.store.shift(key, shift)).await
    }

    pub(crate) fn key(&self, id: &str) -> Result<String, KeyError> {
        key::check("ID", id, MAX_ID_LEN)?;
        let mut text = self.prefix.to_string();
        key::escape_into(&mut text, id);
        Ok(text)
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
    tokio::time::timeout(STORE_TIMEOUT, call).await.unwrap_or(Err(StoreError::TimedOut))
}

impl fmt::Debug for StateMachine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StateMachine").field(&self.declared).finish()
    }
}
