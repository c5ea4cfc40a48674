-- The states of staunch's state machines. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_states (
    id      TEXT NOT NULL PRIMARY KEY,
    format  INTEGER NOT NULL,
    state   TEXT NOT NULL,
    -- The tokens of its last moves, 16 bytes each, the latest first.
    movers  BLOB NOT NULL,
    -- In microseconds since 1970, or NULL for never.
    expires INTEGER
);
CREATE INDEX IF NOT EXISTS staunch_states_expires ON staunch_states (expires)
    WHERE expires IS NOT NULL;
