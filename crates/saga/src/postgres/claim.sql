-- Leases saga $1, ID $4 to $2 for $3 seconds, if it has status $5 and is due or parked.
-- The status is compared as an expression, which keeps the plan on the primary key.
UPDATE staunch_sagas
SET status = 'active', reason = NULL, owner = $2, entries = 0,
    due = now() + make_interval(secs => $3)
WHERE saga = $1 AND id = $4 AND status || '' = $5 AND (due <= now() OR $5 = 'parked')
RETURNING id, status, input, progress, reason, NULL::float8
