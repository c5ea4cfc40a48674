-- A participant's memory of the saga steps that reached it. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_saga_barrier (
    step       text PRIMARY KEY,
    actions    bigint      NOT NULL,
    undos      bigint      NOT NULL,
    first_seen timestamptz NOT NULL DEFAULT CURRENT_TIMESTAMP
);
