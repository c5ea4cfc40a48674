//! The callers that are compared.

use std::{
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use staunch::{
    Backoff, Class, Policy, PolicyBuilder, Retry, SettingError, breaker::State, events::What,
};
use tokio::time::{Sleep, sleep, timeout};
use tower::{
    ServiceExt,
    retry::budget::{Budget, TpsBudget},
};

/// The standard policy's, which every client has so that a hang ends.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

/// How each process makes its calls.
#[derive(Clone, Debug)]
pub enum Client {
    /// Through a policy with these settings.
    Policy(Box<PolicyBuilder>),
    /// Through tower's retry, with its default budget and staunch's attempts and backoff.
    Tower,
}

impl Client {
    /// One attempt for each call.
    pub fn no_policy() -> Self {
        Policy::builder("no policy").attempt_timeout(ATTEMPT_TIMEOUT).into()
    }

    /// Three attempts with backoff, and no budget or breaker.
    pub fn plain_retry() -> Self {
        let retry = Retry::new().without_budget();
        Policy::builder("plain retry").attempt_timeout(ATTEMPT_TIMEOUT).retry(retry).into()
    }

    /// [`Policy::standard`].
    pub fn standard() -> Self {
        Policy::builder("standard").standard().into()
    }

    pub(crate) fn start(&self) -> Result<Caller, SettingError> {
        let openings = Arc::new(Mutex::new(0));
        let through = match self {
            Self::Tower => Through::Tower(Rc::default()),
            Self::Policy(settings) => {
                let openings = openings.clone();
                let settings = settings.clone().listener(move |event| {
                    if let What::Breaker { from, to: State::Open } = event.what {
                        let mut openings = openings.lock().unwrap();
                        *openings = if from == State::Closed { 1 } else { *openings + 1 };
                    }
                });
                Through::Policy(settings.build()?)
            }
        };
        Ok(Caller { through, openings })
    }
}

impl From<PolicyBuilder> for Client {
    fn from(settings: PolicyBuilder) -> Self {
        Self::Policy(Box::new(settings))
    }
}

/// The client of one process.
pub(crate) struct Caller {
    through: Through,
    /// How often its breaker opened since it was last closed.
    pub openings: Arc<Mutex<u32>>,
}

enum Through {
    Policy(Policy),
    Tower(Rc<TpsBudget>),
}

impl Caller {
    /// Makes one call, and says whether it succeeded.
    pub(crate) async fn call<F: Future<Output = Result<(), Class>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> bool {
        match &self.through {
            Through::Policy(policy) => policy.idempotent().call(attempt).await.is_ok(),
            Through::Tower(budget) => {
                let attempt = &attempt;
                let service = tower::service_fn(|()| async move {
                    timeout(ATTEMPT_TIMEOUT, attempt()).await.unwrap_or(Err(Class::Uncertain))
                });
                let policy = TowerPolicy { budget: budget.clone(), retries: 0 };
                tower::retry::Retry::new(policy, service).oneshot(()).await.is_ok()
            }
        }
    }
}

#[derive(Clone)]
struct TowerPolicy {
    budget: Rc<TpsBudget>,
    retries: usize,
}

impl tower::retry::Policy<(), (), Class> for TowerPolicy {
    type Future = Sleep;

    fn retry(&mut self, (): &mut (), result: &mut Result<(), Class>) -> Option<Sleep> {
        let Err(class) = result else {
            self.budget.deposit();
            return None;
        };
        (self.retries < 2 && self.budget.withdraw()).then_some(())?;
        let delay = Backoff::default().delays().nth(self.retries)?;
        self.retries += 1;
        Some(sleep(delay.max(class.retry_after().unwrap_or_default())))
    }

    fn clone_request(&mut self, (): &()) -> Option<()> {
        Some(())
    }
}
