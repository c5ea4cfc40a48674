-- Entry number $4 of owner $3 for saga $1, ID $2: status $5, progress $6, reason $7, window $8.
-- Gives no row if the saga has another owner or a later entry.
UPDATE staunch_sagas
SET entries = $4, status = $5, progress = $6, reason = $7,
    due = CASE $5 WHEN 'active' THEN due
                  WHEN 'parked' THEN '-infinity'
                  ELSE now() + make_interval(secs => $8) END
WHERE saga = $1 AND id = $2 AND owner = $3 AND entries <= $4
RETURNING 1
