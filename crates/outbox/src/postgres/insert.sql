-- Adds to outbox $1 a message with key $2, order key $3, format $4 and payload $5, due in $6 seconds,
-- from the trace $7.
--
-- The ID is drawn under a lock on the order key, which is kept until the transaction ends. So the
-- IDs of one order key are in the order of their commits. With no order key, no lock is taken.
WITH turn AS MATERIALIZED (SELECT pg_advisory_xact_lock(hashtextextended($1 || '/' || $3, 0)))
INSERT INTO staunch_outbox (outbox, key, order_key, format, payload, trace, due)
SELECT $1, $2, $3, $4, $5, $7, clock_timestamp() + make_interval(secs => $6) FROM turn
