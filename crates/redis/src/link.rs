//! One connection, replaced when it breaks, falls silent or leads to a former primary.

use std::{
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use redis::{Cmd, ConnectionAddr, Pipeline, Value};
use tokio::{runtime::Handle, task::JoinHandle, time::Instant};

use crate::{
    Error, ErrorKind,
    connection::Connection,
    error::SLOT_MOVING,
    topology::Topology,
    wire::{timed_out, within},
};

/// A server sees at most one attempt to connect in this time, however each of them ends.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A connection that is told READONLY is kept until it is this old, since its successor would most
/// likely lead to the same replica.
const KEEP_REPLICA_FOR: Duration = Duration::from_millis(250);
/// The errors with which a server turns a command away before running it. A script gets them only
/// if it has written nothing yet.
const REFUSALS: [&str; 8] = [
    "CROSSSLOT",
    SLOT_MOVING,
    "READONLY",
    "NOREPLICAS",
    "MISCONF",
    "LOADING",
    "MASTERDOWN",
    "BUSY",
];

#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    One(&'a Cmd),
    /// Commands that must travel on the same connection.
    Together(&'a Pipeline),
    /// A script, and then a WAIT.
    AndWait(&'a Pipeline),
}

pub(crate) struct Link {
    /// `None` for the user's own connection, which mends itself or does not.
    topology: Option<Arc<Topology>>,
    pub timeout: Duration,
    /// For tasks that are started from outside any runtime.
    first_runtime: OnceLock<Handle>,
    state: Mutex<State>,
}

type Opened = Shared<BoxFuture<'static, Result<(), Error>>>;

#[derive(Default)]
struct State {
    current: Option<Connection>,
    /// Counts connections, so that a late failure of an old one leaves its successor alone.
    generation: u64,
    /// The attempt to connect that is under way, or that failed a moment ago.
    opening: Option<(Opened, JoinHandle<()>)>,
    /// When the last attempt to connect began.
    dialled: Option<Instant>,
    /// The task that pings a connection which left a call unanswered.
    probe: Option<JoinHandle<()>>,
}

/// Has the connection probed if a call ends without a reply. Callers may leave before the timeout,
/// and a dead connection must be noticed all the same.
struct Unanswered<'a>(Option<&'a Arc<Link>>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let Some(link) = self.0 {
            link.probe();
        }
    }
}

