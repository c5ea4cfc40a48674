-- Removes the owner's record unless it is done. $1 id, $2 owner. Gives one row if it did.
DELETE FROM staunch_idempotency
WHERE id = $1 AND owner = $2 AND format = 1 AND state = 'pending' AND expires > statement_timestamp()
RETURNING 1
