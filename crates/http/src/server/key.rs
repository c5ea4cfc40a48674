//! The `Idempotency-Key` header, on the server.

use std::{
    any::Any,
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use http::{Request, request::Parts};
use staunch_core::{BoxError, NestedCalls};
use staunch_idempotency::{Doubt, Idempotency, Recovery, codec::Codec};
use tower_layer::Layer;
use tower_service::Service;

use super::{
    Protocol, StoredResponse, hooks,
    identify::Keyed,
    pass_on,
    settings::Settings,
    stored::{Answer, Answers},
};
use crate::headers::IDEMPOTENCY_KEY;

const MIB: usize = 1 << 20;

/// Runs each request that has an `Idempotency-Key` at most once, and replays its response.
///
/// It follows the IETF draft "The Idempotency-Key HTTP Header Field". The handler finishes, and its
/// response is stored, even if the client goes away. A replay skips the handler and its extractors,
/// so authentication and rate limits go outside this layer.
///
/// A failure (5xx, 408 or 429) is no result: it leaves the key in doubt, until a
/// [`recover`](Self::recover) hook or an operator settles it. The layer serves gRPC's unary methods
/// too, with the key in the metadata `idempotency-key`.
///
/// ```
/// use axum::{Router, routing::post};
/// use staunch::{http::IdempotencyKeyLayer, idempotency::{Idempotency, MemoryStore}};
///
/// # #[derive(Clone)] struct Account(String);
/// # async fn charge() {}
/// let charges = Idempotency::new("charge", MemoryStore::new());
/// let once = IdempotencyKeyLayer::new(charges, |request| {
///     Some(request.extensions.get::<Account>()?.0.clone())
/// });
/// let app: Router = Router::new().route("/charges", post(charge)).layer(once);
/// ```
#[derive(Clone)]
#[must_use]
pub struct IdempotencyKeyLayer(Arc<Settings>);

impl IdempotencyKeyLayer {
    /// `caller` names the account behind a request, so that no one reads another's response. Give
    /// an ID that outlasts a session, of up to 256 bytes, and never a credential.
    pub fn new(
        idempotency: Idempotency,
        caller: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Settings {
            idempotency,
            caller: Arc::new(caller),
            codec: Answers::default(),
            hook: None,
            hook_type: None,
            clashes: Arc::default(),
            in_steps: false,
            reconciler: Arc::default(),
            required: false,
            waits: false,
            all_or_nothing: false,
            reruns: false,
            max_request_size: 2 * MIB,
            max_response_size: 2 * MIB,
        }))
    }

    /// Answers 400 to a request with no key, unless its method is safe. By default it passes.
    pub fn required(self) -> Self {
        self.set(|settings| settings.required = true)
    }

    /// Makes a duplicate wait for the first request's response. By default it gets 409 at once.
    pub fn wait(self) -> Self {
        self.set(|settings| settings.waits = true)
    }

    /// Says that each handler is one call or one transaction, so that a failure with no possible
    /// effect frees the key: a staunch error that had none, a 429, or a 503 with `Retry-After`.
    pub fn all_or_nothing(self) -> Self {
        self.set(|settings| settings.all_or_nothing = true)
    }

    /// Says that running a handler again does no harm, as when it passes
    /// [`downstream_key`](staunch_idempotency::Claim::downstream_key) to whatever has the effect. A request in doubt then runs again.
    pub fn safe_to_rerun(self) -> Self {
        self.set(|settings| settings.reruns = true)
    }

    /// Settles each request in doubt by asking the system of record. The hook gives the response
    /// that the request should have had, or says that it never happened.
    ///
    /// The layer asks in the background for as long as it is in use, as
    /// [`reconcile`](staunch_idempotency::Call::reconcile) does, and also when a duplicate comes.
    /// The hook gets every doubt of the layer's `Idempotency`, so a layer with another hook, or with
    /// none, needs an `Idempotency` of another name.
    pub fn recover<F>(self, hook: impl Fn(Doubt) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Recovery<StoredResponse>> + Send + 'static,
    {
        let answer = |recovery| match recovery {
            Recovery::Found(response) => {
                Answer::replay(response).map_or(Recovery::Unknown, Recovery::Found)
            }
            Recovery::NeverHappened => Recovery::NeverHappened,
            Recovery::Unknown => Recovery::Unknown,
        };
        self.set(|settings| {
            let clashes = settings.clashes.clone();
            settings.hook_type = Some(hook.type_id());
            settings.hook = Some(Arc::new(move |doubt| match clashes.load(Relaxed) {
                true => std::future::ready(Recovery::Unknown).boxed(),
                false => hook(doubt).map(answer).boxed(),
            }));
        })
    }

    /// Lets handlers run in [steps](staunch_idempotency::Claim::key_for_steps). One that does is run
    /// again by a retry.
    pub fn in_steps(self) -> Self {
        self.set(|settings| settings.in_steps = true)
    }

    /// Stores responses in another form, such as an encrypted one.
    pub fn codec(self, codec: impl Codec<StoredResponse> + Send + Sync + 'static) -> Self {
        self.set(|settings| settings.codec = Answers(Some(Arc::new(codec))))
    }

    /// The largest body of a request with a key. A larger one gets 413. The default is 2 MiB.
    pub fn max_request_size(self, bytes: usize) -> Self {
        self.set(|settings| settings.max_request_size = bytes)
    }

    /// The largest response body that is stored. The default is 2 MiB. The `Idempotency`'s own
    /// `max_result_size` holds too.
    pub fn max_response_size(self, bytes: usize) -> Self {
        self.set(|settings| settings.max_response_size = bytes)
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        let settings = Arc::make_mut(&mut self.0);
        change(settings);
        settings.reconciler = Arc::default();
        self
    }
}