impl Link {
    pub fn new(
        topology: Option<Arc<Topology>>,
        current: Option<Connection>,
        timeout: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            topology,
            timeout,
            first_runtime: Handle::try_current().map(OnceLock::from).unwrap_or_default(),
            state: Mutex::new(State { current, ..State::default() }),
        })
    }

    /// The caller's runtime, since the one that connected may have stopped.
    pub fn runtime(&self) -> Handle {
        let first = self.first_runtime.get_or_init(Handle::current);
        Handle::try_current().unwrap_or_else(|_| first.clone())
    }

    /// How many times it has connected anew.
    pub fn generation(&self) -> u64 {
        self.state.lock().generation
    }

    /// How many calls have lost their connection. Each may have been sent again, here or by the
    /// Cluster client. It is `None` for the user's own connection, which does not tell.
    pub fn lost_replies(&self) -> Option<u64> {
        Some(self.topology.as_ref()?.dialer.lost_replies.load(Relaxed))
    }

    /// Sends a request, and once more on a new connection if the first is broken or leads to a
    /// replica. Without that, the first call after every restart or failover would fail.
    pub async fn call(self: &Arc<Self>, request: Request<'_>) -> Result<Value, Error> {
        let started = Instant::now();
        match self.attempt(request, started).await {
            Err(first) if first.kind() == ErrorKind::ConnectionLost && self.topology.is_some() => {
                let second = Box::pin(self.attempt(request, started)).await;
                let says_more =
                    |second: &Error| second.may_have_applied() || !first.may_have_applied();
                second.map_err(|second| if says_more(&second) { second } else { first.clone() })
            }
            outcome => outcome,
        }
    }

    async fn attempt(
        self: &Arc<Self>,
        request: Request<'_>,
        started: Instant,
    ) -> Result<Value, Error> {
        let deadline = started + self.timeout;
        let (mut connection, generation) = self.connection(started).await?;
        let lost_before = self.lost_replies();
        let mut unanswered = Unanswered(Some(self));
        let reply = async {
            match request {
                Request::One(command) => connection.send(command).await,
                Request::Together(commands) | Request::AndWait(commands) => {
                    Box::pin(connection.send_all(commands)).await
                }
            }
        };
        let reply = tokio::time::timeout_at(deadline, reply).await;
        unanswered.0 = None;
        let reply = reply.unwrap_or_else(|_| Err(timed_out(self.timeout)));
        let reply = reply.inspect_err(|_| self.retire(generation))?;
        let was_sent_once = lost_before.is_some() && lost_before == self.lost_replies();
        let refusal = refusal(request, &reply).filter(|_| was_sent_once).map(Error::refused);
        if self.topology.is_some() && is_from_replica(&reply) && !self.is_young() {
            self.retire(generation);
            let error = Error::new(ErrorKind::ConnectionLost, "Redis is a read-only replica");
            return Err(if refusal.is_some() { error.refused() } else { error });
        }
        refusal.map_or(Ok(reply), Err)
    }

    fn is_young(&self) -> bool {
        self.state.lock().dialled.is_some_and(|at| at.elapsed() < KEEP_REPLICA_FOR)
    }

    /// The current connection and its generation, waiting for a new one if there is none.
    pub async fn connection(self: &Arc<Self>, now: Instant) -> Result<(Connection, u64), Error> {
        loop {
            let opening = {
                let mut state = self.state.lock();
                if let Some(connection) = &state.current {
                    return Ok((connection.clone(), state.generation));
                }
                self.replace(&mut state);
                state.opening.as_ref().map(|(outcome, _)| outcome.clone())
            };
            let opening =
                opening.ok_or_else(|| Error::config("there is no Redis to connect to"))?;
            let opened = tokio::time::timeout_at(now + self.timeout, opening).await;
            opened.unwrap_or_else(|_| Err(timed_out(self.timeout).while_connecting("Redis")))?;
        }
    }

    /// Replaces the connection unless it answers a PING, which in a Cluster every primary must.
    fn probe(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if self.topology.is_some()
            && let Some(mut connection) = state.current.clone()
            && state.probe.as_ref().is_none_or(JoinHandle::is_finished)
        {
            let (link, generation) = (Arc::clone(self), state.generation);
            state.probe = Some(self.runtime().spawn(async move {
                if within(link.timeout, connection.send(&redis::cmd("PING"))).await.is_err() {
                    link.retire(generation);
                }
            }));
        }
    }

    /// Gives up the connection if it leads anywhere but to `primary`.
    pub fn follow(self: &Arc<Self>, primary: &ConnectionAddr) {
        let mut state = self.state.lock();
        if matches!(&state.current, Some(Connection::Node(node)) if node.address() != primary) {
            self.replace(&mut state);
        }
    }

    fn retire(self: &Arc<Self>, generation: u64) {
        let mut state = self.state.lock();
        if state.current.is_some() && generation == state.generation {
            self.replace(&mut state);
        }
    }

    fn replace(self: &Arc<Self>, state: &mut State) {
        let Some(topology) = self.topology.clone() else { return };
        // A Cluster's other nodes still answer, so it serves on until its successor is ready.
        state.current.take_if(|current| !matches!(current, Connection::Cluster(_)));
        let now = Instant::now();
        let allowed = state.dialled.map_or(now, |last| now.max(last + RECONNECT_PAUSE));
        if let Some((outcome, task)) = &state.opening
            && (!task.is_finished() || (outcome.peek().is_some() && now < allowed))
        {
            return;
        }
        state.dialled = Some(allowed);
        let (done, outcome) = tokio::sync::oneshot::channel();
        // A task of its own, so that connecting ends even if every caller is in a hurry.
        let link = Arc::clone(self);
        let task = self.runtime().spawn(async move {
            if allowed > now {
                tokio::time::sleep_until(allowed).await;
            }
            let opened = topology.open().await.map(|connection| {
                let mut state = link.state.lock();
                state.generation += 1;
                (state.current, state.opening, state.probe) = (Some(connection), None, None);
            });
            let _ = done.send(opened);
        });
        let stopped = || Err(Error::new(ErrorKind::Unreachable, "the runtime is shutting down"));
        let outcome = outcome.map(move |sent| sent.unwrap_or_else(|_| stopped()));
        state.opening = Some((outcome.boxed().shared(), task));
    }
}

/// The error, if the server turned the whole request away.
fn refusal(request: Request<'_>, reply: &Value) -> Option<Error> {
    let is_refusal =
        |reply: &Value| matches!(reply, Value::ServerError(it) if REFUSALS.contains(&it.code()));
    // A WAIT changes nothing, so only the script before it counts.
    let reply = match (request, reply) {
        (Request::AndWait(_), Value::Array(replies)) => replies.first()?,
        _ => reply,
    };
    let replies = match reply {
        Value::Array(replies) => replies,
        one => std::slice::from_ref(one),
    };
    let first = replies.first().filter(|_| replies.iter().all(is_refusal))?;
    first.clone().extract_error().err().map(Error::from)
}

fn is_from_replica(reply: &Value) -> bool {
    match reply {
        Value::ServerError(error) => error.code() == "READONLY",
        Value::Array(replies) => replies.iter().any(is_from_replica),
        _ => false,
    }
}
