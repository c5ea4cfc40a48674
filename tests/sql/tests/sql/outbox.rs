//! The outbox, on every database alike.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sqlx::{Executor, Pool, query, query_scalar};
use staunch_core::Class;
use staunch_outbox::{Backend, Courier, DeliveryError, Outbox, Pile, Recovery};
use staunch_policy::Policy;
use staunch_sql::Database;
use testkit::wait_until;
use tokio::{task::JoinHandle, time::sleep};

use crate::support::*;

/// A receiver that lists the messages and keys that it is sent.
#[derive(Clone, Default)]
struct Receiver(Arc<Mutex<Vec<(i64, String)>>>);

impl Receiver {
    /// `answer` is given the message, and how many times that has come before.
    fn courier<DB: Backend>(
        &self,
        outbox: &Outbox<i64, DB>,
        policy: &Policy,
        answer: impl Fn(i64, usize) -> Option<Class> + Send + Sync + 'static,
    ) -> Courier<i64, DB> {
        let this = self.clone();
        outbox.deliver(policy, move |delivery| {
            let (message, earlier) = (*delivery.message(), this.count(*delivery.message()));
            this.0.lock().unwrap().push((message, delivery.key().into()));
            let failure = answer(message, earlier);
            async move { failure.map_or(Ok(()), |class| Err(DeliveryError::new(class, "no\0"))) }
        })
    }

    fn messages(&self) -> Vec<i64> {
        self.0.lock().unwrap().iter().map(|it| it.0).collect()
    }

    fn count(&self, message: i64) -> usize {
        self.0.lock().unwrap().iter().filter(|it| it.0 == message).count()
    }
}

/// One attempt a call, and no breaker.
fn bare() -> Policy {
    Policy::builder("test").build().unwrap()
}

fn spawn<DB: Backend>(courier: Courier<i64, DB>) -> JoinHandle<()> {
    tokio::spawn(courier.run().unwrap())
}

async fn until_counts<DB: Backend>(outbox: &Outbox<i64, DB>, expected: [u64; 3]) {
    wait_until(&format!("{expected:?} to be waiting, without effect and in doubt"), || async {
        outbox.count().await.is_ok_and(|it| [it.waiting, it.no_effect, it.in_doubt] == expected)
    })
    .await;
}

