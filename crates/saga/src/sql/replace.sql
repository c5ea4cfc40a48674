-- As create.sql, in place of a finished saga whose window has ended.
UPDATE staunch_sagas
SET status = 'active', input = $3, progress = $4, reason = NULL, owner = $5, entries = 0, due = $6,
    stamp = $7
WHERE saga = $1 AND id = $2 AND status IN ('done', 'undone', 'abandoned') AND due <= {now}
    AND owner <> $5