impl fmt::Debug for IdempotencyKeyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IdempotencyKeyLayer").field(&self.0.idempotency).finish()
    }
}

impl<S> Layer<S> for IdempotencyKeyLayer {
    type Service = IdempotencyKeyService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        hooks::register(&self.0);
        if tokio::runtime::Handle::try_current().is_ok() {
            self.0.keep_reconciling();
        }
        IdempotencyKeyService { inner, layer: self.clone() }
    }
}

/// The service of [`IdempotencyKeyLayer`].
#[derive(Clone, Debug)]
pub struct IdempotencyKeyService<S> {
    inner: S,
    layer: IdempotencyKeyLayer,
}

impl<S, In, Out> Service<Request<In>> for IdempotencyKeyService<S>
where
    S: Service<Request<Body>, Response = http::Response<Out>, Error: Send, Future: Send>,
    S: Clone + Send + 'static,
    In: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let request = request.map(Body::new);
        let wanted = self.layer.0.required || request.headers().contains_key(IDEMPOTENCY_KEY);
        if !wanted || request.method().is_safe() || request.extensions().get::<Keyed>().is_some() {
            return Box::pin(NestedCalls::observe(self.inner.call(request)).map(
                |(response, nested)| {
                    let mut response = response?.map(Body::new);
                    pass_on(nested, &mut response);
                    Ok(response)
                },
            ));
        }
        let (settings, mut ready) =
            (self.layer.0.clone(), staunch_core::internal::take_ready(&mut self.inner));
        let handler = move |request| ready.call(request).map_ok(|response| response.map(Body::new));
        Box::pin(async move {
            settings.keep_reconciling();
            let protocol = Protocol::of(request.headers());
            let answer = match settings.identify(request).await {
                Ok((key, request)) => settings.run_once(&key, request, handler).await?,
                Err(problem) => Err(problem),
            };
            Ok(answer.unwrap_or_else(|problem| protocol.refuse(problem)))
        })
    }
}

impl Settings {
    fn keep_reconciling(&self) {
        let Some(hook) = &self.hook else { return };
        self.reconciler.keep_running(|| {
            let hook = hook.clone();
            let call = self.idempotency.recover(move |doubt| hook(doubt)).codec(self.codec.clone());
            call.reconcile().map(|never| match never {})
        });
    }
}
