-- Applies entry number $4 to saga $1, ID $2, if its owner is still $3 and it has no later entry.
UPDATE staunch_sagas
SET entries = $4, status = $5, progress = $6, reason = $7, due = coalesce($8, due)
WHERE saga = $1 AND id = $2 AND owner = $3 AND entries <= $4
