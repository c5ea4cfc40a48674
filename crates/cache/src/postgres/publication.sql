-- Input: the publication's name, filled in between the braces.
-- Reply: no row if there is none. 'via root' if it hides the partitions of a table. Otherwise its
-- OID, and those of its tables, with spaces between.
SELECT CASE
    WHEN pubviaroot AND bool_or(relkind = 'p') THEN 'via root'
    ELSE concat_ws(' ', publication.oid, string_agg(class.oid::text, ' '))
END
FROM pg_publication AS publication
LEFT JOIN pg_publication_tables AS published USING (pubname)
LEFT JOIN pg_namespace AS schema ON nspname = schemaname
LEFT JOIN pg_class AS class ON (relnamespace, relname) = (schema.oid, tablename)
WHERE pubname = '{publication}'
GROUP BY publication.oid, pubviaroot
