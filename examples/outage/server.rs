//! A modelled server: a pool of workers behind a first-come, first-served queue.

use std::{ops::Range, sync::Mutex, time::Duration};

use staunch::Class;
use tokio::time::{Instant, sleep, sleep_until};

pub const CAPACITY: u32 = 1000;
pub const OUTAGE: Range<Duration> = Duration::from_secs(15)..Duration::from_secs(25);
const QUEUE: u32 = 3000;
const LATENCY: Duration = Duration::from_millis(20);

pub struct Server {
    pub started: Instant,
    /// When the work that has been accepted will have been started.
    busy_until: Mutex<Instant>,
}

impl Server {
    pub fn new() -> Self {
        Self { started: Instant::now(), busy_until: Mutex::new(Instant::now()) }
    }

    /// In the outage the workers stall and the queue fills. Like most servers, this one cannot
    /// tell that a caller has left, and does the work anyway.
    pub async fn call(&self) -> Result<(), Class> {
        let Some(turn) = self.join_queue() else {
            sleep(Duration::from_millis(1)).await;
            return Err(Class::Transient);
        };
        sleep_until(turn + LATENCY).await;
        Ok(())
    }

    fn join_queue(&self) -> Option<Instant> {
        let (mut busy_until, now) = (self.busy_until.lock().unwrap(), Instant::now());
        let stalled = |at: Instant| OUTAGE.contains(&(at - self.started));
        let working_from = |at| if stalled(at) { self.started + OUTAGE.end } else { at };
        let (turn, each) = (working_from(now.max(*busy_until)), Duration::from_secs(1) / CAPACITY);
        if turn - working_from(now) >= each * QUEUE {
            return None;
        }
        *busy_until = turn + each;
        Some(turn)
    }
}
