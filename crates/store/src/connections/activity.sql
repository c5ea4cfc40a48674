-- The age in seconds of each transaction in this database that is running a statement, and whether
-- the server is a standby. There is no row unless the view shows this very statement, for then it
-- cannot be trusted to show others.
SELECT ARRAY(
    SELECT date_part('epoch', clock_timestamp() - coalesce(xact_start, query_start))
    FROM pg_stat_activity
    WHERE datname = current_database() AND state = 'active' AND pid <> pg_backend_pid()
), pg_is_in_recovery()
FROM pg_stat_activity
WHERE pid = pg_backend_pid() AND state = 'active'
