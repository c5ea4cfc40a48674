-- Locks and reads up to $2 due rows of outbox $1, and stops after $3 bytes. It gives payloads only in
-- format $4, and begins at the time $5, or $6 seconds ago, or else at the front. The rows that are
-- first on their order keys are leased to $7 for $8 seconds.
WITH taken AS MATERIALIZED (
    SELECT * FROM (
        SELECT *, sum(octet_length(payload)) OVER (ROWS UNBOUNDED PRECEDING) AS bytes
        FROM (
            SELECT id, key, order_key, format, payload, state, attempts, in_doubt, enqueued, due, trace,
                order_key IS NULL OR (
                    SELECT id FROM staunch_outbox
                    WHERE outbox = $1 AND order_key = message.order_key AND id < message.id
                    ORDER BY order_key DESC, id DESC
                    LIMIT 1
                ) IS NULL AS is_first
            FROM staunch_outbox AS message
            WHERE outbox = $1 AND state IN ('ready', 'held') AND due <= now()
                AND due >= coalesce(to_timestamp($5), now() - make_interval(secs => $6), '-infinity')
            ORDER BY due
            LIMIT $2
            FOR NO KEY UPDATE SKIP LOCKED
        ) AS locked
    ) AS sized
    WHERE bytes - octet_length(payload) < $3
), leased AS (
    UPDATE staunch_outbox
    SET state = 'held', owner = $7, due = (SELECT clock_timestamp() + make_interval(secs => $8))
    WHERE id = ANY (ARRAY(SELECT id FROM taken WHERE is_first))
)
SELECT id, key, order_key, CASE WHEN is_first AND format = $4 THEN payload END, state = 'held',
    attempts, in_doubt, date_part('epoch', enqueued),
    is_first, date_part('epoch', due), bytes, trace
FROM taken
