-- Up to $4 records in doubt, with IDs from $1 and before $2, and after $3, as read.sql gives them.
SELECT id, stamp, format, owner, fingerprint, state, payload, lease_ends, expires, {now}
FROM staunch_idempotency
WHERE state = 'pending' AND id >= $1 AND id < $2 AND id > $3
    AND format = 1 AND lease_ends <= {now} AND expires > {now}
ORDER BY id
LIMIT $4
