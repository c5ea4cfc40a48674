-- Leases the rows $1, which this transaction has locked, to $2 for $3 seconds.
UPDATE staunch_outbox
SET state = 'held', owner = $2, due = clock_timestamp() + make_interval(secs => $3)
WHERE id = ANY ($1)
