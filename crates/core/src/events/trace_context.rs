//! Carrying a trace through a store, to work that another process may do.

use std::sync::OnceLock;

use tracing::Span;

use super::shielded;

/// A W3C `traceparent` takes 55 bytes, and its `tracestate` up to 512.
const MOST_BYTES: usize = 1024;

static CARRIER: OnceLock<Carrier> = OnceLock::new();

struct Carrier {
    save: fn() -> Option<String>,
    restore: fn(&Span, &str),
}

/// Lets traces follow an outbox's messages and sagas into whichever process does their work.
///
/// `save` gives the current trace's context, such as its `traceparent`, which is stored with the
/// work. `restore` makes that the parent of the work's span. Only the first call has any effect.
pub fn carry_traces(save: fn() -> Option<String>, restore: fn(&Span, &str)) {
    CARRIER.get_or_init(|| Carrier { save, restore });
}

/// How a store uses what [`carry_traces`] was given.
#[derive(Debug)]
pub struct TraceContext;

impl TraceContext {
    /// The text to store, if there is any that a store can hold.
    pub fn save() -> Option<String> {
        let (carrier, mut saved) = (CARRIER.get()?, None);
        shielded(|| saved = (carrier.save)());
        saved.filter(|text| text.len() <= MOST_BYTES && !text.contains('\0'))
    }

    /// Puts `span`, which has not been entered yet, in the trace that was stored.
    pub fn restore(span: &Span, saved: Option<&str>) {
        if let Some((carrier, saved)) = CARRIER.get().zip(saved) {
            shielded(|| (carrier.restore)(span, saved));
        }
    }
}
