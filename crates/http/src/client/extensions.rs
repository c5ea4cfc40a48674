//! Two methods that let staunch see what reqwest would hide.

use reqwest::{ClientBuilder, Response};
use staunch_core::{causes::causes, integrations::client::is_refused_stream, nested::Sign};

use super::RequestError;

/// Lets a reqwest client tell staunch whether it followed a redirect.
///
/// Without this, a refused connection or a 429 may come from the target of a redirect, after the
/// first request took effect. So a request that is not idempotent is never sent again.
///
/// ```
/// use staunch::http::ReportRedirects;
///
/// let http = reqwest::Client::builder().report_redirects().build()?;
/// # reqwest::Result::Ok(())
/// ```
pub trait ReportRedirects {
    /// It keeps the client's redirect policy, and takes the place of its `retry` setting.
    #[must_use]
    fn report_redirects(self) -> Self;
}

/// A redirect policy hears only of redirects, so its silence would prove nothing. The retry setting
/// is asked about every request that is sent, and again about its result.
impl ReportRedirects for ClientBuilder {
    fn report_redirects(self) -> Self {
        self.retry(reqwest::retry::for_host(EveryHop).no_budget().classify_fn(|hop| {
            Sign::HopEnded.report();
            // This is what reqwest retries by default.
            let is_refused = hop.error().is_some_and(|error| causes(error).any(is_refused_stream));
            if is_refused { hop.retryable() } else { hop.success() }
        }))
    }
}

struct EveryHop;

impl PartialEq<&str> for EveryHop {
    fn eq(&self, _host: &&str) -> bool {
        Sign::HopBegan.report();
        true
    }
}

/// reqwest's `error_for_status`, in a form that keeps the headers and the body.
///
/// ```no_run
/// # async fn demo(policy: staunch::Policy, http: reqwest::Client) -> Result<(), staunch::BoxError> {
/// use staunch::http::{RequestError, RequireSuccess};
///
/// let fetch = || async {
///     let response = http.get("https://shop.example/stock").send().await?.require_success()?;
///     Ok::<_, RequestError>(response.text().await?)
/// };
/// let stock = policy.idempotent().call(fetch).await?;
/// # Ok(()) }
/// ```
pub trait RequireSuccess: Sized {
    /// # Errors
    /// The status is 400 or above.
    fn require_success(self) -> Result<Self, RequestError>;
}

impl RequireSuccess for Response {
    fn require_success(self) -> Result<Self, RequestError> {
        if self.status().as_u16() < 400 {
            Ok(self)
        } else {
            Err(RequestError::Status(Box::new(self)))
        }
    }
}
