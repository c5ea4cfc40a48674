//! The client of a payment gateway that has no idempotency keys: it charges as often as it is asked.
//!
//! If yours has them, send the order's ID as the key and make `charge` `idempotent()` too. Fewer
//! orders then have to wait to be settled.

use reqwest::{Client, StatusCode, redirect};
use serde_json::json;
use staunch::{Policy, http::Responses};

use crate::shop::{Order, Status};

pub struct Gateway {
    url: String,
    http: Client,
    policy: Policy,
}

impl Gateway {
    pub fn new(url: String, policy: Policy) -> reqwest::Result<Self> {
        // With no redirects, a refused connection proves that nothing was sent.
        let http = Client::builder().redirect(redirect::Policy::none()).no_proxy().build()?;
        Ok(Self { url, http, policy })
    }

    /// Not `idempotent()`, so the policy repeats only an attempt that is known to have done nothing.
    pub async fn charge(&self, order: &Order) -> Status {
        let url = format!("{}/charges/{}", self.url, order.id);
        let body = json!({ "account": order.account, "cents": order.cents });
        let send = || self.http.post(&url).json(&body).send();
        let reply = self.policy.classify(Responses.without_redirects()).call(send).await;
        match reply.map(|response| response.status()) {
            Ok(StatusCode::CREATED) => Status::Paid,
            Ok(StatusCode::PAYMENT_REQUIRED) => Status::Declined,
            Err(error) if !error.may_have_taken_effect() => Status::Cancelled,
            _ => Status::Pending,
        }
    }

    /// Has the gateway void the charge unless it has made it. A mere look-up would not do: after
    /// "not found", a slow charge could still land.
    pub async fn settle(&self, id: &str) -> Status {
        let url = format!("{}/voids/{id}", self.url);
        let send = || self.http.put(&url).send();
        let reply = self.policy.idempotent().classify(Responses).call(send).await;
        match reply.map(|response| response.status()) {
            Ok(StatusCode::NO_CONTENT) => Status::Cancelled,
            Ok(StatusCode::ALREADY_REPORTED) => Status::Paid,
            _ => Status::Pending,
        }
    }
}
