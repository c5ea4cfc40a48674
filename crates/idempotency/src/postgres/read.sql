-- $1 id. Reply: the record, if there is one, with the seconds since its lease ended.
SELECT format, owner, fingerprint, state, payload,
    date_part('epoch', statement_timestamp() - lease_ends) AS age
FROM staunch_idempotency
WHERE id = $1 AND expires > statement_timestamp()
