-- Gives back the rows $1 that the owners $2 still hold, with the states $3, due in $4 seconds, after
-- $5 attempts, in doubt if $6. Where the cause $7 is NULL, the row was not tried.
UPDATE staunch_outbox AS message
SET state = change.state, owner = NULL, due = clock_timestamp() + make_interval(secs => delay),
    attempts = change.attempts, in_doubt = change.in_doubt,
    cause = coalesce(change.cause, message.cause),
    tried = CASE WHEN change.cause IS NULL THEN tried ELSE now() END
FROM unnest(
    $1::bigint[], $2::bytea[], $3::text[], $4::float8[], $5::bigint[], $6::boolean[], $7::text[]
) AS change (id, owner, state, delay, attempts, in_doubt, cause)
WHERE message.id = change.id AND message.owner = change.owner
