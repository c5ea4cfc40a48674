//! A bounded queue whose steps share statements.
//!
//! Only so many statements of one kind have a turn at a time. A step that finds a turn free is sent
//! alone, by its caller. The others wait, and all go in one statement when a turn ends.

use std::{collections::VecDeque, fmt, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::oneshot, time::timeout};

use crate::StoreError;

/// The server works on one statement while this process reads the other's reply.
const TURNS: usize = 2;
/// A statement that waits for a lock, or on a silent socket, goes on without its turn.
const LONGEST_TURN: Duration = Duration::from_millis(50);
const MOST_IN_STATEMENT: usize = 256;
/// More than a server can answer within a step's time limit.
const MOST_WAITING: usize = 250_000;

/// What sends many steps as one statement.
pub trait Carrier: Send + Sync + 'static {
    /// What a caller asks for.
    type Step: Send;
    /// What it is told.
    type Answer: Send;
    /// What a statement is sent on.
    type Connection: Send;

    /// Borrows a connection.
    fn connection(&self) -> impl Future<Output = Result<Self::Connection, StoreError>> + Send;

    /// Gives an answer for each step, in order, or `None` if the server took the statement back.
    /// It must wait only briefly for any lock.
    fn send(
        &self,
        connection: Self::Connection,
        steps: Vec<Self::Step>,
    ) -> impl Future<Output = Result<Option<Vec<Self::Answer>>, StoreError>> + Send;
}

/// The queue for the steps of one carrier.
pub struct Batcher<C: Carrier> {
    carrier: C,
    state: Mutex<State<C>>,
}

struct State<C: Carrier> {
    waiting: VecDeque<Waiting<C>>,
    turns_taken: usize,
}

struct Waiting<C: Carrier> {
    /// Whoever takes this first, its caller or a statement, decides whether it is sent.
    step: Arc<Mutex<Option<C::Step>>>,
    reply: Reply<C>,
}

/// Takes a step back when it is dropped, unless a statement has it.
struct Withdrawal<S>(Arc<Mutex<Option<S>>>);

impl<S> Drop for Withdrawal<S> {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

type Reply<C> = oneshot::Sender<Result<Joined<C>, StoreError>>;

/// What came of joining the queue.
pub enum Joined<C: Carrier> {
    /// Nobody was waiting, so the caller sends its step itself.
    First(Turn<C>),
    /// The step was sent, and this is its answer.
    Answered(C::Answer),
    /// The shared statement was refused, perhaps for another step's sake, and did nothing. The
    /// caller sends its step itself.
    Refused,
}

/// The right to have a statement under way.
pub struct Turn<C: Carrier>(Arc<Batcher<C>>);

impl<C: Carrier> Batcher<C> {
    /// An empty queue.
    pub fn new(carrier: C) -> Arc<Self> {
        let state = Mutex::new(State { waiting: VecDeque::new(), turns_taken: 0 });
        Arc::new(Self { carrier, state })
    }

    /// The carrier, for a step that goes alone.
    pub fn carrier(&self) -> &C {
        &self.carrier
    }

    /// Takes a turn, or else waits for a statement to carry `step`. If `patience` ends first, the
    /// step is withdrawn. So it is if this future is dropped first, and it is then dropped with it.
    ///
    /// # Errors
    /// [`StoreError::NotSent`] if it was withdrawn or the queue is full, or the statement's error.
    pub async fn join(
        self: &Arc<Self>,
        step: impl FnOnce() -> C::Step,
        patience: impl Future<Output = ()>,
    ) -> Result<Joined<C>, StoreError> {
        let (step, mut answer) = {
            let mut state = self.state.lock();
            while state.waiting.front().is_some_and(|it| it.reply.is_closed()) {
                state.waiting.pop_front();
            }
            let has_turn = state.turns_taken < TURNS;
            if has_turn && state.waiting.is_empty() {
                state.turns_taken += 1;
                return Ok(Joined::First(Turn(self.clone())));
            } else if state.waiting.len() >= MOST_WAITING {
                return Err(StoreError::not_sent("too many steps are waiting for the database"));
            }
            let (step, (reply, answer)) = (Arc::new(Mutex::new(Some(step()))), oneshot::channel());
            state.waiting.push_back(Waiting { step: step.clone(), reply });
            drop(state);
            if has_turn {
                tokio::spawn(self.clone().send_waiting());
            }
            (Withdrawal(step), answer)
        };
        let answer = tokio::select! {
            biased;
            answer = &mut answer => answer,
            () = patience => {
                if step.0.lock().take().is_some() {
                    return Err(StoreError::not_sent(sqlx::Error::PoolTimedOut));
                }
                answer.await
            }
        };
        answer.unwrap_or_else(|_| {
            Err(StoreError::backend("the runtime that sent the step has stopped"))
        })
    }

    async fn send_waiting(self: Arc<Self>) {
        let Some(turn) = self.turn_for_waiting() else { return };
        // Steps are taken only once there is a connection, so that until then they can leave.
        let connection = self.carrier.connection().await;
        let (steps, mut replies) = self.take_waiting();
        let answers = match connection {
            _ if steps.is_empty() => return,
            Err(error) => Err(error),
            Ok(connection) => {
                let all_have_left = async {
                    for reply in &mut replies {
                        reply.closed().await;
                    }
                };
                tokio::select! {
                    biased;
                    answers = turn.during(self.carrier.send(connection, steps)) => answers,
                    () = all_have_left => return,
                }
            }
        };
        let mut answers = answers.map(|answers| answers.map(Vec::into_iter));
        for reply in replies {
            let _ = reply.send(match &mut answers {
                Ok(Some(it)) => it.next().map(Joined::Answered).ok_or(StoreError::Unreadable),
                Ok(None) => Ok(Joined::Refused),
                Err(error) => Err(error.clone()),
            });
        }
    }

    fn turn_for_waiting(self: &Arc<Self>) -> Option<Turn<C>> {
        let mut state = self.state.lock();
        (state.turns_taken < TURNS && !state.waiting.is_empty()).then(|| {
            state.turns_taken += 1;
            Turn(self.clone())
        })
    }

    fn take_waiting(&self) -> (Vec<C::Step>, Vec<Reply<C>>) {
        let mut state = self.state.lock();
        let wanted =
            std::iter::from_fn(|| state.waiting.pop_front()).filter(|it| !it.reply.is_closed());
        wanted
            .filter_map(|it| Some((it.step.lock().take()?, it.reply)))
            .take(MOST_IN_STATEMENT)
            .unzip()
    }
}

impl<C: Carrier> Turn<C> {
    /// Runs `work`, and ends the turn when it ends or has taken too long.
    pub async fn during<F: Future>(self, work: F) -> F::Output {
        let mut work = pin!(work);
        if let Ok(output) = timeout(LONGEST_TURN, &mut work).await {
            return output;
        }
        drop(self);
        work.await
    }
}

impl<C: Carrier> Drop for Turn<C> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.turns_taken -= 1;
        let has_waiting = !state.waiting.is_empty();
        drop(state);
        if has_waiting && let Ok(runtime) = Handle::try_current() {
            runtime.spawn(self.0.clone().send_waiting());
        }
    }
}

impl<C: Carrier> fmt::Debug for Batcher<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batcher").field("waiting", &self.state.lock().waiting.len()).finish()
    }
}
