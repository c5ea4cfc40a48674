//! A suite for those who write a store. Each check panics with the rule that the store broke.
//!
//! ```
//! use staunch::idempotency::{MemoryStore, testing};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! testing::check_store(MemoryStore::new()).await;
//! testing::check_machine_store(MemoryStore::new()).await;
//! # }
//! ```
//!
//! The checks use random names, so the store need not be empty, and leave records that expire
//! within an hour. They take about a second on a real clock.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::{
    Fingerprint,
    machine::{MachineStore, Move, Shift},
    store::{Action, Change, Entry, Payload, Record, RecordId, Reply, State, Step, Store, Token},
};

const LONG: Duration = Duration::from_secs(1800);
const SHORT: Duration = Duration::from_millis(100);
const CLAIM: Action = Action::Claim { lease: LONG };
const ABANDON: Action = Action::Renew { lease: Duration::ZERO };

/// Checks a store of records against the contract of [`Store`].
pub async fn check_store(store: impl Store) {
    let suite = Suite { store: Arc::new(store), prefix: format!("suite-{}:", Token::random()) };
    suite.every_step_from_every_state_does_what_the_definition_says().await;
    suite.of_racing_claims_or_take_overs_one_wins().await;
    suite.a_completion_and_a_take_over_never_both_win().await;
    suite.a_lease_runs_out_and_the_window_follows_it().await;
    suite.the_window_counts_from_completion().await;
    suite.any_id_and_any_payload_come_back_unchanged().await;
    suite.the_pages_hold_exactly_the_records_in_doubt().await;
}

struct Suite {
    store: Arc<dyn Store>,
    prefix: String,
}

fn step(owner: Token, action: Action) -> Step {
    Step::new(owner, Fingerprint::of_bytes(owner.0), LONG, action)
}

fn done(bytes: impl Into<Bytes>) -> Action {
    Action::Complete(Payload::Value(bytes.into()))
}

fn take_over(from: Token, settled: Duration) -> Action {
    Action::TakeOver { from, settled, lease: LONG }
}

/// Ages differ from clock to clock.
fn ageless(mut reply: Reply) -> Reply {
    if let Reply::Refused(Some(Record { state: State::InDoubt { age }, .. })) = &mut reply {
        *age = Duration::ZERO;
    }
    reply
}

async fn eventually<F: Future<Output = bool>>(rule: &str, holds: impl Fn() -> F) {
    let wait = async {
        while !holds().await {
            sleep(SHORT / 10).await;
        }
    };
    timeout(Duration::from_secs(30), wait).await.unwrap_or_else(|_| panic!("{rule}"));
}

impl Suite {
    fn new_id(&self) -> RecordId {
        format!("{}:{}", self.prefix, Token::random()).as_str().into()
    }

    async fn apply(&self, id: &RecordId, step: Step) -> Reply {
        self.store.apply(id, &step).await.expect("the store answers")
    }

    async fn must(&self, id: &RecordId, step: Step) {
        let name = step.action.name();
        assert_eq!(self.apply(id, step).await, Reply::Applied, "a valid {name} applies");
    }

    async fn state(&self, id: &RecordId) -> Option<State> {
        match self.apply(id, Step::read()).await {
            Reply::Refused(record) => record.map(|record| record.state),
            Reply::Applied => panic!("a read is answered with the record"),
        }
    }

    /// Each step is sent twice, as after a lost reply, by the owner and by a stranger.
    async fn every_step_from_every_state_does_what_the_definition_says(&self) {
        let (owner, stranger) = (Token::random(), Token::random());
        let unstorable = Action::Complete(Payload::Unstorable("too large".into()));
        let histories = [
            vec![],
            vec![CLAIM],
            vec![CLAIM, ABANDON],
            vec![CLAIM, Action::Renew { lease: LONG }, ABANDON],
            vec![CLAIM, done("first")],
            vec![CLAIM, unstorable],
        ];
        let actions = [
            Action::Read,
            CLAIM,
            Action::Renew { lease: LONG },
            ABANDON,
            done("second"),
            Action::Release,
            take_over(owner, Duration::ZERO),
            take_over(owner, LONG / 2),
            take_over(Token::random(), Duration::ZERO),
            Action::Reopen { from: owner },
            Action::Reopen { from: Token::random() },
        ];
        let askers = [(owner, ""), (owner, "a new\0 detail"), (stranger, ""), (stranger, "7 up")];
        for history in &histories {
            for (action, (asker, detail)) in actions.iter().flat_map(|a| askers.map(|it| (a, it))) {
                let (id, mut model) = (self.new_id(), None);
                let before = history.iter().map(|action| match action {
                    Action::Renew { lease: LONG } => {
                        Step { detail: "an old detail".into(), ..step(owner, action.clone()) }
                    }
                    _ => step(owner, action.clone()),
                });
                let tried =
                    [Step { detail: detail.into(), ..step(asker, action.clone()) }, Step::read()];
                for step in before.chain(tried.clone()).chain(tried) {
                    let (change, expected) = Entry::advance(model.as_ref(), &step, Duration::ZERO);
                    match change {
                        Change::Keep => {}
                        Change::Put { entry, .. } => model = Some(entry),
                        Change::Remove => model = None,
                    }
                    let who = if asker == owner { "the owner" } else { "a stranger" };
                    let reply = ageless(self.apply(&id, step).await);
                    assert_eq!(reply, expected, "{action:?} by {who} after {history:?}");
                }
            }
        }
    }

