-- Removes the owner's record unless it is done. Gives one row if it did.
--
-- $1 id, $2 owner, $3 how long to wait for another transaction's hold on the row.
DELETE FROM staunch_idempotency
WHERE id = $1 AND owner = $2 AND format <= 2 AND state = 'pending'
    AND expires > statement_timestamp()
    AND CASE WHEN $3::text IS NULL THEN true ELSE set_config('lock_timeout', $3, true) <> '' END
RETURNING 1
