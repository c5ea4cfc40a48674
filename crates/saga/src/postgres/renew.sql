-- Leases saga $1, ID $2 to its owner $3 for $4 seconds more. Gives no row if it has another owner.
UPDATE staunch_sagas
SET due = CASE WHEN status = 'active' AND reason IS NULL
    THEN now() + make_interval(secs => $4) ELSE due END
WHERE saga = $1 AND id = $2 AND owner = $3
RETURNING 1
