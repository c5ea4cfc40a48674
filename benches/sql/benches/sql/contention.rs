//! A version check beside `SELECT … FOR UPDATE`, both through `Database::run`.

use benchkit::{Contender, Table};
use sqlx::{PgPool, query, query_as, raw_sql};
use staunch_policy::Policy;
use staunch_retry::{Retry, Rule};
use staunch_sql::Database;
use tokio::runtime::Runtime;

use crate::{share, time};

const READ: &str = "SELECT units, version FROM stock WHERE id = $1";
const LOCK: &str = "SELECT units, version FROM stock WHERE id = $1 FOR UPDATE";
const SELL: &str = "UPDATE stock SET units = $2, version = $3 + 1 WHERE id = $1 AND version = $3";

pub fn run(runtime: &Runtime, url: &str) {
    let db = share(Database::new(PgPool::connect_lazy(url).unwrap()));
    let create = "CREATE TABLE stock (id bigint PRIMARY KEY, units bigint, version bigint);
        INSERT INTO stock SELECT id, 1000000, 0 FROM generate_series(0, 999) id";
    runtime.block_on(raw_sql(create).execute(db.pool())).unwrap();
    let retry = Retry::new().on_conflict(Rule::new().max_attempts(10_000));
    let policy = share(Policy::builder("stock").retry(retry).build().unwrap());

    let mut table = Table::new("A version check (as staunch) beside FOR UPDATE");
    for (name, products, sales) in [("1,000 products", 1000, 1000), ("1 product", 1, 400)] {
        let buy = |read: &'static str| {
            move |number: u64| async move {
                let id = (number % products) as i64;
                let sale = db.run(policy, |mut tx| async move {
                    let (units, version): (i64, i64) =
                        query_as(read).bind(id).fetch_one(&mut tx).await?;
                    tx.update_versioned(query(SELL).bind(id).bind(units - 1).bind(version)).await
                });
                sale.await.unwrap();
            }
        };
        let contenders = vec![
            Contender::new("version", |count| time(runtime, 200, count, buy(READ))),
            Contender::new("FOR UPDATE", |count| time(runtime, 200, count, buy(LOCK))),
        ];
        table.row(name, sales, None, contenders);
    }
}
