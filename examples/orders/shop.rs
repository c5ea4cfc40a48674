//! The rules that keep the money right.
//!
//! 1. An order is committed as `pending` before it is charged, so no charge is ever forgotten.
//! 2. Only the request that inserted the row charges it. So there is no second charge even if the
//!    idempotency record has expired, or Redis has lost it.
//! 3. A charge that may have happened is never sent again. Its order stays `pending` until the
//!    gateway either confirms the charge or voids it for good.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::{
    books::{Books, Entry, Failure},
    gateway::Gateway,
};

/// An order leaves `Pending` once, and then never changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pending,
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
    pub status: Status,
}

pub struct Shop {
    pub books: Books,
    pub gateway: Gateway,
}

impl Shop {
    /// Safe to call again with the same order, whatever became of the last call.
    pub async fn place(&self, order: Order) -> Result<Entry, Failure> {
        let mut entry = self.books.enter(&order).await?;
        if let Entry::New(order) = &mut entry {
            let status = self.gateway.charge(order).await;
            // If this write fails, the order is still pending, and `keep_settling` finishes it.
            order.status = self.books.close(&order.id, status).await.unwrap_or(Status::Pending);
        }
        Ok(entry)
    }

    /// Settles the orders that a lost reply, an outage or a crash has left pending for `age`.
    pub async fn keep_settling(self: Arc<Self>, age: Duration) {
        loop {
            // What fails here is counted by its policy, and is still pending in the next round.
            let overdue = self.books.pending_for(age).await.unwrap_or_default();
            let settle = async |id: String| {
                _ = self.books.close(&id, self.gateway.settle(&id).await).await;
            };
            stream::iter(overdue).for_each_concurrent(4, settle).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
