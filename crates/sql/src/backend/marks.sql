-- A row for each recent commit, by which staunch learns of one whose reply was lost. Safe to run again.
CREATE TABLE IF NOT EXISTS staunch_commits (
    -- It begins with the time, so new rows go at the end and old ones leave from the front.
    id        BINARY(16) NOT NULL PRIMARY KEY,
    -- 0 if this row was written by someone who asked, and the transaction can no longer commit.
    committed SMALLINT   NOT NULL,
    made      DATETIME   NOT NULL
) ENGINE = InnoDB;
