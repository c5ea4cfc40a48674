-- Input: the slot's name, filled in between the braces.
-- Reply: 'usable', 'lost' (the server gave up its log), 'foreign', or no row.
SELECT CASE
    WHEN plugin IS DISTINCT FROM 'pgoutput' OR database <> current_database() THEN 'foreign'
    WHEN wal_status = 'lost' THEN 'lost'
    ELSE 'usable'
END
FROM pg_replication_slots
WHERE slot_name = '{slot}'
