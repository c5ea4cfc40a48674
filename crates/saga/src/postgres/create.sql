-- Logs saga $1 with ID $2, input $5 and progress $6, leased to $3 for $4 seconds.
-- Gives no row if the ID is taken.
INSERT INTO staunch_sagas (saga, id, status, input, progress, owner, entries, due)
VALUES ($1, $2, 'active', $5, $6, $3, 0, now() + make_interval(secs => $4))
ON CONFLICT DO NOTHING
RETURNING 1
