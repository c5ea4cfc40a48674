-- Renews, completes or takes over a pending record, or reopens a done one. Gives one row if it did.
--
-- $1 id, $2 owner, $3 fingerprint, $4 state, $5 result or detail, $6 lease and $7 window in seconds,
-- $8 the owner that it may replace (or NULL) after $9 seconds in doubt,
-- $10 the owner whose done record it may reopen, or NULL,
-- $11 how long to wait for another transaction's hold on the row, or NULL for the session's limit.
UPDATE staunch_idempotency
SET owner = $2, fingerprint = $3, state = $4,
    payload = CASE WHEN ($4, $5, state) = ('pending', '', 'pending') THEN payload ELSE $5 END,
    -- A pending record with a detail is in format 2.
    format = CASE WHEN $4 <> 'pending' THEN 1 WHEN $5 <> '' THEN 2 ELSE format END,
    lease_ends = statement_timestamp() + make_interval(secs => $6),
    expires = statement_timestamp() + make_interval(secs => $6 + $7)
WHERE id = $1 AND format <= 2 AND expires > statement_timestamp()
    AND CASE state
        WHEN 'pending' THEN owner = $2
            OR (owner = $8 AND lease_ends + make_interval(secs => $9) <= statement_timestamp())
        ELSE owner = $10
    END
    AND CASE WHEN $11::text IS NULL THEN true ELSE set_config('lock_timeout', $11, true) <> '' END
RETURNING 1
