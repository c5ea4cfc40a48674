//! Idempotency as tower middleware.

use std::{
    fmt,
    future::{Ready, poll_fn, ready},
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use staunch_core::{ByClass, Class, Classifier, Error as Flat, Failure, Kind};
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    Call, Claim, Doubt, Error, Idempotency, Key, KeyError, NoRecovery, Recovery,
    admission::{Admission, OnDoubt, admit},
    call::detach,
    codec::{Codec, Serde},
};

/// Runs each request at most once, and gives duplicates the first response.
///
/// The request runs [detached](Call::run_detached): it finishes and is recorded even if its caller
/// times out, so the retry gets the first response. The service below can reach its record through
/// [`Claim::current`].
///
/// It takes and gives the flat `staunch::Error`, so `LiftLayer` goes at the bottom of the stack.
/// Its own refusals are `Stop::Idempotency`.
///
/// ```
/// use staunch::LiftLayer;
/// use staunch::idempotency::{Idempotency, IdempotencyLayer, Key, MemoryStore};
/// use tower::{ServiceBuilder, ServiceExt};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let charges = Idempotency::new("charge", MemoryStore::new());
/// let key = |(order, cents): &(String, u32)| Key::once_per_id(order, cents);
/// let service = ServiceBuilder::new()
///     .layer(IdempotencyLayer::new(charges, key).all_or_nothing())
///     .layer(LiftLayer::new())
///     .service_fn(|_| async { std::io::Result::Ok(rand::random::<u64>()) });
///
/// let first = service.clone().oneshot(("order-17".into(), 250)).await?;
/// assert_eq!(service.oneshot(("order-17".into(), 250)).await?, first);
/// # Ok(()) }
/// ```
#[must_use]
pub struct IdempotencyLayer<K, J = ByClass, R = NoRecovery, C = Serde> {
    key: Arc<K>,
    call: Call<Arc<J>, Arc<R>, C>,
}

impl<K> IdempotencyLayer<K> {
    /// `key` gives each request's key.
    pub fn new<Request>(idempotency: Idempotency, key: K) -> Self
    where
        K: Fn(&Request) -> Result<Key, KeyError>,
    {
        let call = Call::new(idempotency, Arc::new(ByClass));
        Self { key: Arc::new(key), call: call.with_hook(OnDoubt::Refuse, Arc::new(NoRecovery)) }
    }
}

impl<K, J, R, C> IdempotencyLayer<K, J, R, C> {
    /// Says that the service is one call or one transaction, so that an error that cannot have
    /// taken effect, such as an open breaker below, frees the key. Without this, every error
    /// leaves its record in doubt.
    pub fn all_or_nothing(mut self) -> Self {
        self.call.options.all_or_nothing = true;
        self
    }

    /// See [`Call::in_steps`].
    pub fn in_steps(self) -> Self {
        Self { key: self.key, call: self.call.in_steps() }
    }

    /// See [`Call::no_wait`].
    pub fn no_wait(self) -> Self {
        Self { key: self.key, call: self.call.no_wait() }
    }

    /// See [`Call::classify`]. The classifier sees a `Result<Response, staunch::Error<E>>`, and
    /// cannot take away the doubt that such an error carries.
    pub fn classify<L>(self, classifier: L) -> IdempotencyLayer<K, L, R, C> {
        IdempotencyLayer { key: self.key, call: self.call.with_classifier(Arc::new(classifier)) }
    }

    /// See [`Call::recover`]. This hook also sees the duplicate request.
    pub fn recover<Request, H, F>(self, hook: H) -> IdempotencyLayer<K, J, H, C>
    where
        K: Fn(&Request) -> Result<Key, KeyError>,
        H: Fn(&Request, Doubt) -> F,
    {
        IdempotencyLayer {
            key: self.key,
            call: self.call.with_hook(OnDoubt::Recover, Arc::new(hook)),
        }
    }

    /// See [`Call::safe_to_rerun`].
    pub fn safe_to_rerun(self) -> IdempotencyLayer<K, J, NoRecovery, C> {
        let call = self.call.with_hook(OnDoubt::Rerun, Arc::new(NoRecovery));
        IdempotencyLayer { key: self.key, call }
    }

    /// See [`Call::codec`].
    pub fn codec<D>(self, codec: D) -> IdempotencyLayer<K, J, R, D> {
        IdempotencyLayer { key: self.key, call: self.call.codec(codec) }
    }
}

