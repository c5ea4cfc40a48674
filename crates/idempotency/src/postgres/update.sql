-- Renews, completes or takes over a pending record. Gives one row if it did.
--
-- $1 id, $2 owner, $3 fingerprint, $4 state, $5 payload, $6 lease and $7 window in seconds,
-- $8 the owner that it may replace (or NULL) after $9 seconds in doubt.
UPDATE staunch_idempotency
SET owner = $2, fingerprint = $3, state = $4, payload = $5,
    lease_ends = statement_timestamp() + make_interval(secs => $6),
    expires = statement_timestamp() + make_interval(secs => $6 + $7)
WHERE id = $1 AND format = 1 AND state = 'pending' AND expires > statement_timestamp()
    AND (owner = $2 OR (owner = $8 AND lease_ends + make_interval(secs => $9) <= statement_timestamp()))
RETURNING 1
