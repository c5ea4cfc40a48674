-- Leases to $4 until $5, with the stamp $6, those of the sagas $1, IDs $2 that have the status $3 and
-- are due or parked. Inside an expression, the status cannot draw the plan away from the primary key.
UPDATE staunch_sagas
SET status = 'active', reason = NULL, owner = $4, entries = 0, due = $5, stamp = $6
WHERE saga = $1 AND id IN ($2)
    AND CASE status WHEN $3 THEN status = 'parked' OR due <= {now} ELSE false END