impl<K, J, R, C: Clone> Clone for IdempotencyLayer<K, J, R, C> {
    fn clone(&self) -> Self {
        Self { key: self.key.clone(), call: self.call.clone() }
    }
}

impl<K, J, R, C> fmt::Debug for IdempotencyLayer<K, J, R, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IdempotencyLayer").field(&self.call.idempotency).finish()
    }
}

impl<S, K, J, R, C: Clone> Layer<S> for IdempotencyLayer<K, J, R, C> {
    type Service = IdempotencyService<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        IdempotencyService { inner, layer: self.clone() }
    }
}

/// A hook for [`IdempotencyLayer::recover`]: any `Fn(&Request, Doubt)` that returns a future of a
/// [`Recovery`].
pub trait RecoverRequest<Request, T> {
    /// The answer to come.
    type Future: Future<Output = Recovery<T>>;

    /// Asks the system of record.
    fn recover_request(&self, request: &Request, doubt: Doubt) -> Self::Future;
}

impl<Request, T, H, F> RecoverRequest<Request, T> for H
where
    H: Fn(&Request, Doubt) -> F,
    F: Future<Output = Recovery<T>>,
{
    type Future = F;

    fn recover_request(&self, request: &Request, doubt: Doubt) -> F {
        self(request, doubt)
    }
}

impl<Request, T> RecoverRequest<Request, T> for NoRecovery {
    type Future = Ready<Recovery<T>>;

    fn recover_request(&self, _: &Request, _: Doubt) -> Self::Future {
        ready(Recovery::Unknown)
    }
}

/// The flat error knows about earlier attempts, which a class alone does not.
struct KeepingDoubt<J>(Arc<J>);

impl<T, E, J: Classifier<T, Flat<E>>> Classifier<T, Flat<E>> for KeepingDoubt<J> {
    fn classify(&self, result: &Result<T, Flat<E>>) -> Option<Failure> {
        match result {
            Err(error) if error.may_have_taken_effect() => Some(Class::Uncertain.into()),
            _ => self.0.classify(result),
        }
    }

    fn kind(&self, result: &Result<T, Flat<E>>) -> Option<Kind> {
        self.0.kind(result)
    }
}

/// The service of [`IdempotencyLayer`].
#[derive(Clone, Debug)]
pub struct IdempotencyService<S, L> {
    inner: S,
    layer: L,
}

impl<S, Request, E, K, J, R, C> Service<Request>
    for IdempotencyService<S, IdempotencyLayer<K, J, R, C>>
where
    S: Service<Request, Error = Flat<E>, Future: Send, Response: Send> + Clone + Send + 'static,
    S::Future: 'static,
    S::Response: 'static,
    Request: Send + 'static,
    E: Send + 'static,
    K: Fn(&Request) -> Result<Key, KeyError>,
    J: Classifier<S::Response, Flat<E>> + Send + Sync + 'static,
    R: RecoverRequest<Request, S::Response, Future: Send + 'static> + Send + Sync + 'static,
    C: Codec<S::Response> + Clone + Send + Sync + 'static,
{
    type Response = S::Response;
    type Error = Flat<E>;
    type Future = BoxFuture<'static, Result<S::Response, Flat<E>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let mut inner = staunch_core::internal::take_ready(&mut self.inner);
        let key = (self.layer.key)(&request);
        let Call { idempotency, options, classifier, hook, codec } = self.layer.call.clone();
        let run = async move {
            let key = key?;
            // Borrowed as `&mut`, so that requests need not be `Sync`.
            let borrowed = &mut request;
            let hook = move |doubt| hook.recover_request(borrowed, doubt);
            // A duplicate that waited on a ready service would keep its place in any limit below.
            let unready = || inner = inner.clone();
            let owner = match admit(idempotency, &key, options, hook, &codec, unready)
                .await
                .map_err(Error::widen)?
            {
                Admission::Owner(owner) => owner,
                Admission::Answered(outcome) => return Ok(outcome),
            };
            let work = move |claim: Claim| async move {
                poll_fn(|cx| inner.poll_ready(cx))
                    .await
                    .inspect_err(|_| claim.nothing_happened())?;
                inner.call(request).await
            };
            detach(owner, work, KeepingDoubt(classifier), options.all_or_nothing, codec).await
        };
        Box::pin(async { run.await.map(|outcome| outcome.value).map_err(Error::flatten) })
    }
}
