-- A participant's memory of the saga steps that reached it. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_saga_barrier (
    step       VARCHAR(64) CHARACTER SET ascii NOT NULL PRIMARY KEY,
    actions    BIGINT   NOT NULL,
    undos      BIGINT   NOT NULL,
    first_seen DATETIME NOT NULL
) ENGINE = InnoDB;
