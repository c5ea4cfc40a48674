//! What staunch reports, and to whom.
//!
//! Every [`Event`] goes to `tracing` under the target `staunch`, to the listeners of the part that
//! raised it, and to the process-wide listeners added with [`listen`]. Listeners run on the
//! caller's task, with no lock held, so they should be quick. One that panics harms neither the
//! call nor the other listeners.

mod event;
pub mod gauges;
#[cfg(feature = "metrics")]
mod metrics;
mod observed;
mod part;
mod trace;
mod trace_context;

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

pub use event::{CallId, Cause, Event, State, What};
#[cfg(feature = "metrics")]
pub use metrics::{record_metrics, refresh_gauges};
pub use observed::{Observed, SPANS};
use parking_lot::RwLock;
pub use part::Part;
pub use trace_context::{TraceContext, carry_traces};

type Listener = Arc<dyn Fn(&Event) + Send + Sync>;

static EVERYWHERE: RwLock<Listeners> = RwLock::new(Listeners(None));
static ANY_EVERYWHERE: AtomicBool = AtomicBool::new(false);

/// Sends `listener` the events of every part of staunch, for the rest of the process's life.
pub fn listen(listener: impl Fn(&Event) + Send + Sync + 'static) {
    EVERYWHERE.write().add(listener);
    ANY_EVERYWHERE.store(true, Relaxed);
}

/// The listeners of one part.
#[derive(Clone, Default)]
pub struct Listeners(Option<Arc<Vec<Listener>>>);

impl Listeners {
    /// Adds one.
    pub fn add(&mut self, listener: impl Fn(&Event) + Send + Sync + 'static) {
        Arc::make_mut(self.0.get_or_insert_default()).push(Arc::new(listener));
    }

    /// Adds all of `others`.
    pub fn extend(&mut self, others: &Self) {
        for listener in others.iter() {
            Arc::make_mut(self.0.get_or_insert_default()).push(listener.clone());
        }
    }

    fn iter(&self) -> impl Iterator<Item = &Listener> {
        self.0.iter().flat_map(|listeners| listeners.iter())
    }
}

impl fmt::Debug for Listeners {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} listeners", self.iter().count())
    }
}

/// Where one named part sends its events. A [`Gate`](crate::gate::Gate) of your own can report
/// through one, to the same listeners, logs and counters as staunch's parts.
#[derive(Clone, Debug)]
pub struct Emitter {
    name: Arc<str>,
    listeners: Listeners,
}

impl Emitter {
    /// An emitter with no listeners of its own.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self::with(name, Listeners::default())
    }

    /// An emitter with these listeners.
    pub fn with(name: impl Into<Arc<str>>, listeners: Listeners) -> Self {
        Self { name: name.into(), listeners }
    }

    /// Adds a listener.
    pub fn listen(&mut self, listener: impl Fn(&Event) + Send + Sync + 'static) {
        self.listeners.add(listener);
    }

    /// The same listeners, under another name.
    #[must_use]
    pub fn renamed(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The part's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether anyone would hear a routine event, such as a successful attempt or a cache hit.
    /// Hot paths ask this first.
    #[inline]
    pub fn has_listeners(&self) -> bool {
        self.listeners.0.is_some()
            || ANY_EVERYWHERE.load(Relaxed)
            || tracing::level_enabled!(tracing::Level::TRACE)
    }

    /// Reports what happened.
    pub fn emit(&self, what: What) {
        self.report(what, None, None);
    }

    /// Reports what happened to the record, saga or message that an operator knows as `id`.
    pub fn emit_about(&self, what: What, id: impl fmt::Display, cause: Option<String>) {
        self.report(what, Some(id.to_string()), cause);
    }

    /// Says which kind of part this is, so that its counters exist before its first event.
    #[must_use]
    pub fn of(self, _part: Part) -> Self {
        #[cfg(feature = "metrics")]
        metrics::announce(&self.name, _part);
        self
    }

    /// Sets the gauge `staunch_{gauge}`, if metrics are being recorded.
    pub fn set_gauge(&self, _gauge: gauges::Gauge, _value: f64) {
        #[cfg(feature = "metrics")]
        metrics::set_gauge(&self.name, _gauge, _value);
    }

    /// Reports that a store did not carry out `operation`, and why.
    pub fn store_failed(&self, operation: &'static str, cause: impl fmt::Display) {
        self.report(What::StoreFailed { operation }, None, Some(cause.to_string()));
    }

    fn report(&self, what: What, id: Option<String>, cause: Option<String>) {
        let cause = cause.or_else(|| what.only_cause().map(Into::into));
        shielded(|| trace::log(&self.name, &what, id.as_deref(), cause.as_deref()));
        let everywhere = match ANY_EVERYWHERE.load(Relaxed) {
            true => EVERYWHERE.read().clone(),
            false if self.listeners.0.is_none() => return,
            false => Listeners::default(),
        };
        let event = Event { source: self.name.clone(), what, cause, id };
        for listener in self.listeners.iter().chain(everywhere.iter()) {
            shielded(|| listener(&event));
        }
    }
}

/// Keeps a panic in a listener or a `tracing` subscriber from the call, where it could lose a
/// result, or abort the process if the event came from a `Drop`. The panic hook still reports it.
fn shielded(report: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(report));
}