    /// Sends the steps from tasks of their own, and gives the tokens of those that applied.
    async fn race(&self, id: &RecordId, steps: impl IntoIterator<Item = Step>) -> Vec<Token> {
        let tasks = steps.into_iter().map(|step| {
            let (store, id) = (self.store.clone(), id.clone());
            tokio::spawn(async move {
                let reply = store.apply(&id, &step).await.expect("the store answers");
                (reply == Reply::Applied).then_some(step.owner)
            })
        });
        join_all(tasks).await.into_iter().filter_map(|won| won.expect("no panic")).collect()
    }

    async fn of_racing_claims_or_take_overs_one_wins(&self) {
        for _ in 0..5 {
            let id = self.new_id();
            let crowd =
                |action: Action| (0..20).map(move |_| step(Token::random(), action.clone()));
            let [owner] = self.race(&id, crowd(CLAIM)).await[..] else { panic!("one claim wins") };
            self.must(&id, step(owner, ABANDON)).await;
            let winners = self.race(&id, crowd(take_over(owner, Duration::ZERO))).await;
            assert_eq!(winners.len(), 1, "one take-over wins");
        }
    }

    async fn a_completion_and_a_take_over_never_both_win(&self) {
        for _ in 0..20 {
            let (id, owner) = (self.new_id(), Token::random());
            self.must(&id, step(owner, Action::Claim { lease: Duration::ZERO })).await;
            let steps = [
                step(owner, done("late")),
                step(Token::random(), take_over(owner, Duration::ZERO)),
            ];
            assert_eq!(self.race(&id, steps).await.len(), 1, "a completion or a take-over wins");
        }
    }

    async fn a_lease_runs_out_and_the_window_follows_it(&self) {
        let (id, owner, heir) = (self.new_id(), Token::random(), Token::random());
        self.must(&id, step(owner, Action::Claim { lease: SHORT })).await;
        let aged = || async {
            matches!(self.state(&id).await, Some(State::InDoubt { age }) if age > SHORT)
        };
        eventually("a record whose lease ran out is in doubt, and ages", aged).await;
        self.must(&id, step(heir, take_over(owner, SHORT))).await;

        self.must(&id, Step { window: SHORT, ..step(heir, ABANDON) }).await;
        eventually("a record in doubt expires", || async { self.state(&id).await.is_none() }).await;
        let renewal = self.apply(&id, step(heir, Action::Renew { lease: LONG })).await;
        assert_eq!(renewal, Reply::Refused(None), "an expired record cannot be renewed");
        self.must(&id, step(owner, CLAIM)).await;
    }

    async fn the_window_counts_from_completion(&self) {
        let (kept, brief, owner) = (self.new_id(), self.new_id(), Token::random());
        self.must(&kept, Step { window: SHORT, ..step(owner, Action::Claim { lease: SHORT }) })
            .await;
        self.must(&kept, step(owner, done("kept"))).await;
        self.must(&brief, step(owner, CLAIM)).await;
        self.must(&brief, Step { window: 3 * SHORT, ..step(owner, done("brief")) }).await;
        eventually("a done record expires", || async { self.state(&brief).await.is_none() }).await;
        assert!(self.state(&kept).await.is_some(), "a completion starts a new window");
        self.must(&brief, step(Token::random(), CLAIM)).await;
    }

