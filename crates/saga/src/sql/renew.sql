-- Leases saga $1, ID $2 to its owner $3 until $4, if it is being run.
UPDATE staunch_sagas SET due = $4
WHERE saga = $1 AND id = $2 AND owner = $3 AND status = 'active' AND reason IS NULL
