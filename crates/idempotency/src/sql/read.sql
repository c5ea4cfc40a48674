-- The rows with the IDs $1.
SELECT id, stamp, format, owner, fingerprint, state, payload, lease_ends, expires, {now}
FROM staunch_idempotency
WHERE id IN ($1)
{for_update}
