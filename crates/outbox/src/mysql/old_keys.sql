-- Locks some order keys that were first used over a minute ago, and that nobody is using now.
SELECT id FROM staunch_outbox_keys FORCE INDEX (by_use)
WHERE used < {now} - 60000000
LIMIT 5000
FOR UPDATE SKIP LOCKED
