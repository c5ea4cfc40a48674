//! The peers' parts, each set up as cheaply as it allows. Retries wait for no delay, and budgets
//! are ample, so that only the cost of deciding is timed.

use std::{
    future::{Ready, ready},
    sync::Arc,
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use failsafe::{backoff::constant, failure_policy::success_rate_over_time_window};
use recloser::{AsyncRecloser, Recloser};
use seatbelt::{RecoveryInfo, ResilienceContext};
use tower::retry::budget::{Budget, TpsBudget};
use tower_resilience::{circuitbreaker as their_breaker, retry as their_retry, timelimiter};

use crate::harness::{Down, Load, Reply};

pub const TOTAL: Duration = Duration::from_secs(30);
pub const ATTEMPT: Duration = Duration::from_secs(10);
const WINDOW: Duration = Duration::from_secs(10);

pub fn budget() -> Arc<TpsBudget> {
    Arc::new(TpsBudget::new(WINDOW, 10_000, 0.1))
}

pub fn backon<T, E, F: Future<Output = Result<T, E>>>(
    work: impl FnMut() -> F,
    may_retry: impl FnMut(&E) -> bool,
) -> impl Future<Output = Result<T, E>> {
    work.retry(ConstantBuilder::new().with_max_times(2)).sleep(|_| ready(())).when(may_retry)
}

/// A policy for tower's retry.
#[derive(Clone)]
pub struct Budgeted<'a>(pub Option<&'a TpsBudget>, pub u8);

impl<T, E> tower::retry::Policy<Load, T, E> for Budgeted<'_> {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Load, result: &mut Result<T, E>) -> Option<Ready<()>> {
        if result.is_ok() {
            self.0.inspect(|budget| budget.deposit());
            return None;
        }
        self.1 = self.1.checked_sub(1)?;
        self.0.is_none_or(Budget::withdraw).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Load) -> Option<Load> {
        Some(*request)
    }
}

pub fn recloser() -> AsyncRecloser {
    Recloser::default().into()
}

pub type Failsafe = failsafe::StateMachine<
    failsafe::failure_policy::SuccessRateOverTimeWindow<failsafe::backoff::Constant>,
    (),
>;

pub fn failsafe() -> Failsafe {
    let policy = success_rate_over_time_window(0.5, 20, WINDOW, constant(WINDOW));
    failsafe::Config::new().failure_policy(policy).build()
}

pub struct Seatbelt(pub ResilienceContext<Load, Reply>);

pub fn recovery(reply: &Reply) -> RecoveryInfo {
    if reply.is_ok() { RecoveryInfo::never() } else { RecoveryInfo::retry() }
}

impl Seatbelt {
    pub fn new() -> Self {
        Self(ResilienceContext::new(tick::Clock::new_tokio()))
    }

    pub fn timeout(&self, limit: Duration) -> seatbelt::timeout::TimeoutLayer<Load, Reply> {
        seatbelt::timeout::Timeout::layer("bench", &self.0).timeout_error(|_| Down).timeout(limit)
    }

    pub fn retry(&self) -> seatbelt::retry::RetryLayer<Load, Reply> {
        let layer = seatbelt::retry::Retry::layer("bench", &self.0).base_delay(Duration::ZERO);
        layer.clone_input().recovery_with(|reply, _| recovery(reply))
    }

    pub fn breaker(&self) -> seatbelt::breaker::BreakerLayer<Load, Reply> {
        let layer = seatbelt::breaker::Breaker::layer("bench", &self.0);
        layer.recovery_with(|reply, _| recovery(reply)).rejected_input_error(|_, _| Down)
    }
}

pub fn resilience_retry<E>() -> their_retry::RetryLayer<Load, u64, E> {
    let budget = their_retry::RetryBudgetBuilder::new().token_bucket().build().unwrap();
    their_retry::RetryLayer::builder().max_attempts(3).budget(budget).build()
}

/// On a count window, which is its faster kind.
pub fn resilience_breaker() -> their_breaker::CircuitBreakerLayer {
    their_breaker::CircuitBreakerLayer::builder().build().unwrap()
}

pub fn resilience_timeout(limit: Duration) -> timelimiter::TimeLimiterLayer {
    timelimiter::TimeLimiterLayer::builder()
        .timeout_duration(limit)
        .cancel_running_future(true)
        .build()
}
