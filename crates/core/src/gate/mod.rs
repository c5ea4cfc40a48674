//! What stands between a call and the service: a breaker, a limit, or several of them.
//!
//! A [`Gate`] lets each attempt in or refuses it, and is told how the attempt ended. A policy puts
//! every attempt through its gates. [`Call`] puts one closure through a gate, and a [`Permit`] is
//! for a call that you make yourself.

mod permit;
mod verdict;

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

pub use permit::{Call, Permit};
use tokio::time::Instant;
pub use verdict::Verdict;

use crate::{Stop, nested::DetachedWork};

/// Lets attempts in, or refuses them.
///
/// `()` lets everything in, and a pair is its first gate and then its second.
///
/// ```
/// use staunch::{Stop, gate::*};
/// # use std::{io, sync::atomic::{AtomicBool, Ordering::Relaxed}};
/// struct Maintenance(AtomicBool);
///
/// impl Gate for Maintenance {
///     type Pass = ();
///
///     fn admit(&self, _: &mut (), _: &mut Now) -> Result<Admission, Stop> {
///         if self.0.load(Relaxed) { Err(Stop::at_capacity(None)) } else { Ok(Admission::Granted) }
///     }
///
///     fn finish(&self, _: &mut (), _: Verdict) {}
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let closed = Maintenance(AtomicBool::new(true));
/// let refused = Call::new(&closed).call(|| async { io::Result::Ok(()) }).await.unwrap_err();
/// assert_eq!(refused.reason(), Some(Stop::at_capacity(None)));
/// # }
/// ```
pub trait Gate {
    /// What one attempt holds of the gate, such as a slot. The default holds nothing.
    type Pass: Default;

    /// Takes the attempt as far as it can go without waiting. Once that is all the way, asking
    /// again changes nothing.
    ///
    /// # Errors
    /// The attempt is refused.
    fn admit(&self, pass: &mut Self::Pass, now: &mut Now) -> Result<Admission, Stop>;

    /// Waits until it is worth asking [`admit`](Self::admit) again. The wait must be bounded.
    fn poll_wait(&self, _pass: &mut Self::Pass, _cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        Poll::Ready(Ok(()))
    }

    /// Checks an admitted attempt again just before it starts, because it has had to wait.
    ///
    /// # Errors
    /// The attempt is refused after all.
    fn readmit(&self, _pass: &mut Self::Pass, _now: &mut Now) -> Result<(), Stop> {
        Ok(())
    }

    /// An admitted attempt must wait for its service to be ready. The gate may give back what is
    /// good only for now, and [`admit`](Self::admit) is asked again afterwards.
    fn put_off(&self, _pass: &mut Self::Pass) {}

    /// The attempt has started `work`, which goes on even if the attempt is dropped. A gate that
    /// counts work in flight goes on counting it until both have ended.
    fn share(&self, _pass: &mut Self::Pass, _work: &DetachedWork) {}

    /// The attempt had no effect, or never started. [`finish`](Self::finish) comes next.
    fn had_no_effect(&self, _pass: &mut Self::Pass) {}

    /// Gives back whatever `pass` holds, and leaves it as the default. It is called for every
    /// attempt, whether that was admitted, refused or dropped.
    fn finish(&self, pass: &mut Self::Pass, verdict: Verdict);
}

/// A gate's answer to an attempt that it does not refuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// The attempt may start.
    Granted,
    /// The attempt must wait, with [`Gate::poll_wait`].
    Wait,
}

/// The time, read at most once and only if a gate needs it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now(Option<Instant>);

impl Now {
    /// The time.
    #[inline]
    pub fn get(&mut self) -> Instant {
        *self.0.get_or_insert_with(Instant::now)
    }
}

impl From<Option<Instant>> for Now {
    #[inline]
    fn from(already_read: Option<Instant>) -> Self {
        Self(already_read)
    }
}

/// Takes an attempt through `gate`, with any waits on the way.
#[inline(always)]
pub fn poll_admit<G: Gate>(
    gate: &G,
    pass: &mut G::Pass,
    now: &mut Now,
    cx: &mut Context<'_>,
) -> Poll<Result<(), Stop>> {
    while gate.admit(pass, now)? == Admission::Wait {
        ready!(gate.poll_wait(pass, cx))?;
    }
    Poll::Ready(Ok(()))
}

impl Gate for () {
    type Pass = ();

    #[inline]
    fn admit(&self, (): &mut (), _: &mut Now) -> Result<Admission, Stop> {
        Ok(Admission::Granted)
    }

    #[inline]
    fn finish(&self, (): &mut (), _: Verdict) {}
}

impl<A: Gate, B: Gate> Gate for (A, B) {
    type Pass = (A::Pass, B::Pass);

    #[inline]
    fn admit(&self, (a, b): &mut Self::Pass, now: &mut Now) -> Result<Admission, Stop> {
        match self.0.admit(a, now)? {
            Admission::Granted => self.1.admit(b, now),
            Admission::Wait => Ok(Admission::Wait),
        }
    }

    fn poll_wait(&self, (a, b): &mut Self::Pass, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        ready!(self.0.poll_wait(a, cx))?;
        self.1.poll_wait(b, cx)
    }

    fn readmit(&self, (a, b): &mut Self::Pass, now: &mut Now) -> Result<(), Stop> {
        self.0.readmit(a, now)?;
        self.1.readmit(b, now)
    }

    fn share(&self, (a, b): &mut Self::Pass, work: &DetachedWork) {
        self.0.share(a, work);
        self.1.share(b, work);
    }

    fn put_off(&self, (a, b): &mut Self::Pass) {
        self.0.put_off(a);
        self.1.put_off(b);
    }

    fn had_no_effect(&self, (a, b): &mut Self::Pass) {
        self.0.had_no_effect(a);
        self.1.had_no_effect(b);
    }

    #[inline]
    fn finish(&self, (a, b): &mut Self::Pass, verdict: Verdict) {
        self.0.finish(a, verdict);
        self.1.finish(b, verdict);
    }
}

macro_rules! pointers_to_gates {
    ($($pointer:ty),*) => {$(
        impl<G: Gate> Gate for $pointer {
            type Pass = G::Pass;

            #[inline]
            fn admit(&self, pass: &mut G::Pass, now: &mut Now) -> Result<Admission, Stop> {
                G::admit(self, pass, now)
            }

            fn poll_wait(&self, pass: &mut G::Pass, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
                G::poll_wait(self, pass, cx)
            }

            fn readmit(&self, pass: &mut G::Pass, now: &mut Now) -> Result<(), Stop> {
                G::readmit(self, pass, now)
            }

            fn share(&self, pass: &mut G::Pass, work: &DetachedWork) {
                G::share(self, pass, work);
            }

            fn put_off(&self, pass: &mut G::Pass) {
                G::put_off(self, pass);
            }

            fn had_no_effect(&self, pass: &mut G::Pass) {
                G::had_no_effect(self, pass);
            }

            #[inline]
            fn finish(&self, pass: &mut G::Pass, verdict: Verdict) {
                G::finish(self, pass, verdict);
            }
        }
    )*};
}

pointers_to_gates!(&G, Arc<G>);
