//! Running a handler at most once, and leaving its record true to how it ended.

use std::{future::poll_fn, pin::pin};

use axum::{
    body::Body,
    extract::{MatchedPath, OriginalUri},
    response::Response,
};
use http::{HeaderMap, HeaderValue, Request, StatusCode, header};
use staunch_core::{
    Class, Classifier, Failure, Kind, NestedCalls, integrations::EFFECT, nested::Sign,
};
use staunch_idempotency::{Claim, Error, Key, Status, codec::Codec};

use super::{
    ending::{Routing, Run, problem},
    pass_on,
    settings::Settings,
    stored::{Answer, Answers},
};
use crate::{Problem, headers::grpc_error};

/// Why a handler's run gave no result to store.
enum NoResult<E> {
    /// It goes to the client. `may_run_again` is whether a retry would run the handler.
    Response {
        response: Response,
        may_run_again: bool,
    },
    ServiceFailed(E),
}

impl Settings {
    /// The inner error is a refusal by this layer.
    pub(super) async fn run_once<E: Send + 'static, F>(
        &self,
        key: &Key,
        request: Request<Body>,
        handler: impl FnOnce(Request<Body>) -> F + Send + 'static,
    ) -> Result<Result<Response, Problem>, E>
    where
        F: Future<Output = Result<Response, E>> + Send,
    {
        let Self { all_or_nothing, reruns, max_response_size, .. } = *self;
        let codec = self.codec.clone();
        let work = move |claim: Claim| async move {
            let (response, run) = watch(request, handler).await;
            let mut response = response.map_err(NoResult::ServiceFailed)?;
            pass_on(run.nested, &mut response);
            let may_run_again = reruns || claim.is_in_steps();
            if run.had_no_effect(&response, all_or_nothing) {
                claim.nothing_happened();
                return Err(NoResult::Response { response, may_run_again });
            }
            if problem(&response)
                .and_then(Problem::failure)
                .is_some_and(|it| it.may_have_taken_effect)
            {
                Sign::Acted.report();
            }
            let answer = Answer::read(response, max_response_size).await;
            if !answer.is_failure() {
                return Ok(answer);
            }
            keep_for_duplicates(&claim, &codec, &answer);
            Err(NoResult::Response { response: answer.into_response(), may_run_again })
        };
        let call = self.idempotency.call().classify(Failures).codec(self.codec.clone());
        let call = if self.in_steps { call.in_steps() } else { call };
        let call = if self.waits { call } else { call.no_wait() };
        let outcome = match (&self.hook, self.reruns) {
            (Some(hook), false) => {
                Box::pin(call.recover(|doubt| hook(doubt)).run_detached(key, work)).await
            }
            (_, true) => call.safe_to_rerun().run_detached(key, work).await,
            (None, false) => call.run_detached(key, work).await,
        };
        Ok(match outcome {
            Ok(outcome) => Ok(outcome.value.into_response()),
            Err(Error::Failed { error, in_doubt, .. }) => match error {
                NoResult::ServiceFailed(error) => return Err(error),
                NoResult::Response { mut response, may_run_again } => {
                    match (in_doubt, may_run_again) {
                        (false, _) => _ = response.headers_mut().remove(EFFECT),
                        (true, true) => {
                            _ = response
                                .headers_mut()
                                .insert(EFFECT, HeaderValue::from_static("unknown"))
                        }
                        (true, false) => mark_in_doubt(response.headers_mut()),
                    }
                    Ok(response)
                }
            },
            Err(Error::InDoubt) => {
                Box::pin(self.kept_failure(key)).await.ok_or_else(|| refusal(Error::<()>::InDoubt))
            }
            Err(other) => Err(refusal(other)),
        })
    }

    /// The response that the request in doubt got, if it was kept.
    async fn kept_failure(&self, key: &Key) -> Option<Response> {
        let Status::InDoubt(doubt) = self.idempotency.inspect(key).await.ok()??.status else {
            return None;
        };
        let mut response = self.codec.decode(doubt.reply()?.clone()).ok()?.into_response();
        mark_in_doubt(response.headers_mut());
        Some(response)
    }
}

/// Runs the handler, and notes what can be seen of its run.
async fn watch<F: Future>(
    request: Request<Body>,
    handler: impl FnOnce(Request<Body>) -> F,
) -> (F::Output, Run) {
    let extensions = request.extensions();
    let routing = match (extensions.get::<OriginalUri>(), extensions.get::<MatchedPath>()) {
        (_, Some(_)) => Routing::MatchedPath,
        (Some(_), None) => Routing::MatchedNothing,
        (None, None) => Routing::Unknown,
    };
    let mut run = Run { nested: NestedCalls::default(), routing, was_instant: true };
    let mut handling = pin!(async { handler(request).await });
    let output = poll_fn(|cx| {
        let polled = run.nested.watch(|| handling.as_mut().poll(cx));
        run.was_instant &= polled.is_ready();
        polled
    });
    (output.await, run)
}

fn keep_for_duplicates(claim: &Claim, codec: &Answers, failure: &Answer) {
    if let Ok(reply) = codec.encode(failure) {
        claim.keep_reply(reply);
    }
}

/// A retry would only get the same again, so nothing may invite one.
fn mark_in_doubt(headers: &mut HeaderMap) {
    for hint in [header::RETRY_AFTER.as_str(), "retry-after-ms", "grpc-retry-pushback-ms"] {
        headers.remove(hint);
    }
    // UNAVAILABLE becomes UNKNOWN.
    if grpc_error(headers) == Some(14) {
        headers.insert("grpc-status", 2.into());
    }
    headers.insert(EFFECT, HeaderValue::from_static("in-doubt"));
}

pub(super) fn refusal<E>(error: Error<E>) -> Problem {
    let misconfigured = |why| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "misconfigured", why);
    match error {
        // The key itself has been checked, so this is about the caller's ID or the layer's name.
        Error::Key(why) => misconfigured(why.to_string()),
        Error::Setting(why) => misconfigured(why.to_string()),
        // The handler may have begun, and go on.
        other if other.may_have_taken_effect() => other.into(),
        other => Problem::from(other).before_any_effect(),
    }
}

/// Names each failure for the record. Its doubt is assumed, and not seen.
struct Failures;

impl<E> Classifier<Answer, NoResult<E>> for Failures {
    fn classify(&self, result: &Result<Answer, NoResult<E>>) -> Option<Failure> {
        result.is_err().then(|| Failure::from(Class::Uncertain).local())
    }

    fn kind(&self, result: &Result<Answer, NoResult<E>>) -> Option<Kind> {
        let Err(NoResult::Response { response, .. }) = result else { return None };
        Some(Kind::Status(response.status().as_u16())).filter(|_| !response.status().is_success())
    }
}
