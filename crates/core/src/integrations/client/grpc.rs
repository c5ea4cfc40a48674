//! What a tonic client's `Status` means.

use tonic::Status;

use super::{is_connect, is_refused_stream, of_chain, of_grpc_code};
use crate::{Class, Classify, Failure, Kind, causes::causes};

/// `starts_over` is whether a retry repeats the reads that an ABORTED write was based on.
pub fn of_status(status: &Status, starts_over: bool) -> Failure {
    match causes(status).find(|cause| is_connect(*cause) || is_refused_stream(*cause)) {
        Some(never_sent) => of_chain(never_sent, false),
        None => of_grpc_code(status.code() as u64, status.metadata().as_ref(), starts_over),
    }
}

impl Classify for Status {
    fn class(&self) -> Class {
        self.failure().class
    }

    fn failure(&self) -> Failure {
        of_status(self, false)
    }

    fn kind(&self) -> Option<Kind> {
        Some(Kind::Named(self.code().description()))
    }
}
