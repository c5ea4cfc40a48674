//! The client of a payment gateway that has no idempotency keys: it charges as often as it is asked.
//!
//! If yours has them, send the order's ID as the key and make `charge` `idempotent()` too. Fewer
//! orders then have to wait to be settled.

use reqwest::{Client, StatusCode};
use serde_json::json;
use staunch::{
    Error, Policy,
    http::{ReportRedirects, RequestError, RequireSuccess, Responses},
    idempotency::Recovery,
};

use crate::shop::{Order, Status};

pub struct Gateway {
    url: String,
    http: Client,
    policy: Policy,
}

impl Gateway {
    pub fn new(url: String, policy: Policy) -> reqwest::Result<Self> {
        // This lets staunch see that a refused connection, or a 503, was the charge's own.
        let http = Client::builder().report_redirects().no_proxy().build()?;
        Ok(Self { url, http, policy })
    }

    /// Not `idempotent()`, so the policy repeats only an attempt that is known to have done nothing.
    pub async fn charge(&self, order: &Order) -> Result<Status, Error<RequestError>> {
        let url = format!("{}/charges/{}", self.url, order.id);
        let body = json!({ "account": order.account, "cents": order.cents });
        let send = || async {
            let response = self.http.post(&url).json(&body).send().await?;
            match response.status() {
                StatusCode::PAYMENT_REQUIRED => Ok(Status::Declined),
                _ => response.require_success().map(|_| Status::Paid),
            }
        };
        self.policy.call(send).await
    }

    /// Has the gateway void the charge unless it has made it. A mere look-up would not do: after
    /// "not found", a slow charge could still land.
    pub async fn confirm_or_void(&self, id: &str) -> Recovery<Status> {
        let url = format!("{}/voids/{id}", self.url);
        let send = || self.http.put(&url).send();
        let reply = self.policy.idempotent().classify(Responses).call(send).await;
        match reply.map(|response| response.status()) {
            Ok(StatusCode::NO_CONTENT) => Recovery::Found(Status::Cancelled),
            Ok(StatusCode::ALREADY_REPORTED) => Recovery::Found(Status::Paid),
            _ => Recovery::Unknown,
        }
    }
}
