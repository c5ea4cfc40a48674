//! This process's lease on a saga.

use std::{sync::Arc, time::Duration};

use staunch_store::due::Tenure;

use crate::store::{Lease, Owner};

/// A lease, from the moment that it is asked for.
#[derive(Clone)]
pub(crate) struct Held {
    pub lease: Lease,
    pub tenure: Arc<Tenure>,
}

impl Held {
    pub fn new(length: Duration) -> Self {
        let lease = Lease { owner: Owner::random(), length };
        Self { lease, tenure: Arc::new(Tenure::new(length)) }
    }
}
