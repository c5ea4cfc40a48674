-- The states of staunch's state machines. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_states (
    id      VARBINARY(2000) NOT NULL PRIMARY KEY,
    format  BIGINT NOT NULL,
    state   VARBINARY(64) NOT NULL,
    -- The tokens of its last moves, 16 bytes each, the latest first.
    movers  VARBINARY(1024) NOT NULL,
    -- In microseconds since 1970, or NULL for never.
    expires BIGINT,
    INDEX by_expiry (expires)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
