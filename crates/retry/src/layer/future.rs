//! One request to a service, as work for the attempt loop.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use staunch_core::{Classifier, Error, gate::Gate};
use tower_service::Service;

use super::Requests;
use crate::{
    Attempt, Call, Gates,
    engine::{Run, Work},
};

impl<G: Gates, C> Call<'_, G, C> {
    /// Sends `request` to `service`, once for each attempt. Its timeouts count from now.
    ///
    /// This is for writing a layer of your own. `service` need not be ready.
    #[inline]
    pub fn send<S, R, Q>(self, service: S, request: R, requests: Q) -> SendFuture<S, R, C, Q, G>
    where
        S: Service<R>,
        C: Classifier<S::Response, S::Error>,
        Q: Requests<R>,
    {
        self.send_keeping(service, request, requests, |_, later| later)
    }

    /// `latest` gives the error to keep, of an earlier attempt's and a later one's.
    #[inline]
    pub(super) fn send_keeping<S, R, Q>(
        self,
        service: S,
        request: R,
        requests: Q,
        latest: fn(S::Error, S::Error) -> S::Error,
    ) -> SendFuture<S, R, C, Q, G>
    where
        S: Service<R>,
        C: Classifier<S::Response, S::Error>,
        Q: Requests<R>,
    {
        let call = self.engine.start_call(self.idempotent || requests.is_idempotent(&request));
        let sending = Sending { service, request: Some(request), requests, latest };
        SendFuture { run: Run::new(call, self.classifier, sending) }
    }
}

struct Sending<S: Service<R>, R, Q> {
    service: S,
    request: Option<R>,
    requests: Q,
    latest: fn(S::Error, S::Error) -> S::Error,
}

impl<R, S: Service<R>, Q: Requests<R>> Work for Sending<S, R, Q> {
    type Value = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.service.poll_ready(cx)
    }

    #[inline]
    fn start(&mut self, may_repeat: bool, _: impl FnOnce() -> Attempt) -> S::Future {
        let request = self.request.take().expect("the loop asks `can_repeat` before it repeats");
        if may_repeat {
            self.request = self.requests.copy(&request);
        }
        self.service.call(request)
    }

    fn can_repeat(&self) -> bool {
        self.request.is_some()
    }

    fn latest(&self, earlier: S::Error, later: S::Error) -> S::Error {
        (self.latest)(earlier, later)
    }
}

pin_project_lite::pin_project! {
    /// The future of [`Call::send`]: the attempts of one request `R` to a service `S`.
    ///
    /// # Cancel safety
    /// As for [`Calling`](crate::Calling).
    #[must_use = "futures do nothing unless awaited"]
    pub struct SendFuture<S: Service<R>, R, C, Q: Requests<R>, G: Gate> {
        #[pin]
        run: Run<G, C, Sending<S, R, Q>>,
    }
}

impl<S, R, C, Q, G> Future for SendFuture<S, R, C, Q, G>
where
    S: Service<R>,
    C: Classifier<S::Response, S::Error>,
    Q: Requests<R>,
    G: Gate,
{
    type Output = Result<S::Response, Error<S::Error>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().run.poll(cx)
    }
}

pin_project_lite::pin_project! {
    /// The future of [`RetryService`](super::RetryService).
    ///
    /// # Cancel safety
    /// As for [`Calling`](crate::Calling).
    #[must_use = "futures do nothing unless awaited"]
    pub struct RetryFuture<S: Service<R>, R, C, Q: Requests<R>, G: Gate> {
        #[pin]
        pub(super) sent: SendFuture<S, R, C, Q, G>,
    }
}

impl<S, R, E, C, Q, G> Future for RetryFuture<S, R, C, Q, G>
where
    S: Service<R, Error = Error<E>>,
    C: Classifier<S::Response, Error<E>>,
    Q: Requests<R>,
    G: Gate,
{
    type Output = Result<S::Response, Error<E>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().sent.poll(cx).map_err(Error::flatten)
    }
}
