//! Sending a scenario's calls.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use staunch::SettingError;
use tokio::{
    runtime::Builder,
    task::{LocalSet, spawn_local},
    time::{Instant, sleep, sleep_until},
};

use crate::{Arrivals, Client, Process, Report, Scenario, client::Caller, server::Server};

/// Runs `scenario` until its last call has ended. It makes a runtime of its own.
///
/// # Errors
/// The client's policy cannot be built.
pub fn simulate(scenario: &Scenario, client: &Client) -> Result<Report, SettingError> {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime with no I/O needs nothing that could fail");
    runtime.block_on(async {
        let seconds = vec![0; scenario.length.as_secs_f64().ceil() as usize];
        let report = Report {
            load: seconds.clone(),
            goodput: seconds,
            processes: vec![Process::default(); scenario.processes as usize],
            ..Report::default()
        };
        let world = Rc::new(World {
            scenario: scenario.clone(),
            started: Instant::now(),
            callers: (0..scenario.processes).map(|_| client.start()).collect::<Result<_, _>>()?,
            server: RefCell::default(),
            report: RefCell::new(report),
        });
        let tasks = LocalSet::new();
        for process in 0..world.callers.len() {
            tasks.spawn_local(world.clone().run_process(process));
        }
        tasks.await;

        let mut report = world.report.take();
        for (process, caller) in report.processes.iter_mut().zip(&world.callers) {
            process.openings = *caller.openings.lock().unwrap();
        }
        Ok(report)
    })
}

struct World {
    scenario: Scenario,
    started: Instant,
    callers: Vec<Caller>,
    server: RefCell<Server>,
    report: RefCell<Report>,
}

impl World {
    async fn run_process(self: Rc<Self>, process: usize) {
        let Scenario { rate, length, ref outage, .. } = self.scenario;
        // Each call gets a seed of its own, so its fate does not depend on what other calls do.
        let mut dice = SmallRng::seed_from_u64(self.scenario.seed ^ ((process as u64) << 40));
        let time_for = |calls: f64| Duration::from_secs_f64(calls / rate);
        let (mut at, size) = match self.scenario.arrivals {
            Arrivals::Pool(workers) => {
                for worker in 0..workers {
                    let first = time_for(worker.into()).mul_f64(dice.random());
                    spawn_local(self.clone().run_worker(
                        process,
                        (first, time_for(workers.into())),
                        dice.random(),
                    ));
                }
                return;
            }
            Arrivals::Batches(size) => {
                let onset = outage.as_ref().map_or(0, |it| it.during.start.as_nanos());
                (Duration::from_nanos((onset % time_for(size.into()).as_nanos()) as u64), size)
            }
            Arrivals::Even => (time_for(process as f64) / self.scenario.processes, 1),
            Arrivals::Open => (time_for(dice.random()), 1),
        };
        while at < length {
            self.wait_until(at).await;
            for _ in 0..size {
                let (world, seed) = (self.clone(), dice.random());
                spawn_local(async move { world.call(process, seed).await });
            }
            at += match self.scenario.arrivals {
                Arrivals::Open => time_for(-(1.0 - dice.random::<f64>()).ln()),
                _ => time_for(size.into()),
            };
        }
    }

    /// A worker starts a call at most once in `pace`. Beside an outage it stops at the scenario's
    /// end; otherwise it does all its calls, however long they take, so that clients are compared
    /// on the same ones.
    async fn run_worker(
        self: Rc<Self>,
        process: usize,
        (first, pace): (Duration, Duration),
        seed: u64,
    ) {
        let Scenario { length, ref outage, .. } = self.scenario;
        let (mut dice, mut planned, mut at) = (SmallRng::seed_from_u64(seed), first, first);
        while if outage.is_some() { at } else { planned } < length {
            self.wait_until(at).await;
            self.call(process, dice.random()).await;
            (planned, at) = (planned + pace, self.now().max(at + pace));
        }
    }

    async fn call(&self, process: usize, seed: u64) {
        let (began, dice) = (self.now(), RefCell::new(SmallRng::seed_from_u64(seed)));
        let met_outage = Cell::new(false);
        let attempt = || {
            let now = self.now();
            let (took, result) =
                self.server.borrow_mut().answer(&self.scenario, now, &mut *dice.borrow_mut());
            let report = &mut *self.report.borrow_mut();
            count(&mut report.load, now);
            let ending = self.is_outage(now).then(|| {
                report.processes[process].attempts += 1;
                report.processes[process].retries += u64::from(met_outage.replace(true));
                AttemptInOutage { world: self, process }
            });
            async move {
                let _ending = ending;
                sleep(took).await;
                result
            }
        };
        let succeeded = self.callers[process].call(attempt).await;

        let report = &mut *self.report.borrow_mut();
        if began >= self.scenario.warm_up {
            report.calls += 1;
            report.successes += u64::from(succeeded);
        }
        let process = &mut report.processes[process];
        process.calls += u64::from(self.is_outage(began));
        if succeeded {
            count(&mut report.goodput, self.now());
        } else if self.scenario.outage.as_ref().is_some_and(|it| began >= it.during.end) {
            process.last_failure_after = process.last_failure_after.max(Some(began));
        }
    }

    fn is_outage(&self, at: Duration) -> bool {
        self.scenario.outage.as_ref().is_some_and(|outage| outage.during.contains(&at))
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    async fn wait_until(&self, at: Duration) {
        if at > self.now() {
            sleep_until(self.started + at).await;
        }
    }
}

/// Notes when an attempt ends, whether it returns or is cut off.
struct AttemptInOutage<'a> {
    world: &'a World,
    process: usize,
}

impl Drop for AttemptInOutage<'_> {
    fn drop(&mut self) {
        self.world.report.borrow_mut().processes[self.process].last_attempt_ended =
            self.world.now();
    }
}

fn count(each_second: &mut [u32], at: Duration) {
    if let Some(count) = each_second.get_mut(at.as_secs() as usize) {
        *count += 1;
    }
}
