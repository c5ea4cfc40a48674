-- $1 prefix of the IDs, $2 the last ID of the page before (or ''), $3 the most rows.
-- Reply: records in doubt, in the order of their IDs. IDs are ASCII below chr(127).
SELECT id, format, owner, fingerprint, state, payload,
    date_part('epoch', statement_timestamp() - lease_ends) AS age
FROM staunch_idempotency
WHERE state = 'pending' AND format <= 2 AND id >= $1 AND id < $1 || chr(127) AND id > $2
    AND lease_ends <= statement_timestamp() AND expires > statement_timestamp()
ORDER BY id
LIMIT $3
