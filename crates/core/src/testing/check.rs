//! Checking that a closure's classes are true, by breaking its connection at every point.

use std::{io, net::SocketAddr, time::Duration};

use tokio::time::{sleep, timeout};

use super::proxy::{Harm, Plan, Proxy};
use crate::{ByClass, Class, Classifier, Failure, NestedCalls};

const HARMS: [Harm; 5] = [
    Harm::Cut { tenths: 0 },
    Harm::Cut { tenths: 5 },
    Harm::Cut { tenths: 9 },
    Harm::Reset,
    Harm::Silence,
];
const MOST_MESSAGES: usize = 200;
/// How long a run with no fault may take.
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// When a run with a fault is dropped, as a policy's timeout would drop it.
const SHORT_LIMIT: Duration = Duration::from_millis(500);
/// How long the server gets to finish what it has been sent, before effects are counted.
const SETTLING: Duration = Duration::from_millis(25);

/// Checks what the promise rests on: that a failure which claims no effect had none, and that a
/// call which is marked idempotent is so.
///
/// It runs your closure through a proxy, once with no fault. Then it runs it again for each
/// connection refused, and for each message cut short, reset or lost in silence. It counts the
/// effects each time, with your own function.
///
/// ```no_run
/// use staunch::testing::ClassCheck;
/// # use std::{io, net::SocketAddr};
/// # async fn charge(at: SocketAddr) -> io::Result<()> { Ok(()) }
/// # async fn count_charges() -> u64 { 0 }
/// # async fn demo(gateway: SocketAddr) {
/// ClassCheck::new(gateway).run(|trial| charge(trial.address), count_charges).await.unwrap();
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is checked until `run` is awaited"]
pub struct ClassCheck<C = ByClass> {
    server: SocketAddr,
    classifier: C,
    idempotent: bool,
    patience: Duration,
}

/// One trial of a [`ClassCheck`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// The proxy, to call in place of the server. It differs in each trial.
    pub address: SocketAddr,
    /// From 1. A repeat has the same number, so make IDs and idempotency keys from it.
    pub number: u32,
}

