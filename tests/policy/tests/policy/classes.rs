//! Classes that nobody writes by hand, and errors on their way out of a policy.

use std::{error::Error as StdError, io, time::Duration};

use anyhow::{Context, anyhow};
use staunch::{
    BoxError, ByCauses, ByReport, Class, Classifier, Classify, Error, Kind, Policy, Stop, Summary,
    breaker::State,
    idempotency::{Idempotency, Key, MemoryStore},
};
use tokio::time::sleep;

use crate::support::*;

fn refused() -> io::Error {
    io::ErrorKind::ConnectionRefused.into()
}

#[derive(Debug, thiserror::Error)]
#[error("their client failed")]
struct Theirs(#[source] io::Error);

#[derive(Debug, thiserror::Error, Classify)]
enum Mine<E> {
    #[error("a")]
    #[class(transient)]
    Unreachable,
    #[error("b")]
    #[class(uncertain)]
    NoReply(String),
    #[error("c")]
    #[class(permanent)]
    Declined { code: u32 },
    #[error("d")]
    #[class(throttled)]
    Quota(String, #[class(retry_after)] Duration),
    #[error("e")]
    #[class(overloaded)]
    Busy {
        #[class(retry_after)]
        wait: Option<Duration>,
    },
    #[error("f")]
    #[class(conflict)]
    Clash,
    #[error("g")]
    #[class(broken)]
    Garbled,
    #[error("h")]
    #[class(forward)]
    Inner { path: String, source: E },
    #[error(transparent)]
    #[class(by_causes)]
    Theirs(#[from] Theirs),
}

#[derive(Debug, Classify)]
#[class(forward)]
struct Wrapper(Error<Class>);

#[test]
fn the_derive_gives_each_variant_its_class() {
    let cases = [
        (Mine::Unreachable, Class::Transient),
        (Mine::NoReply(String::new()), Class::Uncertain),
        (Mine::Declined { code: 51 }, Class::Permanent),
        (Mine::Quota(String::new(), secs(3)), hinted(secs(3))),
        (Mine::Busy { wait: None }, Class::Overloaded { retry_after: None }),
        (Mine::Clash, Class::Conflict),
        (Mine::Garbled, Class::Broken),
        (Mine::Inner { path: String::new(), source: refused() }, Class::Transient),
        (Mine::Theirs(Theirs(io::ErrorKind::TimedOut.into())), Class::Uncertain),
    ];
    for (error, class) in &cases {
        assert_eq!(error.class(), *class, "{error:?}");
    }
    assert_eq!(cases[2].0.kind(), Some(Kind::Named("Declined")));
    assert_eq!(cases[7].0.kind(), Some(Kind::Io(io::ErrorKind::ConnectionRefused)));

    let earlier_doubt = Class::Transient.failure().in_doubt(true);
    assert!(
        Wrapper(Error::failed(Class::Transient, earlier_doubt)).failure().may_have_taken_effect
    );
}

/// The attempts of a call that always fails with `error`, and whether it ends in doubt.
async fn attempts<E: Classify>(idempotent: bool, error: impl Fn() -> E) -> (u32, bool) {
    let (policy, mut attempts) = (retrying(every(ms(1))), 0);
    let call = policy.idempotent().idempotent_if(idempotent).call(|| {
        attempts += 1;
        std::future::ready(Err::<(), _>(error()))
    });
    let in_doubt = call.await.is_err_and(|error| error.may_have_taken_effect());
    (attempts, in_doubt)
}

#[tokio::test(start_paused = true)]
async fn a_chain_is_classed_by_its_first_known_cause() {
    type Make = fn() -> anyhow::Error;
    let cases: [(Make, _, _); 7] = [
        (|| refused().into(), (3, false), 3),
        (|| anyhow!(Theirs(refused())).context("to pay"), (3, false), 3),
        (|| io::Error::other(Theirs(refused())).into(), (3, false), 3),
        (|| Theirs(io::ErrorKind::ConnectionReset.into()).into(), (1, true), 3),
        (|| Theirs(io::ErrorKind::NotFound.into()).into(), (1, false), 1),
        (|| Theirs(io::Error::other("?")).into(), (1, true), 3),
        (|| anyhow!("no cause"), (1, true), 3),
    ];
    for (make, plain, when_idempotent) in cases {
        let boxed = || make().reallocate_into_boxed_dyn_error_without_backtrace();
        assert_eq!(attempts(false, make).await, plain, "{:#}", make());
        assert_eq!(attempts(false, boxed).await, plain, "{:#}", make());
        assert_eq!(attempts(false, || boxed() as Box<dyn StdError>).await, plain);
        assert_eq!(attempts(true, make).await.0, when_idempotent, "{:#}", make());
    }
    let policy = retrying(every(ms(1)));
    let theirs = policy.classify(ByCauses).call(|| async { Err::<(), _>(Theirs(refused())) });
    assert_eq!(theirs.await.unwrap_err().reason(), Some(Stop::AttemptsExhausted));
}

#[tokio::test(start_paused = true)]
async fn an_elapsed_timeout_may_have_taken_effect() {
    let policy = retrying(every(ms(1)));
    let error = policy.call(|| tokio::time::timeout(ms(1), sleep(NEVER))).await.unwrap_err();
    assert_eq!((error.reason(), error.may_have_taken_effect()), (Some(Stop::NotIdempotent), true));
}

#[tokio::test]
async fn a_failed_dns_lookup_had_no_effect() {
    // The resolver refuses an empty label by itself, and asks no server.
    let error = tokio::net::TcpStream::connect("no..such:80").await.unwrap_err();
    assert_eq!(error.class(), Class::Transient);
    assert_eq!(anyhow!(Theirs(error)).class(), Class::Transient);
}

#[tokio::test(start_paused = true)]
async fn errors_with_no_known_cause_do_not_open_the_breaker() {
    let policy = Policy::standard("test");
    for _ in 0..200 {
        let error = policy.call(|| async { Err::<(), _>(anyhow!("no such order")) }).await;
        assert_eq!(error.unwrap_err().reason(), Some(Stop::NotIdempotent));
        sleep(ms(100)).await;
    }
    assert_eq!(policy.circuit().state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_later_steps_refusal_does_not_repeat_an_earlier_step() {
    let (outer, gateway) = (Policy::standard("outer"), Policy::standard("gateway"));
    let charges = Backend::instant([Ok(1)]);
    let charge = || async { charges.call().await.map_err(|_| refused()) };
    let by_anyhow = outer.call(|| async {
        gateway.call(charge).await?;
        Err::<(), _>(anyhow!(refused()))
    });
    assert!(by_anyhow.await.unwrap_err().may_have_taken_effect());
    let by_derive = outer.call(|| async {
        gateway.call(charge).await.unwrap();
        Err::<(), _>(Mine::Inner { path: String::new(), source: refused() })
    });
    assert!(by_derive.await.unwrap_err().may_have_taken_effect());
    let bare = outer.call(|| async {
        gateway.call(charge).await.unwrap();
        Err::<(), _>(refused())
    });
    assert!(bare.await.unwrap_err().may_have_taken_effect());
    let by_policy = outer.call(|| async {
        gateway.call(charge).await?;
        Policy::standard("mail").call(|| async { Err::<(), _>(refused()) }).await
    });
    assert!(by_policy.await.unwrap_err().may_have_taken_effect());
    assert_eq!(charges.count(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_derived_class_holds_inside_anyhow_and_boxes() {
    #[derive(Debug, thiserror::Error, Classify)]
    enum Pay {
        #[error("charged, but no receipt")]
        #[class(uncertain)]
        NoReceipt(#[source] io::Error),
        #[error("declined")]
        #[class(permanent)]
        Declined,
    }
    assert_eq!(
        attempts(false, || anyhow!(Pay::NoReceipt(refused())).context("paying")).await,
        (1, true)
    );
    assert_eq!(attempts(false, || BoxError::from(Pay::NoReceipt(refused()))).await, (1, true));
    assert_eq!(attempts(true, || anyhow!(Pay::Declined)).await, (1, false));
    assert_eq!(
        ByReport.classify(&Err::<(), _>(anyhow!(Pay::Declined))).unwrap().class,
        Class::Permanent
    );
}

#[tokio::test(start_paused = true)]
async fn doubt_survives_anyhow_and_a_spawn() {
    let timeout_then_refusals = || async {
        let mut kinds = [io::ErrorKind::TimedOut].into_iter();
        let work =
            move || std::future::ready(Err::<(), _>(kinds.next().map_or_else(refused, Into::into)));
        retrying(every(ms(1))).idempotent().call(work).await.unwrap_err()
    };
    let conversions: [fn(_) -> anyhow::Error; 2] = [anyhow::Error::from, Error::into_anyhow];
    for convert in conversions {
        let report =
            convert(tokio::spawn(timeout_then_refusals()).await.unwrap()).context("paying");
        assert_eq!(
            (report.class(), report.failure().may_have_taken_effect),
            (Class::Transient, true)
        );
    }
    let refusal = anyhow!(Error::<io::Error>::refused(Stop::circuit_open(secs(1))));
    assert!(!refusal.failure().may_have_taken_effect);
}

#[tokio::test(start_paused = true)]
async fn the_callers_error_stays_in_the_chain() {
    let holds = |report: &anyhow::Error| report.chain().any(|cause| cause.is::<Theirs>());
    let policy = retrying(every(ms(1)));
    for kind in [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused, io::ErrorKind::TimedOut]
    {
        let typed = || async { Err::<(), _>(Theirs(kind.into())) };
        let call = policy.classify(ByCauses);
        assert!(holds(&call.call(typed).await.context("paying").unwrap_err()));

        let boxed = policy.call(|| async { typed().await.map_err(BoxError::from) }).await;
        assert!(holds(&boxed.map_err(Error::boxed).unwrap_err().into()));

        let own = policy.call(|| async { typed().await.context("inside") }).anyhow();
        for report in [own.await.context("paying"), call.call(typed).anyhow().await] {
            let report = report.unwrap_err();
            assert!(holds(&report) && report.downcast_ref::<Theirs>().is_some(), "{report:#}");
            let summary = report.downcast_ref::<Summary>();
            let in_doubt = summary.is_some_and(|it| it.failure.may_have_taken_effect);
            assert_eq!(in_doubt, kind == io::ErrorKind::TimedOut);
        }

        let once = Idempotency::new("test", MemoryStore::new());
        let key = |id| Key::once_per_id(id, &()).unwrap();
        assert!(holds(&once.run(&key("a"), typed).await.unwrap_err().into()));
        assert!(once.run(&key("b"), typed).await.unwrap_err().into_anyhow().is::<Theirs>());
    }
}

#[test]
fn a_chain_that_leads_back_to_itself_is_unknown() {
    #[derive(Debug, thiserror::Error)]
    #[error("again")]
    struct Leaf;
    #[derive(Debug)]
    struct Circle(Leaf);
    impl std::fmt::Display for Circle {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            self.0.fmt(f)
        }
    }
    impl StdError for Circle {
        fn source(&self) -> Option<&(dyn StdError + 'static)> {
            Some(self)
        }
    }
    assert!(BoxError::from(Circle(Leaf)).failure().may_have_taken_effect);
}
