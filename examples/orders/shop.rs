//! The rules that keep the money right.
//!
//! 1. Each effect of an order is a step. Placing the order again replays the steps that finished,
//!    and carries on from there.
//! 2. A charge that may have happened is never sent again. It stays in doubt until the gateway
//!    either confirms it or voids it for good.

use serde::{Deserialize, Serialize};
use staunch::{
    http::Problem,
    idempotency::{Idempotency, Key},
};

use crate::{books::Books, gateway::Gateway};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Paid,
    Declined,
    /// Not charged, and never will be. The customer may order again, under a new key.
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub id: String,
    pub account: String,
    pub product: i64,
    pub cents: i64,
}

pub struct Shop {
    pub books: Books,
    pub gateway: Gateway,
    pub keys: Idempotency,
}

impl Shop {
    /// Gives `None` if there is no such product at that price. Safe to call again with the same
    /// key, whatever became of the last call.
    pub async fn place(&self, order: &Order, key: &Key) -> Result<Option<Status>, Problem> {
        // As a step, so that a retry sees the same price.
        let quote = self.keys.step("quote").safe_to_rerun();
        if quote.run(key, || self.books.price(order.product)).await?.value != Some(order.cents) {
            return Ok(None);
        }

        let charge = self.keys.step("charge").all_or_nothing();
        let charge = charge.recover(|_| self.gateway.confirm_or_void(&order.id));
        let status = charge.run(key, || self.gateway.charge(order)).await?.value;

        let enter = self.keys.step("enter").safe_to_rerun();
        enter.run(key, || self.books.enter(order, status)).await?;
        Ok(Some(status))
    }
}
