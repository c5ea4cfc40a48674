-- Adds to outbox ?1 a message with key ?2, order key ?3, format ?4 and payload ?5, due in ?6 seconds,
-- from the trace ?7.
-- SQLite has one writer at a time, so this can tell at once whether it is behind another.
INSERT INTO staunch_outbox (outbox, key, order_key, format, payload, trace, enqueued, due, state)
VALUES (?1, ?2, ?3, ?4, ?5, ?7, unixepoch('subsec'), unixepoch('subsec') + ?6, iif(
    EXISTS (SELECT 1 FROM staunch_outbox WHERE outbox = ?1 AND order_key = ?3), 'behind', 'ready'
))