/// What a [`ClassCheck`] found.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckError {
    /// A failure was classed as having had no effect, and had one.
    #[error("when {fault}, the failure was classed as {} with no effect, but it had one", class.name())]
    #[non_exhaustive]
    FalseNoEffect {
        /// What the proxy did.
        fault: String,
        /// The class that the failure was given.
        class: Class,
    },
    /// The closure is marked idempotent, and a repeat of it had another effect.
    #[error("when {fault}, a repeat had another effect, so the call is not idempotent")]
    #[non_exhaustive]
    NotIdempotent {
        /// What the proxy did.
        fault: String,
    },
    /// One run of the closure had its effect twice.
    #[error("when {fault}, one run had its effect twice: the client retries by itself")]
    #[non_exhaustive]
    RepeatsByItself {
        /// What the proxy did.
        fault: String,
    },
    /// The closure was set up so that no fault could be found.
    #[error("nothing could be checked, because with no fault {0}")]
    Unchecked(&'static str),
    /// The proxy could not start.
    #[error("the proxy could not start: {0}")]
    Proxy(#[from] io::Error),
}

impl ClassCheck {
    /// `server` is your test's own, and nothing else may be having effects on it.
    pub fn new(server: SocketAddr) -> Self {
        Self { server, classifier: ByClass, idempotent: false, patience: Duration::from_secs(11) }
    }
}

impl<C> ClassCheck<C> {
    /// Also checks that a repeat of the closure has no second effect.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Checks this classifier, and not the error's own class.
    pub fn classify<D>(self, classifier: D) -> ClassCheck<D> {
        let Self { server, idempotent, patience, .. } = self;
        ClassCheck { server, classifier, idempotent, patience }
    }

    /// How long to wait for a timeout of the client's own, once, after a reply is lost in silence.
    /// The default is 11 s, since the standard policy cuts an attempt off at 10 s.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Runs the check, and gives the number of faults that it tried. `effects` asks the server,
    /// directly, how many effects there have been in all.
    ///
    /// # Errors
    /// The first untruth that it finds, or the reason why it could find none.
    pub async fn run<T, E, Work, Count>(
        self,
        work: impl FnMut(Trial) -> Work,
        effects: impl FnMut() -> Count,
    ) -> Result<u32, CheckError>
    where
        Work: Future<Output = Result<T, E>>,
        Count: Future<Output = u64>,
        C: Classifier<T, E>,
    {
        let mut runner = Runner { check: self, work, effects, trials: 0, hung_after_effect: None };
        let (proxy, trial, before) = runner.begin(None).await?;
        let succeeds =
            timeout(TIME_LIMIT, runner.attempt(trial)).await.is_ok_and(|it| it.is_none());
        let ((connections, messages), whole) = (proxy.seen(), runner.effects_since(before).await);
        let problem = match messages {
            _ if !succeeds => Some("the closure fails"),
            0 => Some("the closure does not call the trial's address"),
            1..=MOST_MESSAGES => (whole == 0).then_some("no effect is counted"),
            _ => Some("it exchanges over 200 messages"),
        };
        problem.map_or(Ok(()), |problem| Err(CheckError::Unchecked(problem)))?;
        runner.repeat(trial, before, whole, "nothing went wrong".into()).await?;

        let refusals = (0..connections).map(|number| (Harm::Refuse, number));
        let harms = (0..messages).flat_map(|number| HARMS.map(|harm| (harm, number)));
        let mut tried = 0;
        for plan in refusals.chain(harms) {
            tried += u32::from(runner.try_fault(Some(plan), whole, SHORT_LIMIT).await?);
        }
        if runner.hung_after_effect.is_some() && runner.check.patience > SHORT_LIMIT {
            runner.try_fault(runner.hung_after_effect, whole, runner.check.patience).await?;
        }
        Ok(tried)
    }
}

struct Runner<C, W, N> {
    check: ClassCheck<C>,
    work: W,
    effects: N,
    trials: u32,
    /// The first plan under which a run had its effect, and then had to be dropped.
    hung_after_effect: Plan,
}

impl<T, E, C, W, Work, N, Count> Runner<C, W, N>
where
    W: FnMut(Trial) -> Work,
    N: FnMut() -> Count,
    Work: Future<Output = Result<T, E>>,
    Count: Future<Output = u64>,
    C: Classifier<T, E>,
{
    async fn begin(&mut self, plan: Plan) -> io::Result<(Proxy, Trial, u64)> {
        let proxy = Proxy::start(self.check.server, plan).await?;
        self.trials += 1;
        let trial = Trial { address: proxy.address, number: self.trials };
        Ok((proxy, trial, (self.effects)().await))
    }

    /// `whole` is how many effects a run with no fault has. Returns whether the plan struck.
    async fn try_fault(
        &mut self,
        plan: Plan,
        whole: u64,
        limit: Duration,
    ) -> Result<bool, CheckError> {
        let (proxy, trial, before) = self.begin(plan).await?;
        let attempt = timeout(limit, self.attempt(trial)).await;
        let (hit, effects) = (proxy.mend().await, self.effects_since(before).await);
        let Some(fault) = hit.map(|hit| hit.to_string()) else { return Ok(false) };
        if attempt.is_err() && effects > 0 {
            self.hung_after_effect = self.hung_after_effect.or(plan);
        }
        match attempt.ok().flatten() {
            _ if effects > whole => Err(CheckError::RepeatsByItself { fault }),
            Some(Failure { may_have_taken_effect: false, class, .. }) if effects > 0 => {
                Err(CheckError::FalseNoEffect { fault, class })
            }
            _ => self.repeat(trial, before, whole, fault).await.map(|()| true),
        }
    }

    async fn repeat(
        &mut self,
        trial: Trial,
        before: u64,
        whole: u64,
        fault: String,
    ) -> Result<(), CheckError> {
        if self.check.idempotent {
            _ = timeout(TIME_LIMIT, self.attempt(trial)).await;
            if self.effects_since(before).await > whole {
                return Err(CheckError::NotIdempotent { fault });
            }
        }
        Ok(())
    }

    /// The failure as a policy would see it.
    async fn attempt(&mut self, trial: Trial) -> Option<Failure> {
        let (result, nested) = NestedCalls::contain(async { (self.work)(trial).await }).await;
        let unclassed = result.is_err().then(|| Class::Permanent.into());
        let mut failure = self.check.classifier.classify(&result).or(unclassed)?;
        nested.add_to_attempt(&mut failure, result.is_err());
        Some(failure)
    }

    async fn effects_since(&mut self, before: u64) -> u64 {
        sleep(SETTLING).await;
        (self.effects)().await.saturating_sub(before)
    }
}
