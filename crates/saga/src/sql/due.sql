-- Up to $2 due sagas named $1: those whose progress contains $3, and any that have been due for $4.
SELECT id FROM staunch_sagas
WHERE status = 'active' AND saga = $1 AND due <= {now}
    AND (instr(progress, $3) > 0 OR due <= {now} - $4)
ORDER BY due
LIMIT $2
