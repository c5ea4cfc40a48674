-- Writes each of the rows $1 that is absent, or still has the stamp that it replaces.
INSERT INTO staunch_idempotency
    (id, format, owner, fingerprint, state, payload, lease_ends, expires, stamp, replaces)
VALUES $1
ON DUPLICATE KEY UPDATE
    format = if(stamp = VALUES(replaces), VALUES(format), format),
    owner = if(stamp = VALUES(replaces), VALUES(owner), owner),
    fingerprint = if(stamp = VALUES(replaces), VALUES(fingerprint), fingerprint),
    state = if(stamp = VALUES(replaces), VALUES(state), state),
    payload = if(stamp = VALUES(replaces), VALUES(payload), payload),
    lease_ends = if(stamp = VALUES(replaces), VALUES(lease_ends), lease_ends),
    expires = if(stamp = VALUES(replaces), VALUES(expires), expires),
    replaces = if(stamp = VALUES(replaces), VALUES(replaces), replaces),
    -- Last, because each assignment sees those before it.
    stamp = if(stamp = VALUES(replaces), VALUES(stamp), stamp)
