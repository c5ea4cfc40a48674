-- Gives back row $1 if $2 still holds it, with state $3, due at $4, after $5 attempts, in doubt if
-- $6. If the cause $7 is NULL, it was not tried.
UPDATE staunch_outbox
SET state = $3, owner = NULL, due = $4, attempts = $5, in_doubt = $6,
    tried = if($7 IS NULL, tried, {now}), cause = coalesce($7, cause)
WHERE id = $1 AND owner = $2
