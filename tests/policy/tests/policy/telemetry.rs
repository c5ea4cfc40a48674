use std::{
    io,
    sync::{Arc, Mutex},
};

use staunch::{
    Class, Kind, Policy, Stop,
    events::What,
    idempotency::{Idempotency, Key, MemoryStore},
    testing::{Fault, Faults, Recorder},
};
use tower::{Layer, ServiceExt};

use crate::support::*;

async fn refused() -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::ConnectionRefused, "card=4242\nforged line"))
}

#[tokio::test(start_paused = true)]
async fn a_retrys_event_has_the_call_the_attempt_the_delay_and_the_cause() {
    let events = Recorder::new();
    let policy =
        Policy::builder("pay").retry(every(ms(7)).max_attempts(2)).listener(events.listener());
    policy.build().unwrap().call(refused).await.unwrap_err();

    let events = events.events();
    let [_, What::Retry { call, attempt: 1, delay, cause }, _, gave_up] =
        &events.iter().map(|event| event.what.clone()).collect::<Vec<_>>()[..]
    else {
        panic!("{events:?}");
    };
    let kind = Some(Kind::Io(io::ErrorKind::ConnectionRefused));
    assert_eq!(
        (*delay, cause.class, cause.kind, &cause.text),
        (ms(7), Class::Transient, kind, &None)
    );
    let (call, reason) = (*call, Stop::AttemptsExhausted);
    assert_eq!(*gave_up, What::GaveUp { call, attempts: 2, reason, may_have_taken_effect: false });
    assert_eq!(&*events[1].source, "pay");
}

#[tokio::test(start_paused = true)]
async fn an_outage_reports_only_the_retries_that_are_sent() {
    let (events, backend) = (Recorder::new(), Backend::failing(Class::Transient));
    let policy = retrying(staunch::Retry::new().listener(events.listener()));
    futures_util::future::join_all((0..1000).map(|_| policy.call(|| backend.call()))).await;
    assert_eq!(events.count(|what| matches!(what, What::Retry { .. })), backend.count() - 1000);
    assert_eq!(events.count(|what| matches!(what, What::GaveUp { .. })), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_panics_harms_neither_the_call_nor_other_listeners() {
    let events = Recorder::new();
    let settings = Policy::builder("test").standard().listener(|_| panic!("on purpose"));
    let policy = settings.listener(events.listener()).build().unwrap();
    let backend = Backend::instant([Err(Class::Transient), Ok(7)]);
    assert_eq!(policy.call(|| backend.call()).await.unwrap(), 7);
    assert_eq!(events.events().len(), 3);

    // The event comes from a `Drop`, while the work's own panic unwinds.
    let records = Idempotency::new("test", MemoryStore::new()).listener(|_| panic!("on purpose"));
    let task = tokio::spawn(async move {
        let key = Key::once_per_id("order", &()).unwrap();
        records.run::<(), Class, _>(&key, || async { panic!("the work") }).await
    });
    assert_eq!(task.await.unwrap_err().into_panic().downcast_ref(), Some(&"the work"));
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn logs_hold_an_errors_text_only_when_asked_and_then_on_one_line() {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone()).finish();
    let _logging = tracing::subscriber::set_default(subscriber);
    let take = || String::from_utf8(std::mem::take(&mut log.0.lock().unwrap())).unwrap();

    let policy = Policy::standard("pay");
    policy.call(refused).await.unwrap_err();
    let quiet = take();
    assert!(
        quiet.contains(r#"name="pay""#) && quiet.contains("attempt=2") && !quiet.contains("4242")
    );

    Policy::standard("pay").log_error_text().call(refused).await.unwrap_err();
    let full = take();
    assert!(full.contains("4242") && full.lines().count() == 2, "{full}");
}

#[tokio::test(start_paused = true)]
async fn faults_come_in_their_shares_and_repeat_for_a_seed() {
    async fn run(seed: u64) -> Vec<(Option<Result<(), Fault>>, bool, bool)> {
        let faults = Faults::new(seed).errors(0.1).hangs(0.1).lost_replies(0.1).delays(0.1, ms(50));
        let mut outcomes = Vec::new();
        for _ in 0..2000 {
            let backend = Backend::instant([Ok(1)]);
            let effect = backend.clone();
            let service = faults.layer(tower::service_fn(move |()| {
                drop(effect.call());
                async { Ok(()) }
            }));
            let outcome = tokio::time::timeout(secs(1), service.oneshot(())).await.ok();
            outcomes.push((outcome, backend.count() == 1, backend.age() == 50));
        }
        outcomes
    }
    let outcomes = run(1).await;
    assert!(outcomes == run(1).await && outcomes != run(2).await);
    for (outcome, ran) in
        [(None, false), (Some(Err(Fault::Refused)), false), (Some(Err(Fault::ReplyLost)), true)]
    {
        let hit: Vec<_> = outcomes.iter().filter(|it| it.0 == outcome).collect();
        assert!((120..250).contains(&hit.len()) && hit.iter().all(|it| it.1 == ran), "{outcome:?}");
    }
    assert!((120..250).contains(&outcomes.iter().filter(|it| it.2).count()));
}
