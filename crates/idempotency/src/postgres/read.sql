-- $1 id. Reply: the record, if there is one, with the seconds since its lease ended.
SELECT format, owner, fingerprint, state, payload,
    extract(epoch FROM statement_timestamp() - lease_ends)::float8 AS age
FROM staunch_idempotency
WHERE id = $1 AND expires > statement_timestamp()
