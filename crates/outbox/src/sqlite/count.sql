-- For each state in outbox ?1, how many rows have it and the age of the oldest in seconds.
SELECT state, count(*), unixepoch('subsec') - min(enqueued) FROM staunch_outbox
WHERE outbox = ?1
GROUP BY state
