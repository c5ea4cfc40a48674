//! One connection, replaced when it breaks, falls silent or leads to a former primary.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use redis::{
    Cmd, ConnectionAddr, FromRedisValue, Pipeline, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster_async::ClusterConnection,
};
use tokio::{runtime::Handle, time::Instant};

use crate::{Error, ErrorKind, durability, topology::Topology};

/// A server that is down sees at most one attempt to connect in this time.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| Err(timed_out(limit)))
}

fn timed_out(limit: Duration) -> Error {
    Error::new(ErrorKind::Timeout, format_args!("Redis did not answer within {limit:?}"))
}

pub(crate) fn decode<T: FromRedisValue>(reply: Value) -> Result<T, Error> {
    T::from_redis_value(reply.extract_error()?).map_err(|_| Error::unexpected_reply())
}

#[derive(Clone)]
pub(crate) enum Connection {
    Node(MultiplexedConnection, Arc<ConnectionAddr>),
    Cluster(ClusterConnection),
    Foreign(Arc<dyn Fn() -> Box<dyn ConnectionLike + Send> + Send + Sync>),
}

impl Connection {
    pub fn adopt<C: ConnectionLike + Clone + Send + Sync + 'static>(connection: C) -> Self {
        match (&connection as &dyn Any).downcast_ref::<ClusterConnection>() {
            Some(cluster) => Self::Cluster(cluster.clone()),
            None => Self::Foreign(Arc::new(move || Box::new(connection.clone()))),
        }
    }

    /// The reply as it came, with any error from the server still inside it.
    pub async fn send(&mut self, command: &Cmd) -> Result<Value, Error> {
        Ok(match self {
            Self::Node(node, _) => node.send_packed_command(command).await?,
            Self::Cluster(cluster) => cluster.req_packed_command(command).await?,
            Self::Foreign(connection) => connection().req_packed_command(command).await?,
        })
    }

    async fn send_all(&mut self, commands: &Pipeline) -> Result<Value, Error> {
        let count = commands.len();
        Ok(Value::Array(match self {
            Self::Node(node, _) => node.req_packed_commands(commands, 0, count).await?,
            Self::Cluster(cluster) => cluster.req_packed_commands(commands, 0, count).await?,
            Self::Foreign(connection) => {
                connection().req_packed_commands(commands, 0, count).await?
            }
        }))
    }

    pub async fn is_cluster(&mut self) -> Result<bool, Error> {
        let reports = durability::reports(self.send(&redis::cmd("INFO")).await?)?;
        if reports.iter().any(|report| report.field("redis_mode") == Some("sentinel")) {
            return Err(Error::config("this is a Sentinel: use redis+sentinel://HOSTS/SERVICE"));
        }
        Ok(reports.iter().any(|report| report.field("cluster_enabled") == Some("1")))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    One(&'a Cmd),
    /// Commands that must travel on the same connection.
    Together(&'a Pipeline),
}

pub(crate) struct Link {
    /// `None` for the user's own connection, which mends itself or does not.
    topology: Option<Arc<Topology>>,
    timeout: Duration,
    pub runtime: Handle,
    state: Mutex<State>,
    pub resends: AtomicU64,
}

#[derive(Default)]
struct State {
    current: Option<Connection>,
    /// Counts connections, so that a late failure of an old one leaves its successor alone.
    generation: u64,
    /// The attempt to connect that is under way, or that failed a moment ago.
    opening: Option<Shared<BoxFuture<'static, Result<(), Error>>>>,
    probing: bool,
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
            runtime: Handle::current(),
            resends: AtomicU64::new(0),
            state: Mutex::new(State { current, ..State::default() }),
        })
    }

    /// Sends a request, and once more on a new connection if the first is broken or leads to a
    /// replica. Without that, the first call after every restart or failover would fail.
    pub async fn call(self: &Arc<Self>, request: Request<'_>) -> Result<Value, Error> {
        let started = Instant::now();
        match self.attempt(request, started).await {
            Err(first) if first.kind() == ErrorKind::ConnectionLost && self.topology.is_some() => {
                self.resends.fetch_add(1, Relaxed);
                let second = Box::pin(self.attempt(request, started)).await;
                second.map_err(|second| if second.may_have_applied() { second } else { first })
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
        let mut unanswered = Unanswered(Some(self));
        let reply = async {
            match request {
                Request::One(command) => connection.send(command).await,
                Request::Together(commands) => Box::pin(connection.send_all(commands)).await,
            }
        };
        let reply = tokio::time::timeout_at(deadline, reply).await;
        unanswered.0 = None;
        let reply = reply.unwrap_or_else(|_| Err(timed_out(self.timeout)));
        match &reply {
            Ok(reply) if is_from_replica(reply) && self.topology.is_some() => {
                self.retire(generation);
                return Err(Error::new(ErrorKind::ConnectionLost, "Redis is a read-only replica"));
            }
            Ok(_) => {}
            Err(_) => self.retire(generation),
        }
        reply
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
                state.opening.clone()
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
            && !std::mem::replace(&mut state.probing, true)
        {
            let (link, generation) = (Arc::clone(self), state.generation);
            drop(state);
            self.runtime.spawn(async move {
                if within(link.timeout, connection.send(&redis::cmd("PING"))).await.is_err() {
                    link.retire(generation);
                }
                link.state.lock().probing = false;
            });
        }
    }

    /// Gives up the connection if it leads anywhere but to `primary`.
    pub fn follow(self: &Arc<Self>, primary: &ConnectionAddr) {
        let mut state = self.state.lock();
        if matches!(&state.current, Some(Connection::Node(_, address)) if **address != *primary) {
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
        if state.opening.is_some() {
            return;
        }
        let (done, outcome) = tokio::sync::oneshot::channel();
        let stopped = || Err(Error::new(ErrorKind::Unreachable, "the runtime is shutting down"));
        state.opening =
            Some(outcome.map(move |sent| sent.unwrap_or_else(|_| stopped())).boxed().shared());
        // A task of its own, so that connecting ends even if every caller is in a hurry.
        let link = Arc::clone(self);
        self.runtime.spawn(async move {
            match topology.open().await {
                Ok(connection) => {
                    let mut state = link.state.lock();
                    let generation = state.generation + 1;
                    *state = State { current: Some(connection), generation, ..State::default() };
                    let _ = done.send(Ok(()));
                }
                Err(error) => {
                    let _ = done.send(Err(error));
                    tokio::time::sleep(RECONNECT_PAUSE).await;
                    link.state.lock().opening = None;
                }
            }
        });
    }
}

fn is_from_replica(reply: &Value) -> bool {
    match reply {
        Value::ServerError(error) => error.code() == "READONLY",
        Value::Array(replies) => replies.iter().any(is_from_replica),
        _ => false,
    }
}
