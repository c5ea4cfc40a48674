-- Writes each of the rows $1 that is absent, or still has the stamp that it replaces.
INSERT INTO staunch_idempotency
    (id, format, owner, fingerprint, state, payload, lease_ends, expires, stamp, replaces)
VALUES $1
ON CONFLICT (id) DO UPDATE
SET (format, owner, fingerprint, state, payload, lease_ends, expires, stamp, replaces) = (
    excluded.format, excluded.owner, excluded.fingerprint, excluded.state, excluded.payload,
    excluded.lease_ends, excluded.expires, excluded.stamp, excluded.replaces
)
WHERE stamp = excluded.replaces
