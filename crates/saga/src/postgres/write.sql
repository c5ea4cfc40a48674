-- Applies each entry whose saga still has its owner and no later entry, and says for each in order
-- whether it did.
--
-- Arrays with an element for each: $1 names, $2 IDs, $3 owners, $4 progress, $5 seconds until it is
-- due, $6 entry numbers, $7 statuses and $8 reasons. $9 is how long to wait for a locked row, or NULL.
-- `= ANY` cannot be hashed, so each row is looked up in the index, whatever the statistics say.
WITH step AS MATERIALIZED (
    SELECT * FROM unnest(
        (SELECT $1::text[]), (SELECT $2::text[]), (SELECT $3::bytea[]), (SELECT $4::text[]),
        (SELECT $5::float8[]), (SELECT $6::bigint[]), (SELECT $7::text[]), (SELECT $8::text[])
    ) WITH ORDINALITY AS step (saga, id, owner, progress, due_in, entry, status, reason, number)
), written AS (
    UPDATE staunch_sagas AS old
    SET entries = entry, status = step.status, progress = step.progress, reason = step.reason,
        due = coalesce(now() + make_interval(secs => due_in), due)
    FROM step
    WHERE (SELECT $9::text IS NULL OR set_config('lock_timeout', $9, true) <> '')
        AND old.saga = ANY (ARRAY[step.saga]) AND old.id = ANY (ARRAY[step.id])
        AND old.owner = ANY (ARRAY[step.owner]) AND entries <= entry
    RETURNING number
)
SELECT number IN (SELECT number FROM written) FROM step ORDER BY number
