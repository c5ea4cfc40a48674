//! A policy as tower middleware.

use std::task::{Context, Poll};

use staunch_core::{ByClass, ByError, Class, Classifier, Error, WithText};
use staunch_retry::layer::{Cloned, CopiedBy, IdempotentWhen, Requests, RetryLayer, SendFuture};
use tower_layer::Layer;
use tower_service::Service;

use crate::{Policy, PolicyGates};

/// A [`Policy`] as tower middleware. It turns the service's error `E` into [`Error<E>`].
///
/// Its methods choose its type parameters: `C` classes results, and `Q` knows about requests.
///
/// ```
/// use staunch::{Policy, PolicyLayer};
///
/// let stock = tower::ServiceBuilder::new()
///     .layer(PolicyLayer::new(Policy::standard("stock")).idempotent())
///     .service_fn(|item: u32| async move { std::io::Result::Ok(item) });
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PolicyLayer<C = ByClass, Q = Cloned>(RetryLayer<C, Q, PolicyGates>);

impl PolicyLayer {
    /// Every service that this layer makes shares the state of `policy`.
    pub fn new(policy: Policy) -> Self {
        Self(policy.engine.into())
    }
}

impl<C, Q> PolicyLayer<C, Q> {
    /// Says that every request is safe to run twice. Failures that may have taken effect are then
    /// retried too, and requests can be hedged.
    pub fn idempotent(self) -> Self {
        Self(self.0.idempotent())
    }

    /// Says which requests are safe to run twice.
    pub fn idempotent_when<R, F: Fn(&R) -> bool>(
        self,
        is_idempotent: F,
    ) -> PolicyLayer<C, IdempotentWhen<Q, F>> {
        PolicyLayer(self.0.idempotent_when(is_idempotent))
    }

    /// Classes whole results, so that an `Ok` can be a failure. If the attempts end on such an
    /// `Ok`, the caller gets it.
    pub fn classify<D>(self, classifier: D) -> PolicyLayer<D, Q> {
        PolicyLayer(self.0.classify(classifier))
    }

    /// Classes the service's errors with a function.
    pub fn classify_err<E, F: Fn(&E) -> Class>(self, classify: F) -> PolicyLayer<ByError<F>, Q> {
        self.classify(ByError(classify))
    }

    /// Puts each error's own text in its retry's event. Call this after choosing the classifier.
    pub fn log_error_text(self) -> PolicyLayer<WithText<C>, Q> {
        PolicyLayer(self.0.log_error_text())
    }

    /// For use above other staunch layers: takes their [`Error<E>`] and gives the same, so that
    /// errors do not nest.
    pub fn stacked(self) -> RetryLayer<C, Q, PolicyGates> {
        self.0
    }
}

impl<C> PolicyLayer<C> {
    /// For requests that are not `Clone`. One for which `copy` gives `None` is sent once.
    pub fn copy_with<R, F: Fn(&R) -> Option<R>>(self, copy: F) -> PolicyLayer<C, CopiedBy<F>> {
        PolicyLayer(self.0.copy_with(copy))
    }
}

impl<S, C: Clone, Q: Clone> Layer<S> for PolicyLayer<C, Q> {
    type Service = PolicyService<S, C, Q>;

    fn layer(&self, inner: S) -> Self::Service {
        PolicyService { inner, layer: self.clone() }
    }
}

/// The service of [`PolicyLayer`]. It is always ready: each request waits for its own clone of `S`.
#[derive(Clone, Debug)]
pub struct PolicyService<S, C = ByClass, Q = Cloned> {
    inner: S,
    layer: PolicyLayer<C, Q>,
}

/// The future of [`PolicyService`].
pub type PolicyFuture<S, R, C = ByClass, Q = Cloned> = SendFuture<S, R, C, Q, PolicyGates>;

impl<R, S, C, Q> Service<R> for PolicyService<S, C, Q>
where
    S: Service<R> + Clone,
    C: Classifier<S::Response, S::Error> + Clone,
    Q: Requests<R>,
{
    type Response = S::Response;
    type Error = Error<S::Error>;
    type Future = PolicyFuture<S, R, C, Q>;

    #[inline]
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        self.layer.0.send(self.inner.clone(), request)
    }
}
