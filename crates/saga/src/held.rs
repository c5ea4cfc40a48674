//! This process's lease on a saga.

use std::{sync::Arc, time::Duration};

use staunch_store::due::JobLease;

use crate::store::{Lease, Owner};

/// A lease, from the moment that it is asked for.
#[derive(Clone)]
pub(crate) struct Held {
    pub lease: Lease,
    pub job_lease: Arc<JobLease>,
}

impl Held {
    pub fn new(length: Duration) -> Self {
        let lease = Lease { owner: Owner::random(), length };
        Self { lease, job_lease: Arc::new(JobLease::new(length)) }
    }
}
