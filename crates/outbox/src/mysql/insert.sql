-- Adds to outbox $1 a message with key $2, order key $3, format $4 and payload $5, due at $6, from the
-- trace $7.
INSERT INTO staunch_outbox (outbox, `key`, order_key, format, payload, due, trace, enqueued)
VALUES ($1, $2, $3, $4, $5, $6, $7, {now})
