-- What became of transaction $1: 'committed', 'aborted' or 'in progress'. NULL unless this is the
-- server that started at $2, and it has not crashed since the transaction began at $3. A crash can
-- lose an ID and give it to another transaction. Recovery from a backend's crash keeps the
-- postmaster, but resets the statistics.
SELECT CASE
    WHEN extract(epoch FROM pg_postmaster_start_time())::text = $2
        AND extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()) < $3::numeric
    THEN pg_xact_status($1::xid8)
END
