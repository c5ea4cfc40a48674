//! Every part's errors, as HTTP responses and as gRPC statuses.

use std::{convert::Infallible, sync::Arc};

use axum::response::IntoResponse;
use staunch::{
    Class, Classifier, Error, KeyRefusal, Policy, SettingError, Stop, StoreError, cache,
    http::{Problem, Responses, grpc},
    idempotency::{self, Idempotency, Key, MachineError, MemoryStore, codec::CodecError},
    lock, saga,
};
use tonic::{
    Code::{
        self, Aborted, AlreadyExists, Cancelled, DeadlineExceeded, FailedPrecondition, Internal,
        InvalidArgument, ResourceExhausted, Unavailable, Unknown,
    },
    Status,
};

use crate::support::ms;

/// No client may be told that nothing happened, as the handler may have done something before.
#[track_caller]
fn check<E>(error: impl Fn() -> E, http_status: u16, code: Code)
where
    Problem: From<E>,
    Status: From<E>,
{
    let (response, status) = (Problem::from(error()).into_response(), Status::from(error()));
    assert_eq!((response.status().as_u16(), status.code()), (http_status, code));
    let failure = Responses.classify(&Ok::<_, Infallible>(response)).unwrap();
    assert!(failure.may_have_taken_effect);
    assert!(status.metadata().contains_key("x-effect"));
    assert!(grpc::Statuses.classify(&Err::<(), _>(status)).unwrap().may_have_taken_effect);
}

fn bad_setting() -> SettingError {
    SettingError::new("lease", format_args!("0"), "make it longer")
}

#[test]
fn the_reasons_of_a_policy() {
    let key = Stop::Idempotency;
    for (reason, status, code) in [
        (Stop::DeadlineExceeded, 504, DeadlineExceeded),
        (Stop::AttemptTimedOut, 504, DeadlineExceeded),
        (Stop::Cancelled, 502, Cancelled),
        (Stop::AttemptsExhausted, 502, Unknown),
        (Stop::BudgetExhausted, 502, Unknown),
        (Stop::NotIdempotent, 502, Unknown),
        (Stop::NotRepeatable, 502, Unknown),
        (Stop::InnerGaveUp, 502, Unknown),
        (Stop::RetryForbidden, 502, Unknown),
        (Stop::retry_after_too_long(ms(1)), 502, Unknown),
        (Stop::circuit_open(ms(1)), 503, Unavailable),
        (Stop::paused(ms(1)), 503, Unavailable),
        (Stop::at_capacity(None), 503, Unavailable),
        (Stop::rate_limited(ms(1)), 429, ResourceExhausted),
        (key(KeyRefusal::InvalidKey), 400, InvalidArgument),
        (key(KeyRefusal::Misconfigured), 500, Internal),
    ] {
        check(|| reason, status, code);
    }
    for (class, status, code) in
        [(Class::Transient, 503, Unavailable), (Class::Uncertain, 502, Unknown)]
    {
        check(
            || Error::<Status>::stopped(Stop::AttemptsExhausted, None, class.into()),
            status,
            code,
        );
    }
    let own = Error::failed(Status::unavailable("the gateway's"), Class::Uncertain);
    assert_eq!(Status::from(own).code(), Unknown);
}

#[tokio::test]
async fn the_errors_of_idempotency() {
    use idempotency::Error as E;
    let table: [(E, _, _); 8] = [
        (E::Mismatch, 422, InvalidArgument),
        (E::InProgress, 409, Aborted),
        (E::InDoubt, 500, FailedPrecondition),
        (E::Unreplayable(CodecError::new("")), 410, AlreadyExists),
        (E::Store(StoreError::TimedOut), 503, Unavailable),
        (E::Stopped(Stop::DeadlineExceeded), 504, DeadlineExceeded),
        (E::Setting(bad_setting()), 500, Internal),
        (E::NotInDoubt, 422, InvalidArgument),
    ];
    for (error, status, code) in table {
        check(|| error.clone(), status, code);
    }
    check(|| Key::once_per_id("", &1).unwrap_err(), 400, InvalidArgument);
    check(|| MachineError::Store(StoreError::TimedOut), 502, Unknown);

    let (calls, gateway) = (Idempotency::new("pay", MemoryStore::new()), Policy::standard("pay"));
    gateway.circuit().force_open();
    let (key, charge) = (Key::once_per_id("k", &1).unwrap(), || async { Ok::<(), Class>(()) });
    let refused = calls.all_or_nothing().run(&key, || gateway.call(charge)).await.unwrap_err();
    check(|| refused.clone(), 503, Unavailable);
    let in_doubt = calls.run(&key, || gateway.call(charge)).await.unwrap_err();
    check(|| in_doubt.clone(), 502, Unknown);
    let unnamed = Idempotency::new("", MemoryStore::new()).run(&key, charge).await.unwrap_err();
    check(|| unnamed.clone(), 500, Internal);
}

#[test]
fn the_errors_of_the_cache_the_lock_sagas_and_stores() {
    for (class, status, code) in [
        (Class::Transient, 503, Unavailable),
        (Class::Uncertain, 502, Unknown),
        (Class::Permanent, 500, Internal),
    ] {
        check(|| cache::Error::Load(Arc::new(class)), status, code);
    }
    check(|| cache::Error::<Class>::Stopped(Stop::at_capacity(None)), 503, Unavailable);
    check(|| cache::Error::<Class>::Invalid(bad_setting()), 500, Internal);

    check(|| lock::Error::Busy, 503, Unavailable);
    check(|| lock::Error::Lost, 502, Unknown);
    check(|| lock::Error::Store(StoreError::TimedOut), 503, Unavailable);
    check(|| lock::Error::Stopped(Stop::DeadlineExceeded), 504, DeadlineExceeded);
    check(|| lock::Error::Invalid(bad_setting()), 500, Internal);

    check(|| saga::Error::Unfinished, 502, Unknown);
    check(|| saga::Error::NotStarted(Stop::DeadlineExceeded), 504, DeadlineExceeded);
    check(|| saga::Error::Mismatch, 422, InvalidArgument);
    check(|| saga::Error::Invalid(String::new()), 400, InvalidArgument);
    check(|| saga::Error::Unreplayable(saga::ParkReason::Unreadable), 410, AlreadyExists);
    check(|| saga::Error::NotParked, 500, Internal);
    check(|| saga::Error::Store(StoreError::TimedOut), 502, Unknown);

    check(|| StoreError::Full, 503, Unavailable);
    check(|| StoreError::TimedOut, 502, Unknown);
    check(|| StoreError::Unreadable, 502, Unknown);
}