macro_rules! suite {
    () => {
        async fn send(pool: &Pool<Db>, outbox: &Outbox<i64, Db>, messages: &[(i64, Option<&str>)]) {
            let mut tx = pool.begin().await.unwrap();
            for (message, order_key) in messages {
                let enqueue = outbox.enqueue(&mut tx, message);
                match order_key {
                    Some(key) => enqueue.order_key(key).await.unwrap(),
                    None => enqueue.await.unwrap(),
                }
            }
            tx.commit().await.unwrap();
        }

        async fn open() -> (Pool<Db>, Outbox<i64, Db>, Receiver, impl Sized) {
            let (pool, server) = start().await;
            let outbox = Outbox::new("it's", pool.clone()).await.unwrap();
            (pool, outbox, Receiver::default(), server)
        }

        #[tokio::test]
        async fn a_message_exists_only_if_its_transaction_commits() {
            let (pool, outbox, receiver, _server) = open().await;
            let other = Outbox::new("other", pool.clone()).await.unwrap();
            send(&pool, &other, &[(9, None)]).await;
            spawn(receiver.courier(&outbox, &bare(), |_, _| None));
            let mut tx = Database::new(pool.clone()).begin();
            outbox.enqueue(&mut tx.savepoint().await.unwrap(), &1).await.unwrap();
            outbox.enqueue(&mut tx, &2).await.unwrap();
            tx.commit().await.unwrap();
            outbox.enqueue(&mut pool.begin().await.unwrap(), &3).await.unwrap();
            // This one commits long after its place in the queue has been passed.
            let mut slow = pool.begin().await.unwrap();
            outbox.enqueue(&mut slow, &4).await.unwrap();
            sleep(ms(1500)).await;
            slow.commit().await.unwrap();
            until_counts(&outbox, [0; 3]).await;
            assert_eq!(receiver.messages(), [2, 4]);
        }

        #[tokio::test]
        async fn a_delay_holds_up_only_its_own_key() {
            let (pool, outbox, receiver, _server) = open().await;
            let mut tx = pool.begin().await.unwrap();
            outbox.enqueue(&mut tx, &1).order_key("a").delay(ms(3_600_000)).await.unwrap();
            outbox.enqueue(&mut tx, &2).order_key("b").delay(ms(500)).await.unwrap();
            tx.commit().await.unwrap();
            send(&pool, &outbox, &[(3, Some("a")), (4, Some("b"))]).await;
            spawn(receiver.courier(&outbox, &bare(), |_, _| None));
            until_counts(&outbox, [2, 0, 0]).await;
            assert_eq!(receiver.messages(), [2, 4]);
        }

        #[tokio::test]
        async fn each_class_is_retried_or_parked_in_its_pile() {
            let answer = |message, earlier| match message {
                1 => Some(Class::Transient).filter(|_| earlier < 2),
                2 => Some(Class::Uncertain).filter(|_| earlier < 1),
                3 => Some(Class::Permanent),
                4 => Some(if earlier < 1 { Class::Uncertain } else { Class::Permanent }),
                5 => Some(Class::Transient),
                _ => panic!("the receiver panics"),
            };
            for (idempotent, counts, sent) in
                [(false, [0, 2, 3], [3, 1, 1, 1, 3, 1]), (true, [0, 2, 2], [3, 2, 1, 2, 3, 3])]
            {
                let (pool, outbox, receiver, _server) = open().await;
                send(&pool, &outbox, &[1, 2, 3, 4, 5, 6].map(|it| (it, None))).await;
                let courier = receiver.courier(&outbox, &bare(), answer);
                let courier = courier.retry_for(ms(1200)).store_error_text();
                spawn(if idempotent { courier.idempotent() } else { courier });
                until_counts(&outbox, counts).await;
                assert_eq!([1, 2, 3, 4, 5, 6].map(|it| receiver.count(it)), sent);
                let mut keys = receiver.0.lock().unwrap().clone();
                keys.sort();
                keys.dedup();
                assert_eq!(keys.len(), 6, "each message has one key");

                let first = outbox.parked(Pile::NoEffect, None, 1).await.unwrap().remove(0);
                assert_eq!((first.message, first.attempts), (Some(3), 1));
                assert_eq!((&*first.cause, &first.key), (r#"permanent, "no\0""#, &keys[2].1));
                assert!(
                    first.last_tried_at.duration_since(first.enqueued_at).unwrap() < ms(60_000)
                );
                let rest = outbox.parked(Pile::NoEffect, Some(first.id), 9).await.unwrap();
                assert_eq!(
                    Vec::from_iter(rest.iter().map(|it| (it.message, it.attempts))),
                    [(Some(5), 3)]
                );
            }
        }

        #[tokio::test]
        async fn a_parked_message_holds_its_key_until_it_is_replayed_or_discarded() {
            let (pool, outbox, receiver, _server) = open().await;
            let keys = ["a", "b", "c"].map(Some);
            send(&pool, &outbox, &Vec::from_iter((0..6).map(|it| (it, keys[it as usize % 3]))))
                .await;
            let classes = [Class::Permanent, Class::Uncertain, Class::Uncertain];
            let answer =
                move |it, earlier| classes.get(it as usize).copied().filter(|_| earlier == 0);
            spawn(receiver.courier(&outbox, &bare(), answer));
            until_counts(&outbox, [3, 1, 2]).await;
            assert_eq!(outbox.replay_all_without_effect().await.unwrap(), 1);
            until_counts(&outbox, [2, 0, 2]).await;
            let doubts = outbox.parked(Pile::InDoubt, None, 9).await.unwrap();
            assert!(outbox.replay(doubts[0].id).await.unwrap());
            until_counts(&outbox, [1, 0, 1]).await;
            assert!(outbox.discard(doubts[1].id).await.unwrap());
            until_counts(&outbox, [0; 3]).await;
            assert_eq!(receiver.messages()[3..], [0, 3, 1, 4, 5]);
            assert!(!outbox.discard(doubts[1].id).await.unwrap());
        }

        #[tokio::test]
        async fn a_hook_settles_what_is_in_doubt() {
            let (pool, outbox, receiver, _server) = open().await;
            send(&pool, &outbox, &[0, 1, 2].map(|it| (it, None))).await;
            let answer = |_, earlier| Some(Class::Uncertain).filter(|_| earlier == 0);
            let courier = receiver.courier(&outbox, &bare(), answer).recover(async |delivery| {
                [Recovery::Delivered, Recovery::NeverHappened, Recovery::Unknown]
                    [*delivery.message() as usize]
            });
            spawn(courier.lease(ms(2000)).retry_for(ms(500)));
            until_counts(&outbox, [0, 0, 1]).await;
            assert_eq!([0, 1, 2].map(|it| receiver.count(it)), [1, 2, 1]);
        }

        #[tokio::test]
        async fn an_open_breaker_and_a_hint_use_up_no_attempts() {
            let (pool, outbox, receiver, _server) = open().await;
            let (policy, waits) = (Policy::standard("test"), Counter::default());
            policy.circuit().force_open();
            send(&pool, &outbox, &Vec::from_iter((0..500).map(|it| (it, None)))).await;
            let (courier, heard) = (receiver.courier(&outbox, &policy, |_, _| None), waits.clone());
            let paused =
                spawn(courier.retry_for(Duration::ZERO).listener(move |_| _ = heard.add()));
            wait_until("a refusal", || async { waits.get() > 0 }).await;
            sleep(ms(500)).await;
            paused.abort();
            assert!(waits.get() < 500 && receiver.messages().is_empty(), "{}", waits.get());

            query("UPDATE staunch_outbox SET due = enqueued").execute(&pool).await.unwrap();
            let hint = Class::Throttled { retry_after: Some(ms(10)) };
            let answer = move |message, earlier| Some(hint).filter(|_| message == 7 && earlier < 2);
            spawn(receiver.courier(&outbox, &bare(), answer).retry_for(Duration::ZERO));
            until_counts(&outbox, [0; 3]).await;
            assert_eq!(receiver.messages().len(), 502);
        }

        #[tokio::test]
        async fn an_unreadable_message_stops_only_those_behind_it() {
            let (pool, outbox, receiver, _server) = open().await;
            let texts = Outbox::<String, _>::new("it's", pool.clone()).await.unwrap();
            let mut connection = pool.acquire().await.unwrap();
            texts.enqueue(&mut connection, &"text".into()).order_key("a").await.unwrap();
            let too_large = "x".repeat(1 << 20);
            let refused = texts.enqueue(&mut connection, &too_large).await;
            assert!(refused.unwrap_err().to_string().contains("the limit is"));
            let refused = outbox.enqueue(&mut connection, &0).order_key("a\0").await;
            assert!(refused.unwrap_err().to_string().contains("no NUL"));
            outbox.enqueue(&mut connection, &0).await.unwrap();
            connection.execute("UPDATE staunch_outbox SET format = 2 WHERE id = 2").await.unwrap();
            drop(connection);
            send(&pool, &outbox, &[(1, Some("a")), (2, None)]).await;
            spawn(receiver.courier(&outbox, &bare(), |_, _| None).retry_for(ms(100)));
            until_counts(&outbox, [1, 2, 0]).await;
            assert_eq!(receiver.messages(), [2]);
            let parked = texts.parked(Pile::NoEffect, None, 1).await.unwrap().remove(0);
            assert_eq!(
                (parked.message.as_deref(), &*parked.cause),
                (Some("text"), "the message cannot be read")
            );
        }

        #[tokio::test]
        async fn a_slow_delivery_keeps_its_lease_and_ends_though_its_courier_is_dropped() {
            let (pool, outbox, _, _server) = open().await;
            let began = Counter::default();
            let couriers = [(); 2].map(|()| {
                let began = began.clone();
                let slow = outbox.deliver(&bare(), move |_| {
                    began.add();
                    async {
                        sleep(ms(5000)).await;
                        Ok(())
                    }
                });
                spawn(slow.lease(ms(3000)))
            });
            send(&pool, &outbox, &[(1, None)]).await;
            wait_until("the delivery", || async { began.get() > 0 }).await;
            sleep(ms(4000)).await;
            couriers.iter().for_each(JoinHandle::abort);
            until_counts(&outbox, [0; 3]).await;
            assert_eq!(began.get(), 1);
        }

        #[tokio::test]
        async fn format_1_is_written_and_read() {
            let (pool, outbox, receiver, _server) = open().await;
            send(&pool, &outbox, &[(1, None)]).await;
            let stored = "SELECT payload FROM staunch_outbox WHERE format = 1 AND state = 'ready'";
            assert_eq!(query_scalar::<_, Vec<u8>>(stored).fetch_one(&pool).await.unwrap(), [1, 17]);
            spawn(receiver.courier(&outbox, &bare(), |_, _| None));
            until_counts(&outbox, [0; 3]).await;
            assert_eq!(receiver.messages(), [1]);
        }
    };
}

mod postgres {
    use super::*;

    type Db = sqlx::Postgres;

    async fn start() -> (Pool<Db>, Rig) {
        let rig = Rig::start(1).await;
        (rig.direct.clone(), rig)
    }

    #[tokio::test]
    async fn lost_replies_and_an_outage_leave_nothing_in_doubt() {
        let (rig, receiver) = (Rig::start(4).await, Receiver::default());
        let strict = "ALTER ROLE postgres SET default_transaction_isolation = 'serializable'";
        rig.direct.execute(strict).await.unwrap();
        let outbox = Outbox::new("test", rig.db.pool().clone()).await.unwrap();
        send(&rig.direct, &outbox, &Vec::from_iter((0..1000).map(|it| (it, None)))).await;
        rig.proxy.drop_replies(0.04);
        spawn(receiver.courier(&outbox, &bare(), |_, _| None));
        wait_until("some deliveries", || async { receiver.messages().len() > 500 }).await;
        rig.proxy.cut();
        sleep(ms(1000)).await;
        rig.proxy.restore();
        until_counts(&outbox, [0; 3]).await;
        assert!(receiver.messages().len() == 1000 && rig.proxy.dropped_replies() > 0);
    }

    #[tokio::test]
    async fn bad_messages_do_not_keep_the_breaker_open_against_good_ones() {
        let (pool, outbox, receiver, _server) = open().await;
        let breaker = staunch_breaker::Breaker::new().consecutive_failures(3).min_span(ms(0));
        let policy = Policy::builder("test").breaker(breaker.open_for(ms(300))).build().unwrap();
        send(&pool, &outbox, &Vec::from_iter((0..3).map(|it| (it, None)))).await;
        let answer = |message, _| Some(Class::Uncertain).filter(|_| message < 10);
        spawn(receiver.courier(&outbox, &policy, answer).idempotent());
        wait_until("every bad one's second try", || async {
            (0..3).all(|it| receiver.count(it) > 1)
        })
        .await;
        sleep(ms(100)).await;
        assert_eq!(policy.circuit().state(), staunch_breaker::State::HalfOpen);
        send(&pool, &outbox, &Vec::from_iter((10..30).map(|it| (it, None)))).await;
        until_counts(&outbox, [3, 0, 0]).await;
    }

    #[tokio::test]
    async fn deliveries_that_fill_the_pool_keep_their_leases() {
        let rig = Rig::start(2).await;
        let (pool, policy) = (rig.db.pool().clone(), bare());
        let outbox = Outbox::new("test", pool.clone()).await.unwrap();
        send(&pool, &outbox, &Vec::from_iter((0..12).map(|it| (it, None)))).await;
        let slow = outbox.deliver(&policy, move |_| {
            let query = pool.execute("SELECT pg_sleep(1)");
            async { Ok(query.await.map(drop)?) }
        });
        spawn(slow.lease(ms(4000)));
        until_counts(&Outbox::new("test", rig.direct.clone()).await.unwrap(), [0; 3]).await;
    }

    #[tokio::test]
    async fn results_that_are_held_up_past_their_lease_leave_no_doubt() {
        let (rig, receiver) = (Rig::start(4).await, Receiver::default());
        let outbox = Outbox::new("test", rig.db.pool().clone()).await.unwrap();
        send(&rig.direct, &outbox, &[(1, Some("a")), (2, Some("a"))]).await;
        let proxy = rig.proxy;
        let answer = move |message, _| {
            if message == 1 {
                proxy.silence_open_connections();
            }
            None
        };
        spawn(receiver.courier(&outbox, &bare(), answer).lease(ms(2000)));
        until_counts(&Outbox::new("test", rig.direct.clone()).await.unwrap(), [0; 3]).await;
        assert_eq!(receiver.messages(), [1, 2]);
    }

    #[tokio::test]
    async fn it_works_behind_pgbouncer() {
        let (rig, receiver) = (Rig::start(1).await, Receiver::default());
        let bouncer = testkit::PgBouncer::start(&rig.server).await;
        let pool = Pool::<Db>::connect(&rig.server.url_via(bouncer.port())).await.unwrap();
        let outbox = Outbox::new("test", pool.clone()).await.unwrap();
        spawn(receiver.courier(&outbox, &bare(), |_, _| None));
        for message in 0..20 {
            send(&pool, &outbox, &[(message, Some("a"))]).await;
        }
        until_counts(&outbox, [0; 3]).await;
        assert_eq!(receiver.messages(), Vec::from_iter(0..20));
    }

    suite!();
}

mod sqlite {
    use super::*;

    type Db = sqlx::Sqlite;

    async fn start() -> (Pool<Db>, tempfile::TempDir) {
        sqlite(10).await
    }

    suite!();
}

on_both_flavors! {
    use super::*;

    type Db = sqlx::MySql;

    async fn start() -> (Pool<Db>, MySqlRig) {
        let rig = MySqlRig::start(FLAVOR, 1).await;
        (rig.direct.clone(), rig)
    }

    #[tokio::test]
    async fn a_claim_that_is_cut_off_blocks_no_producer_and_frees_its_rows() {
        let (rig, receiver) = (MySqlRig::start(FLAVOR, 4).await, Receiver::default());
        let direct = Outbox::new("test", rig.direct.clone()).await.unwrap();
        let outbox = Outbox::new("test", rig.db.pool().clone()).await.unwrap();
        send(&rig.direct, &direct, &[(0, Some("a"))]).await;
        // This holds the claim in the middle of its transaction.
        let slow = "CREATE TRIGGER slow BEFORE UPDATE ON staunch_outbox FOR EACH ROW DO sleep(1)";
        rig.direct.execute(slow).await.unwrap();
        spawn(receiver.courier(&outbox, &bare(), |_, _| None).idempotent().lease(ms(4000)));
        wait_until("the claim", || async { rig.running("DO sleep%").await > 0 }).await;
        let mut tx = rig.direct.begin().await.unwrap();
        tx.execute("SET innodb_lock_wait_timeout = 1").await.unwrap();
        direct.enqueue(&mut tx, &1).order_key("a").await.unwrap();
        direct.enqueue(&mut tx, &2).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!((rig.running("DO sleep%").await, receiver.messages()), (1, vec![]));
        rig.proxy.silence_open_connections();
        rig.direct.execute("DROP TRIGGER slow").await.unwrap();
        until_counts(&direct, [0; 3]).await;
        assert_eq!(Vec::from_iter(receiver.messages().into_iter().filter(|it| *it < 2)), [0, 1]);
    }

    #[tokio::test]
    async fn the_settings_of_the_users_sessions_do_not_stall_it() {
        let (rig, receiver) = (MySqlRig::start(FLAVOR, 1).await, Receiver::default());
        let direct = Outbox::new("test", rig.direct.clone()).await.unwrap();
        let messages = Vec::from_iter((0..30).map(|n| (n, [None, Some("a"), Some("b")][n as usize % 3])));
        send(&rig.direct, &direct, &messages).await;
        let pool = sqlx::mysql::MySqlPoolOptions::new().after_connect(|connection, _| {
            Box::pin(async {
                connection.execute("SET sql_safe_updates = 1 /*M! , sql_mode = 'ORACLE' */").await.map(drop)
            })
        });
        let outbox = Outbox::new("test", pool.connect(&rig.database.url()).await.unwrap()).await.unwrap();
        spawn(receiver.courier(&outbox, &bare(), |_, _| None));
        until_counts(&direct, [0; 3]).await;
        assert_eq!(receiver.messages().len(), 30);
    }

    #[tokio::test]
    async fn keys_that_a_collation_takes_for_one_hold_up_only_themselves_and_are_forgotten() {
        let (pool, outbox, receiver, _server) = open().await;
        send(&pool, &outbox, &[(0, Some("a")), (1, Some("A")), (2, Some("a ")), (3, Some("á"))]).await;
        pool.execute("UPDATE staunch_outbox_keys SET used = 0").await.unwrap();
        spawn(receiver.courier(&outbox, &bare(), |it, _| (it == 0).then_some(Class::Permanent)));
        until_counts(&outbox, [0, 1, 0]).await;
        let keys = || query_scalar::<_, i64>("SELECT count(*) FROM staunch_outbox_keys").fetch_one(&pool);
        wait_until("the keys' rows to go", || async { keys().await.unwrap() == 0 }).await;
    }

    suite!();
}
