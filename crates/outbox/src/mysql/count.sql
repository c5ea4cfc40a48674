-- For each state in outbox $1, how many rows have it and the age of the oldest.
SELECT state, count(*), {now} - min(enqueued) FROM staunch_outbox
WHERE outbox = $1
GROUP BY state
