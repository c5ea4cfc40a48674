//! The span and the time of a call or an attempt.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::{Level, Span, field::Empty, info_span};

use super::{Emitter, shielded};
use crate::Kind;

/// The `tracing` target of staunch's spans, which are all at the level `INFO`.
pub const SPANS: &str = "staunch::spans";

/// A call or an attempt that someone is watching. Dropping it closes its span and records its time.
#[derive(Debug)]
#[cfg_attr(not(feature = "metrics"), expect(dead_code, reason = "only metrics want the time"))]
pub struct Observed {
    /// Enter this for each poll.
    pub span: Span,
    name: Arc<str>,
    histogram: &'static str,
    began: Instant,
    outcome: &'static str,
}

impl Observed {
    /// `None` if nobody is watching, which costs two loads to find out.
    #[inline]
    pub fn call(events: &Emitter) -> Option<Box<Self>> {
        let is_watched = tracing::level_enabled!(Level::INFO);
        #[cfg(feature = "metrics")]
        let is_watched =
            is_watched || super::metrics::IS_RECORDING.load(std::sync::atomic::Ordering::Relaxed);
        is_watched.then(|| Self::watched_call(&events.name))
    }

    #[cold]
    fn watched_call(name: &Arc<str>) -> Box<Self> {
        Self::new(
            name,
            "staunch_call_duration_seconds",
            || info_span!(target: SPANS, "call", otel.name = &**name, otel.status_code = Empty, error.type = Empty),
        )
    }

    /// An attempt of this call.
    #[cold]
    pub fn attempt(&self, number: u32) -> Box<Self> {
        Self::new(&self.name, "staunch_attempt_duration_seconds", || {
            info_span!(
                target: SPANS, parent: &self.span, "attempt", number, otel.kind = "client",
                otel.status_code = Empty, error.type = Empty, http.response.status_code = Empty,
            )
        })
    }

    fn new(name: &Arc<str>, histogram: &'static str, make: impl FnOnce() -> Span) -> Box<Self> {
        let mut span = Span::none();
        shielded(|| span = make());
        Box::new(Self {
            span,
            name: name.clone(),
            histogram,
            began: Instant::now(),
            outcome: "dropped",
        })
    }

    /// Says that it succeeded.
    #[cold]
    pub fn succeeded(mut self) {
        self.outcome = "success";
    }

    /// Says that it failed. `outcome` is the name of a class, or of a reason to stop.
    #[cold]
    pub fn failed(mut self, outcome: &'static str, kind: Option<Kind>) {
        self.outcome = outcome;
        shielded(|| {
            self.span.record("otel.status_code", "error").record("error.type", outcome);
            if let Some(Kind::Status(status)) = kind {
                self.span.record("http.response.status_code", i64::from(status));
            }
        });
    }
}

impl Drop for Observed {
    fn drop(&mut self) {
        shielded(|| self.span = Span::none());
        #[cfg(feature = "metrics")]
        shielded(|| {
            super::metrics::record_time(
                &self.name,
                self.histogram,
                self.outcome,
                self.began.elapsed(),
            )
        });
    }
}
