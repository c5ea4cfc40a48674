//! The `Idempotency-Key` header, on the server.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    body::Body,
    extract::OriginalUri,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{TryFutureExt, future::BoxFuture};
use http::{Request, StatusCode, request::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use staunch_core::{BoxError, Deadline, problem::EFFECT};
use staunch_idempotency::{Claim, Error, Fingerprint, Idempotency, Key};
use tower_layer::Layer;
use tower_service::Service;

use super::{
    media_type,
    stored::{Answer, Answers},
};
use crate::{
    NothingHappened, Problem,
    headers::{IDEMPOTENCY_KEY, parse_idempotency_key, retry_after},
};

const MIB: usize = 1 << 20;
/// The longest that a request's body may take to arrive.
const UPLOAD_TIME: Duration = Duration::from_secs(120);

/// Runs each request that has an `Idempotency-Key` at most once, and replays its response.
///
/// It follows the IETF draft "The Idempotency-Key HTTP Header Field". The handler finishes, and its
/// response is stored, even if the client goes away. A replay skips the handler and its extractors,
/// so authentication and rate limits go outside this layer.
#[derive(Clone)]
#[must_use]
pub struct IdempotencyKeyLayer(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    idempotency: Idempotency,
    caller: Arc<Caller>,
    required: bool,
    waits: bool,
    all_or_nothing: bool,
    reruns: bool,
    max_request_size: usize,
    max_response_size: usize,
}

type Caller = dyn Fn(&Parts) -> Option<String> + Send + Sync;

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

    /// Says that each handler is one call or one transaction, so that a 425, a 429, or a 503 with
    /// `Retry-After` means that nothing happened. Such a response frees the key.
    pub fn all_or_nothing(self) -> Self {
        self.set(|settings| settings.all_or_nothing = true)
    }

    /// Says that running a handler again does no harm, as when it passes
    /// [`Claim::downstream_key`] to whatever has the effect. A request in doubt then runs again.
    pub fn safe_to_rerun(self) -> Self {
        self.set(|settings| settings.reruns = true)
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
        change(Arc::make_mut(&mut self.0));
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
            return Box::pin(self.inner.call(request).map_ok(|response| response.map(Body::new)));
        }
        let (settings, mut ready) =
            (self.layer.0.clone(), staunch_core::internal::take_ready(&mut self.inner));
        let handler = move |request| ready.call(request).map_ok(|response| response.map(Body::new));
        Box::pin(async move {
            match settings.identify(request).await {
                Ok((key, request)) => settings.run_once(&key, request, handler).await,
                Err(problem) => Ok(problem.into_response()),
            }
        })
    }
}

/// Marks a request whose key an outer layer has claimed, so that an inner one does not wait for it.
#[derive(Clone, Copy)]
struct Keyed;

/// Why a handler's run gave nothing to store.
enum Unstored<E> {
    NothingHappened(Response),
    ServiceFailed(E),
}

impl Settings {
    /// Finds the request's key, which takes reading its body.
    async fn identify(&self, request: Request<Body>) -> Result<(Key, Request<Body>), Problem> {
        let invalid = |name, why| Problem::new(StatusCode::BAD_REQUEST, name, why);
        let (mut head, body) = request.into_parts();
        head.extensions.insert(Keyed);
        let mut keys = head.headers.get_all(IDEMPOTENCY_KEY).iter();
        let id = match (keys.next(), keys.next()) {
            (None, _) => {
                return Err(invalid("missing_key", "this request needs an Idempotency-Key"));
            }
            (Some(key), None) => parse_idempotency_key(key.as_bytes()),
            _ => Err("the request has more than one Idempotency-Key"),
        };
        let id = id.map_err(|why| invalid("invalid_key", why))?;
        let caller = (self.caller)(&head).filter(|caller| !caller.is_empty()).ok_or_else(|| {
            let why = "an Idempotency-Key is accepted only from an identified caller";
            Problem::new(StatusCode::UNAUTHORIZED, "unknown_caller", why)
        })?;

        let body = self.read(body).await?;
        let key = Key::once_per_id_with(id, fingerprint(&head, &body)).map_err(misconfigured)?;
        Ok((key.scope(caller), Request::from_parts(head, body.into())))
    }

    async fn read(&self, body: Body) -> Result<Bytes, Problem> {
        let limit = self.max_request_size;
        let too_large = || {
            let why = format!("the request's body is over the limit of {limit} bytes");
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", why)
        };
        if http_body::Body::size_hint(&body).lower() > limit as u64 {
            return Err(too_large());
        }
        match Deadline::after(UPLOAD_TIME).run(Limited::new(body, limit).collect()).await {
            Ok(Ok(whole)) => Ok(whole.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
            Ok(Err(_)) => {
                Err(Problem::new(StatusCode::BAD_REQUEST, "broken_body", "the body was cut off"))
            }
            Err(_) => Err(Problem::new(
                StatusCode::REQUEST_TIMEOUT,
                "slow_body",
                "the body came too slowly",
            )),
        }
    }

    async fn run_once<E: Send + 'static, F>(
        &self,
        key: &Key,
        request: Request<Body>,
        handler: impl FnOnce(Request<Body>) -> F + Send + 'static,
    ) -> Result<Response, E>
    where
        F: Future<Output = Result<Response, E>> + Send,
    {
        let Self { all_or_nothing, max_response_size, .. } = *self;
        let work = move |claim: Claim| async move {
            let mut response = handler(request).await.map_err(Unstored::ServiceFailed)?;
            let marked = response.extensions().get::<NothingHappened>().is_some();
            if marked || (all_or_nothing && means_not_processed(&response)) {
                claim.nothing_happened();
                response.headers_mut().remove(EFFECT);
                return Err(Unstored::NothingHappened(response));
            }
            Ok(Answer::read(response, max_response_size).await)
        };
        let call = self.idempotency.call().codec(Answers);
        let call = if self.waits { call } else { call.no_wait() };
        let call = if self.reruns { call.safe_to_rerun() } else { call };
        let problem = match call.run_detached(key, work).await {
            Ok(outcome) => return Ok(outcome.value.into_response()),
            Err(Error::Failed { error: Unstored::NothingHappened(response), .. }) => {
                return Ok(response);
            }
            Err(Error::Failed { error: Unstored::ServiceFailed(error), .. }) => return Err(error),
            Err(Error::Key(why)) => misconfigured(why),
            Err(Error::Setting(why)) => misconfigured(why),
            Err(refusal) => Problem::from(refusal).before_any_effect(),
        };
        Ok(problem.into_response())
    }
}

fn misconfigured(why: impl fmt::Display) -> Problem {
    Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "misconfigured", why.to_string())
}

/// Not 408, which timeout middleware sends after cutting a handler off.
fn means_not_processed(response: &Response) -> bool {
    match response.status() {
        StatusCode::TOO_EARLY | StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::SERVICE_UNAVAILABLE => retry_after(response.headers()).is_some(),
        _ => false,
    }
}

/// Stored records depend on this: see docs/stored-formats.md.
fn fingerprint(head: &Parts, body: &[u8]) -> Fingerprint {
    let is_json = media_type(&head.headers)
        .is_some_and(|it| it == "application/json" || it.ends_with("+json"));
    let canonical = is_json.then(|| Fingerprint::of_json(body).ok()).flatten();
    let body = canonical.unwrap_or_else(|| Fingerprint::of_bytes(body));
    // A nested router sees the path without its prefix.
    let uri = head.extensions.get::<OriginalUri>().map_or(&head.uri, |original| &original.0);
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    Fingerprint::of_bytes(format!("{} {target} {body}", head.method))
}
