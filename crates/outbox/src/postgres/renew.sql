-- Leases those of the rows $1 that $2 holds for $3 seconds more. A locked one is being recorded.
UPDATE staunch_outbox
SET due = clock_timestamp() + make_interval(secs => $3)
WHERE id = ANY (ARRAY(
    SELECT id FROM staunch_outbox WHERE id = ANY ($1) AND owner = $2 FOR NO KEY UPDATE SKIP LOCKED
))
