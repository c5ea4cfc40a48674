-- In outbox $1, the first row of each of the order keys $2.
SELECT min(id) FROM staunch_outbox FORCE INDEX (by_order)
WHERE outbox = $1 AND order_key IN ($2)
GROUP BY outbox, order_key
