-- The messages of staunch's outboxes. Times are seconds since 1970. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_outbox (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    -- When it may be claimed: after its delay, its backoff or its lease.
    due       REAL    NOT NULL,
    enqueued  REAL    NOT NULL,
    attempts  INTEGER NOT NULL DEFAULT 0,
    format    INTEGER NOT NULL,
    in_doubt  INTEGER NOT NULL DEFAULT false,
    outbox    TEXT    NOT NULL,
    -- 'ready', 'held', 'behind', 'no_effect' or 'in_doubt'.
    state     TEXT    NOT NULL,
    key       TEXT    NOT NULL,
    order_key TEXT,
    owner     BLOB,
    tried     REAL,
    cause     TEXT,
    trace     TEXT,
    payload   BLOB    NOT NULL
);
CREATE INDEX IF NOT EXISTS staunch_outbox_due ON staunch_outbox (outbox, due)
    WHERE state IN ('ready', 'held');
CREATE INDEX IF NOT EXISTS staunch_outbox_order ON staunch_outbox (outbox, order_key, id)
    WHERE order_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS staunch_outbox_parked ON staunch_outbox (outbox, state, id)
    WHERE state IN ('no_effect', 'in_doubt');
