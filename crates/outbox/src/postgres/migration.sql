-- The messages of staunch's outboxes. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_outbox (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- When it may be claimed: after its delay, its backoff or its lease.
    due       timestamptz NOT NULL,
    enqueued  timestamptz NOT NULL DEFAULT clock_timestamp(),
    attempts  bigint      NOT NULL DEFAULT 0,
    format    integer     NOT NULL,
    in_doubt  boolean     NOT NULL DEFAULT false,
    outbox    text COLLATE "C" NOT NULL,
    -- 'ready', 'held', 'behind', 'no_effect' or 'in_doubt'.
    state     text COLLATE "C" NOT NULL DEFAULT 'ready',
    key       text COLLATE "C" NOT NULL,
    order_key text COLLATE "C",
    owner     bytea,
    tried     timestamptz,
    cause     text,
    trace     text,
    payload   bytea       NOT NULL
) WITH (vacuum_truncate = off);
CREATE INDEX IF NOT EXISTS staunch_outbox_due ON staunch_outbox (outbox, due)
    WHERE state IN ('ready', 'held');
CREATE INDEX IF NOT EXISTS staunch_outbox_order ON staunch_outbox (outbox, order_key, id)
    WHERE order_key IS NOT NULL;
CREATE INDEX IF NOT EXISTS staunch_outbox_parked ON staunch_outbox (outbox, state, id)
    WHERE state IN ('no_effect', 'in_doubt');
