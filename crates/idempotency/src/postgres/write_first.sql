-- Writes a record where there is none, an expired one, or the owner's own pending one. Gives one row
-- if it did. The parameters are the first seven of create.sql.
INSERT INTO staunch_idempotency AS old
    (id, format, owner, fingerprint, state, payload, lease_ends, expires)
VALUES ($1, 1, $2, $3, $4, $5,
    statement_timestamp() + make_interval(secs => $6),
    statement_timestamp() + make_interval(secs => $6 + $7))
ON CONFLICT (id) DO UPDATE
SET (format, owner, fingerprint, state, payload, lease_ends, expires) =
    (1, $2, $3, $4, $5, excluded.lease_ends, excluded.expires)
WHERE old.expires <= statement_timestamp() OR (old.owner = $2 AND old.state = 'pending')
RETURNING 1
