-- Deletes a batch of rows after step $1 that were first seen before now plus the interval $2.
DELETE FROM staunch_saga_barrier
WHERE step IN (
    SELECT step FROM staunch_saga_barrier
    WHERE step > $1 AND first_seen < now() + $2::interval
    ORDER BY step
    LIMIT 5000
)
RETURNING step
