-- A place in the log that is past every commit so far, in bytes. What is not yet flushed can stay
-- so for seconds, so it counts only where commits do not wait for the flush.
SELECT (CASE current_setting('synchronous_commit')
    WHEN 'off' THEN pg_current_wal_insert_lsn()
    ELSE pg_current_wal_flush_lsn()
END - '0/0')::int8
