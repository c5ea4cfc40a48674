//! Seeded fault injection.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tower_layer::Layer;
use tower_service::Service;

use crate::{Class, Classify};

/// An injected error. The call's own error type must be `From<Fault>`, as `io::Error`,
/// `anyhow::Error` and boxed errors are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The work never ran.
    #[error("injected fault: the connection was refused")]
    Refused,
    /// The work ran, and its result was thrown away.
    #[error("injected fault: the reply was lost")]
    ReplyLost,
}

impl Classify for Fault {
    fn class(&self) -> Class {
        match self {
            Self::Refused => Class::Transient,
            Self::ReplyLost => Class::Uncertain,
        }
    }
}

impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Refused => Self::new(io::ErrorKind::ConnectionRefused, fault),
            Fault::ReplyLost => Self::new(io::ErrorKind::ConnectionReset, fault),
        }
    }
}

/// Makes a share of calls go wrong, the same way for the same seed and order of calls.
///
/// It wraps closures, and is a tower layer to put next to the service. Each share is from 0 to 1,
/// and is drawn on its own; of those drawn, a hang beats an error, and an error a lost reply.
/// Clones draw from one sequence.
#[derive(Clone, Debug)]
#[must_use]
pub struct Faults {
    rng: Arc<Mutex<Xoshiro256PlusPlus>>,
    errors: f64,
    delays: (f64, Duration),
    hangs: f64,
    lost_replies: f64,
}

impl Faults {
    /// No faults yet.
    pub fn new(seed: u64) -> Self {
        let rng = Arc::new(Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed)));
        Self { rng, errors: 0.0, delays: (0.0, Duration::ZERO), hangs: 0.0, lost_replies: 0.0 }
    }

    /// This share of calls fails with [`Fault::Refused`], without running.
    pub fn errors(self, share: f64) -> Self {
        Self { errors: share, ..self }
    }

    /// This share of calls first waits for `delay`.
    pub fn delays(self, share: f64, delay: Duration) -> Self {
        Self { delays: (share, delay), ..self }
    }

    /// This share of calls never runs and never ends.
    pub fn hangs(self, share: f64) -> Self {
        Self { hangs: share, ..self }
    }

    /// This share of calls runs, and then fails with [`Fault::ReplyLost`].
    pub fn lost_replies(self, share: f64) -> Self {
        Self { lost_replies: share, ..self }
    }

    /// Runs `work` with the faults that are drawn now.
    pub fn call<T, E, F, W>(&self, work: W) -> impl Future<Output = Result<T, E>> + use<T, E, F, W>
    where
        W: FnOnce() -> F,
        F: Future<Output = Result<T, E>>,
        E: From<Fault>,
    {
        let (mut rng, (delays, delay)) = (self.rng.lock(), self.delays);
        let shares = [delays, self.hangs, self.errors, self.lost_replies];
        let [delayed, hangs, refused, lost] = shares.map(|share| rng.random::<f64>() < share);
        async move {
            if delayed {
                tokio::time::sleep(delay).await;
            }
            if hangs {
                std::future::pending::<()>().await;
            }
            if refused {
                return Err(Fault::Refused.into());
            }
            let result = work().await;
            if lost { Err(Fault::ReplyLost.into()) } else { result }
        }
    }
}

impl<S> Layer<S> for Faults {
    type Service = FaultService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        FaultService { inner, faults: self.clone() }
    }
}

/// The service of [`Faults`] as a layer.
#[derive(Clone, Debug)]
pub struct FaultService<S> {
    inner: S,
    faults: Faults,
}

impl<R: Send + 'static, S> Service<R> for FaultService<S>
where
    S: Service<R, Error: From<Fault>, Future: Send> + Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let mut ready = crate::lift::take_ready(&mut self.inner);
        Box::pin(self.faults.call(move || ready.call(request)))
    }
}
