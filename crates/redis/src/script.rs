use std::sync::OnceLock;

/// A Lua function that Redis runs atomically, once for each [`Step`](crate::Step).
///
/// The source is a chunk that ends in `return function(key, …, arg, …) … end`. The function gets
/// the step's keys, then its arguments as strings, and what it returns is the step's reply. An
/// error that it raises fails that step alone; writes made before the error stay.
///
/// The chunk runs once for each script call, so its locals can hold what the steps of one call
/// share, such as the time. It sees all their keys in `KEYS`, in order, and may return a second
/// function to run after the last step. An error in either fails every step of the call.
///
/// A step is sent again when its connection breaks, so **it must recognise its own repeat**.
#[derive(Debug)]
pub struct Script {
    pub(crate) keys: usize,
    source: &'static str,
    when_full: bool,
    pub(crate) waits_for_moves: bool,
    plain: OnceLock<Program>,
    replicated: OnceLock<Program>,
}

/// What the server is given: a script inside the loop that runs it for each step.
#[derive(Debug)]
pub(crate) struct Program {
    pub source: String,
    pub hash: String,
}

impl Script {
    /// A script whose steps each start with `keys` keys: at least one, all in one Cluster slot.
    pub const fn new(keys: usize, source: &'static str) -> Self {
        Self {
            keys,
            source,
            when_full: false,
            waits_for_moves: true,
            plain: OnceLock::new(),
            replicated: OnceLock::new(),
        }
    }

    /// Lets the script write while the server's memory is full, to finish what was begun.
    /// Without this it can still read then, and a write fails its step.
    pub const fn even_when_full(mut self) -> Self {
        self.when_full = true;
        self
    }

    /// A step with several keys cannot run while their slot is between two nodes, and waits for up to
    /// the handle's timeout. With this it fails at once, so that its caller can
    /// [see why](crate::Error::is_slot_moving) and take one key at a time.
    pub const fn without_waiting_for_moves(mut self) -> Self {
        self.waits_for_moves = false;
        self
    }

    pub(crate) fn program(&self, replicated: bool) -> &Program {
        let (program, ending) = match replicated {
            true => (&self.replicated, include_str!("touch.lua")),
            false => (&self.plain, ""),
        };
        program.get_or_init(|| {
            let keys: Vec<_> = (1..=self.keys).map(|n| format!("KEYS[k + {n}]")).collect();
            let source = format!(
                "{flags}local key_count, step, finish = {count}, (function() {step}\nend)()\n\
                 {steps}{ending}return replies",
                flags = if self.when_full { "#!lua flags=allow-oom\n" } else { "" },
                count = self.keys,
                step = self.source,
                steps = include_str!("steps.lua").replace("STEP_KEYS", &keys.join(", ")),
            );
            Program { hash: redis::Script::new(&source).get_hash().to_owned(), source }
        })
    }
}