    async fn any_id_and_any_payload_come_back_unchanged(&self) {
        let noise = |length| (0..length).map(|_| rand::random()).collect::<Vec<u8>>();
        let stem = self.new_id();
        let tails =
            ["a".into(), "A".into(), "a ".into(), "'\"%25;--".into(), hex::encode(noise(1250))];
        let payloads = [vec![], vec![0], (0..=255).collect(), b"\r\n".into(), noise(1 << 20)];
        for (tail, payload) in tails.iter().zip(payloads) {
            let (id, owner) = (format!("{stem}{tail}").as_str().into(), Token::random());
            self.must(&id, step(owner, CLAIM)).await;
            self.must(&id, step(owner, done(payload.clone()))).await;
            let stored = Some(State::Done(Payload::Value(payload.into())));
            assert!(self.state(&id).await == stored, "a payload comes back unchanged");
        }
    }

    async fn the_pages_hold_exactly_the_records_in_doubt(&self) {
        let name = Token::random();
        let (prefix, mut expected) = (format!("{name}:"), BTreeSet::new());
        for n in 0..30 {
            let (action, listed) =
                [(ABANDON, true), (CLAIM, false), (done("x"), false)][n % 3].clone();
            for other_name in ["", "2"] {
                let id = RecordId::from(format!("{name}{other_name}::{n}").as_str());
                self.must(&id, step(name, CLAIM)).await;
                self.must(&id, step(name, action.clone())).await;
                expected.extend((listed && other_name.is_empty()).then_some(id));
            }
        }
        let (mut found, mut cursor) = (BTreeSet::new(), None);
        loop {
            let page =
                self.store.in_doubt(&prefix, cursor.as_deref(), 3).await.expect("the store lists");
            found.extend(page.items.into_iter().map(|(id, _)| id));
            cursor = page.next;
            if cursor.is_none() {
                break;
            }
        }
        assert_eq!(found, expected, "the pages hold the records in doubt of one name");
    }
}

/// Checks a store of states against the contract of [`MachineStore`].
pub async fn check_machine_store(store: impl MachineStore) {
    let store = Arc::new(store);
    let shift = |key: &str, from: &[&str], to: &'static str, mover, ttl| {
        let (store, key) = (store.clone(), key.to_owned());
        let from: Vec<String> = from.iter().map(|&state| state.into()).collect();
        async move {
            let shift = Shift { from: &from, to, mover, ttl: Some(ttl) };
            store.shift(&key, &shift).await.expect("the store answers")
        }
    };
    let go = |key: &str, from: &[&str], to| shift(key, from, to, Token::random(), LONG);
    let refused = |state: &str| Move::Refused { current: Some(state.into()) };
    let key = &format!("suite:{}", Token::random());

    assert_eq!(
        go(key, &["new"], "paid").await,
        Move::Refused { current: None },
        "it must be started"
    );
    assert_eq!(go(key, &[], "new").await, Move::Applied);
    assert_eq!(go(key, &[], "new").await, Move::AlreadyApplied);
    assert_eq!(go(key, &["paid", "ne", "newer"], "sent").await, refused("new"));

    let racers = ["paid", "cancelled"].repeat(10).into_iter().map(|to| (to, Token::random()));
    let tasks = racers.map(|(to, mover)| {
        let moved = tokio::spawn(shift(key, &["new"], to, mover, LONG));
        async move { (moved.await.expect("no panic"), to, mover) }
    });
    let answers = join_all(tasks).await;
    let winners: Vec<_> = answers.iter().filter(|(answer, ..)| *answer == Move::Applied).collect();
    let [&(_, state, winner)] = winners[..] else { panic!("of racing moves, one applies") };
    for (answer, to, _) in answers.iter().filter(|(.., mover)| *mover != winner) {
        assert_eq!(*answer, if *to == state { Move::AlreadyApplied } else { refused(state) });
    }

    // Around a cycle and back, to where the winner's move would be allowed again.
    for to in ["new", "held"].iter().cycle().take(63) {
        assert_eq!(go(key, &[state, "held", "new"], to).await, Move::Applied);
    }
    assert_eq!(shift(key, &["new"], state, winner, LONG).await, Move::Applied, "a repeat is known");
    let now = || async { store.state(key).await.expect("the store answers") };
    assert_eq!(now().await.as_deref(), Some("new"), "a repeat changes nothing");

    assert_eq!(shift(key, &["new"], "sent", Token::random(), SHORT).await, Move::Applied);
    eventually("a state expires after its TTL", || async { now().await.is_none() }).await;
}
