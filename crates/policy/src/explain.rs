//! A policy in words.

use std::fmt::{self, Display};

use staunch_breaker::Breaker;

use crate::PolicyBuilder;

/// Lists the steps from the outside in, then the worst case in attempts and time.
impl Display for PolicyBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn words(step: Option<impl Display>) -> Vec<String> {
            step.iter().map(ToString::to_string).collect()
        }

        write!(f, "policy {:?}", self.name)?;
        if let Err(error) = self.check() {
            return write!(f, " cannot be built: {error}");
        }
        let (plan, limits) = (self.plan(), &self.limits);
        let steps = [
            ("timeout", words(plan.total_limit().map(|limit| format!("{limit:?} in all")))),
            ("retry", plan.explain_retry()),
            ("hedge", words(plan.hedge.map(|hedge| format!("idempotent calls, {hedge}")))),
            ("breaker", words(self.breaker.as_ref())),
            ("bulkhead", words(limits.bulkhead.as_ref())),
            ("adaptive limit", words(limits.adaptive.as_ref())),
            ("rate limit", words(limits.rate_limit.as_ref())),
            ("attempt timeout", words(plan.attempt_limit().map(|limit| format!("{limit:?}")))),
        ];
        for (number, (step, lines)) in (1..).zip(steps.iter().filter(|it| !it.1.is_empty())) {
            write!(f, "\n  {number}. {step}: {}", lines.join("\n       "))?;
        }

        match plan.most_attempts() {
            Some(1) => f.write_str("\n  worst case: 1 attempt")?,
            Some(most) => write!(f, "\n  worst case: {most} attempts")?,
            None => f.write_str("\n  worst case: no limit on attempts")?,
        }
        let for_probe = self.breaker.as_ref().map(|_| Breaker::LONGEST_WAIT).unwrap_or_default();
        match plan.longest_call(limits.longest_wait().saturating_add(for_probe)) {
            Some(longest) => write!(f, ", {longest:?}"),
            None => f.write_str(", and no time limit but the caller's deadline"),
        }
    }
}
